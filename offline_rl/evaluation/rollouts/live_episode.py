"""Episodes in progress, as an EnvRunner builds them and callbacks see them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offline_rl.episodes.episode import End
from offline_rl.errors import InputError
from offline_rl.evaluation.rollouts.env_adapters import Turn, View
from offline_rl.policy.actor_protocol import ActorInput, Decision


@dataclass
class LiveTrajectory:
    """One agent's part of a running episode."""

    observations: list[Any] = field(default_factory=list)
    infos: list[Mapping[str, Any]] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    """As the environment received them."""
    sampled_actions: list[Any] = field(default_factory=list)
    """As the network chose them, before scaling and clipping."""
    log_probs: list[float | None] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    """For each action, the sum of the rewards between it and the agent's next action."""
    env_steps: list[int] = field(default_factory=list)
    state: Any = None
    """The policy's state after its last decision."""
    end: End = "unfinished"

    def observe(self, view: View) -> None:
        # Environments may reuse their buffers.
        self.observations.append(copy.deepcopy(view[0]))
        self.infos.append(_copy_data(view[1]))


def _copy_data(value: Any) -> Any:
    """Copies containers and arrays. An info may also hold objects that cannot be copied."""
    if isinstance(value, Mapping):
        return {key: _copy_data(element) for key, element in value.items()}
    if isinstance(value, list):
        return [_copy_data(element) for element in value]
    return value.copy() if isinstance(value, np.ndarray) else value


class LiveEpisode:
    def __init__(self, index: int, seed: int) -> None:
        self.index = index
        """Its position among the requested episodes, from 0."""
        self.seed = seed
        self.reset_options: dict[str, Any] | None = None
        """Passed to the environment's reset; `on_episode_created` may set it."""
        self.tags: dict[str, Any] = {}
        """Stored with a recorded episode. An evaluation reports returns for each value of each tag."""
        self.trajectories: dict[str, LiveTrajectory] = {}
        self.steps = 0
        self.to_act: list[str] = []
        self._early_rewards: dict[str, float] = {}
        # A separate stream: otherwise the policy's noise would repeat the environment's random numbers.
        self._rng = np.random.default_rng([seed, 1])

    @property
    def total_reward(self) -> float:
        """Summed over all agents, including those that have not acted."""
        credited = sum(sum(trajectory.rewards) for trajectory in self.trajectories.values())
        return float(credited + sum(self._early_rewards.values()))

    def actor_inputs(self) -> list[ActorInput]:
        """One for each agent in `to_act`."""
        inputs = []
        for agent in self.to_act:
            trajectory = self.trajectories[agent]
            observation, info = trajectory.observations[-1], trajectory.infos[-1]
            reward = trajectory.rewards[-1] if trajectory.rewards else None
            inputs.append(ActorInput(agent, observation, self._rng, trajectory.state, reward, info))
        return inputs

    def add_decisions(self, decisions: Mapping[str, Decision]) -> None:
        for agent, decision in decisions.items():
            trajectory = self.trajectories[agent]
            action = copy.deepcopy(decision.action)
            trajectory.actions.append(action)
            trajectory.sampled_actions.append(action if decision.sampled_action is None else decision.sampled_action)
            trajectory.log_probs.append(decision.log_prob)
            # Rewards from before an agent's first action are credited to that action, so that none is lost.
            trajectory.rewards.append(self._early_rewards.pop(agent, 0.0))
            trajectory.env_steps.append(self.steps)
            trajectory.state = decision.state
        self.steps += 1

    def add_turn(self, turn: Turn) -> None:
        for agent, reward in turn.rewards.items():
            if not np.isfinite(reward):
                raise InputError(
                    f"The environment's reward is {reward} at step {self.steps - 1} of episode {self.index}."
                )
            if agent in self.trajectories and self.trajectories[agent].rewards:
                self.trajectories[agent].rewards[-1] += reward
            else:
                self._early_rewards[agent] = self._early_rewards.get(agent, 0.0) + reward
        for agent, (end, view) in turn.ended.items():
            self.finish(agent, end, view)
        for agent, view in turn.to_act.items():
            trajectory = self.trajectories.setdefault(agent, LiveTrajectory())
            if trajectory.end != "unfinished":
                raise InputError(
                    f"The agent {agent!r} came back after its end in episode {self.index}. Give it a new id."
                )
            trajectory.observe(view)
        self.to_act = list(turn.to_act)

    def finish(self, agent: str, end: End, view: View | None) -> None:
        trajectory = self.trajectories.get(agent)
        if trajectory is not None and trajectory.end == "unfinished":
            trajectory.end = end
            if view is not None and len(trajectory.observations) == len(trajectory.actions):
                trajectory.observe(view)
