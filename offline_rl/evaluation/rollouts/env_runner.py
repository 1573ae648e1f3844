"""Runs an actor in copies of one environment."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch

from offline_rl.episodes.environments import make_environment, spaces_of
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.evaluation.rollouts.env_adapters import GymAdapter, adapt
from offline_rl.evaluation.rollouts.live_episode import LiveEpisode
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.rollouts.rounds import Played, Round, begin, conclude, rounds_of
from offline_rl.policy.decision import Actor, Decision
from offline_rl.policy.policy import Policy

FALLBACK_MAX_STEPS = 10_000


class EnvRunner:
    """Steps `envs` environments side by side, so that the policy acts on batches. It never resets one unasked.

    Episodes are cut off after `max_steps`: by default the environment's own time limit, or 10,000 if it has none.
    """

    def __init__(
        self,
        env: str,
        env_args: Mapping[str, Any] | None = None,
        *,
        envs: int = 1,
        max_steps: int | None = None,
        callbacks: Iterable[Any] = (),
    ) -> None:
        if envs < 1 or (max_steps is not None and max_steps < 1):
            raise InputError("envs and max_steps must be at least 1.")
        self.env, self.env_args, self._most_envs = env, dict(env_args or {}), envs
        self.hooks = CallbackList(callbacks)
        self._adapters: list[GymAdapter] = []
        first = self._adapter(0).env
        self.spaces = spaces_of(first)
        own_limit = getattr(getattr(first, "spec", None), "max_episode_steps", None)
        if max_steps and own_limit and max_steps > own_limit:
            warn(f"{env} itself stops after {own_limit} steps. To go on, give it the argument max_episode_steps.")
        self._cut_off, self._max_steps = max_steps, max_steps or own_limit or FALLBACK_MAX_STEPS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for adapter in self._adapters:
            adapter.env.close()

    def _adapter(self, slot: int) -> GymAdapter:
        if slot == len(self._adapters):
            self._adapters.append(adapt(make_environment(self.env, self.env_args)))
            self.hooks.call("on_environment_created", env=self._adapters[slot].env, env_index=slot)
        return self._adapters[slot]

    def run(self, actor: Actor, episodes: int, seed: int, sample: bool | None = None) -> Iterator[LiveEpisode]:
        """Exactly `episodes` finished episodes, in order. Episode i has the seed `seed + i`."""
        _check_request(episodes, seed)
        return self._run(actor, range(episodes), seed, sample)

    def _run(self, actor: Actor, episodes: range, seed: int, sample: bool | None) -> Iterator[LiveEpisode]:
        actor.check_spaces(self.spaces)
        running: dict[int, LiveEpisode] = {}
        finished: dict[int, LiveEpisode] = {}
        started = delivered = episodes.start
        while delivered < episodes.stop:
            for slot in range(self._most_envs):
                if slot not in running and started < episodes.stop:
                    running[slot] = self._start(slot, LiveEpisode(started, seed + started))
                    started += 1
            situations = [situation for episode in running.values() for situation in episode.situations()]
            decisions = iter(actor.decide(situations, sample))
            for slot, episode in list(running.items()):
                self._step(slot, episode, {agent: next(decisions) for agent in episode.to_act})
                if not episode.to_act:
                    finished[episode.index] = running.pop(slot)
            while delivered in finished:
                yield finished.pop(delivered)
                delivered += 1

    def _start(self, slot: int, episode: LiveEpisode) -> LiveEpisode:
        adapter = self._adapter(slot)
        self._call("on_episode_created", slot, episode)
        episode.add_turn(adapter.reset(episode.seed, episode.reset_options))
        if not episode.to_act:
            raise InputError(f"The environment {self.env!r} has no agent to act after its reset.")
        self._call("on_episode_start", slot, episode)
        return episode

    def _step(self, slot: int, episode: LiveEpisode, decisions: Mapping[str, Decision]) -> None:
        adapter = self._adapters[slot]
        episode.add_decisions(decisions)
        episode.add_turn(adapter.step({agent: decision.action for agent, decision in decisions.items()}))
        if episode.to_act and episode.steps >= self._max_steps:
            for agent in episode.trajectories:
                episode.finish(agent, "truncated", adapter.peek(agent))
            episode.to_act = []
        self._call("on_episode_step", slot, episode)
        if not episode.to_act:
            self._call("on_episode_end", slot, episode)

    def _call(self, hook: str, slot: int, episode: LiveEpisode) -> None:
        self.hooks.call(hook, env=self._adapters[slot].env, env_index=slot, episode=episode)

    def evaluate(self, policy: Policy, episodes: int, seed: int) -> Evaluation:
        _check_request(episodes, seed)
        rounds = [begin(self.hooks, policy.updates)]
        rounds += [self.play(policy, own, seed) for own in rounds_of(episodes, self._most_envs)]
        return conclude(self.hooks, policy.updates, rounds, self.conditions(seed))

    def conditions(self, seed: int) -> dict[str, Any]:
        return {"env": self.env, "env_args": self.env_args, "max_steps": self._cut_off, "seed": seed}

    def play(self, policy: Policy, episodes: range, seed: int) -> Round:
        """On one thread, as on a remote runner: the count changes how sums are rounded."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            played = [_played(episode, policy) for episode in self._run(policy, episodes, seed, None)]
        finally:
            torch.set_num_threads(threads)
        return Round(played, self.hooks.take_values())


def _played(episode: LiveEpisode, policy: Policy) -> Played:
    totals, discounted = dict.fromkeys(policy.modules, 0.0), {name: list[float]() for name in policy.modules}
    for agent, own in episode.trajectories.items():
        totals[name := policy.mapping.module_of(agent)] += sum(own.rewards)
        discount = policy.modules[name].connectors.setup.discount
        discounted[name].append(sum(discount**step * reward for step, reward in enumerate(own.rewards)))
    return Played(episode.total_reward, episode.steps, episode.tags, totals, discounted)


def _check_request(episodes: int, seed: int) -> None:
    if episodes < 1 or seed < 0:
        raise InputError("episodes must be at least 1, and seed at least 0.")
