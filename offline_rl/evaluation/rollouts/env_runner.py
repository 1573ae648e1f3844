"""Runs an actor in copies of one environment."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch

from offline_rl.episodes.environments import make_environment, spaces_of
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.function_actor import FunctionActor
from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.evaluation.rollouts.env_adapters import GymAdapter, adapt
from offline_rl.evaluation.rollouts.live_episode import LiveEpisode
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.rollouts.rounds import (
    EpisodeSummary,
    Round,
    begin_evaluation,
    conclude_evaluation,
    split_into_rounds,
)
from offline_rl.policy.actor_protocol import Actor, Decision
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
        self.env = env
        self.env_args = dict(env_args or {})
        self._max_envs = envs
        self.hooks = CallbackList(callbacks)
        self._adapters: list[GymAdapter] = []
        first_env = self._adapter(0).env
        self.spaces = spaces_of(first_env)
        env_limit = getattr(getattr(first_env, "spec", None), "max_episode_steps", None)
        if max_steps and env_limit and max_steps > env_limit:
            warn(f"{env} itself stops after {env_limit} steps. To go on, give it the argument max_episode_steps.")
        self._requested_max_steps = max_steps
        self._max_steps = max_steps or env_limit or FALLBACK_MAX_STEPS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for adapter in self._adapters:
            adapter.env.close()

    def _adapter(self, env_index: int) -> GymAdapter:
        if env_index == len(self._adapters):
            self._adapters.append(adapt(make_environment(self.env, self.env_args)))
            self.hooks.call("on_environment_created", env=self._adapters[env_index].env, env_index=env_index)
        return self._adapters[env_index]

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
            for env_index in range(self._max_envs):
                if env_index not in running and started < episodes.stop:
                    running[env_index] = self._start(env_index, LiveEpisode(started, seed + started))
                    started += 1
            inputs = [actor_input for episode in running.values() for actor_input in episode.actor_inputs()]
            decisions = iter(actor.decide(inputs, sample))
            for env_index, episode in list(running.items()):
                self._step(env_index, episode, {agent: next(decisions) for agent in episode.to_act})
                if not episode.to_act:
                    finished[episode.index] = running.pop(env_index)
            while delivered in finished:
                yield finished.pop(delivered)
                delivered += 1

    def _start(self, env_index: int, episode: LiveEpisode) -> LiveEpisode:
        adapter = self._adapter(env_index)
        self._call("on_episode_created", env_index, episode)
        episode.add_turn(adapter.reset(episode.seed, episode.reset_options))
        if not episode.to_act:
            raise InputError(f"The environment {self.env!r} has no agent to act after its reset.")
        self._call("on_episode_start", env_index, episode)
        return episode

    def _step(self, env_index: int, episode: LiveEpisode, decisions: Mapping[str, Decision]) -> None:
        adapter = self._adapters[env_index]
        episode.add_decisions(decisions)
        episode.add_turn(adapter.step({agent: decision.action for agent, decision in decisions.items()}))
        if episode.to_act and episode.steps >= self._max_steps:
            for agent in episode.trajectories:
                episode.finish(agent, "truncated", adapter.peek(agent))
            episode.to_act = []
        self._call("on_episode_step", env_index, episode)
        if not episode.to_act:
            self._call("on_episode_end", env_index, episode)

    def _call(self, hook: str, env_index: int, episode: LiveEpisode) -> None:
        self.hooks.call(hook, env=self._adapters[env_index].env, env_index=env_index, episode=episode)

    def evaluate(self, policy: Policy | FunctionActor, episodes: int, seed: int) -> Evaluation:
        _check_request(episodes, seed)
        rounds = [begin_evaluation(self.hooks, policy.updates)]
        rounds += [self.play(policy, indices, seed) for indices in split_into_rounds(episodes, self._max_envs)]
        return conclude_evaluation(self.hooks, policy.updates, rounds, self.conditions(seed))

    def conditions(self, seed: int) -> dict[str, Any]:
        return {"env": self.env, "env_args": self.env_args, "max_steps": self._requested_max_steps, "seed": seed}

    def play(self, policy: Policy | FunctionActor, episodes: range, seed: int) -> Round:
        """Plays one round on a single thread, as a remote runner does: the thread count affects float rounding."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            summaries = [_summarise(episode, policy) for episode in self._run(policy, episodes, seed, None)]
        finally:
            torch.set_num_threads(threads)
        return Round(summaries, self.hooks.take_values())


def _summarise(episode: LiveEpisode, policy: Policy | FunctionActor) -> EpisodeSummary:
    if isinstance(policy, FunctionActor):
        return EpisodeSummary(episode.total_reward, episode.steps, episode.tags, {}, {})
    returns = dict.fromkeys(policy.modules, 0.0)
    discounted: dict[str, list[float]] = {name: [] for name in policy.modules}
    for agent, trajectory in episode.trajectories.items():
        name = policy.mapping.module_of(agent)
        returns[name] += sum(trajectory.rewards)
        discount = policy.modules[name].connectors.setup.discount
        discounted[name].append(sum(discount**step * reward for step, reward in enumerate(trajectory.rewards)))
    return EpisodeSummary(episode.total_reward, episode.steps, episode.tags, returns, discounted)


def _check_request(episodes: int, seed: int) -> None:
    if episodes < 1 or seed < 0:
        raise InputError("episodes must be at least 1, and seed at least 0.")
