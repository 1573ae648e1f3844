"""Turns finished live episodes into ones that can be stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offline_rl.episodes.episode import Episode, MultiAgentEpisode
from offline_rl.episodes.infos import is_storable
from offline_rl.episodes.spaces import AgentSpaces, stack_values
from offline_rl.errors import InputError
from offline_rl.evaluation.rollouts.live_episode import LiveEpisode, LiveTrajectory


class Recorder:
    def __init__(self, spaces: Mapping[str, AgentSpaces], warnings: list[str]) -> None:
        self._spaces, self._warnings = spaces, warnings

    def convert(self, episode: LiveEpisode) -> MultiAgentEpisode:
        agents = {
            agent: self._trajectory(agent, trajectory)
            for agent, trajectory in episode.trajectories.items()
            if trajectory.actions
        }
        return MultiAgentEpisode(agents=agents, tags=episode.tags)

    def _trajectory(self, agent: str, trajectory: LiveTrajectory) -> Episode:
        if agent not in self._spaces:
            raise InputError(f"The agent {agent!r} acted, but is not among the environment's possible_agents.")
        return Episode(
            observations=stack_values(self._spaces[agent].observation, trajectory.observations, "obs"),
            actions=stack_values(self._spaces[agent].action, trajectory.actions, "action"),
            rewards=np.array(trajectory.rewards),
            end=trajectory.end,
            action_logps=None if None in trajectory.log_probs else np.array(trajectory.log_probs),
            infos=[self._storable(info) for info in trajectory.infos],
            env_steps=np.array(trajectory.env_steps),
        )

    def _storable(self, info: Mapping[str, Any]) -> dict[str, Any]:
        storable = {key: value for key, value in info.items() if isinstance(key, str) and is_storable(value)}
        for key in info.keys() - storable.keys():
            warning = f"The info key {key!r} held an object that is not data, and was left out."
            if warning not in self._warnings:
                self._warnings.append(warning)
        return storable
