"""Gymnasium, PettingZoo parallel and PettingZoo turn-based environments behind one interface."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from offline_rl.episodes.episode import SINGLE_AGENT, End

View = tuple[Any, Mapping[str, Any]]
"""An observation and its info."""


@dataclass
class Turn:
    """The outcome of a reset or a step, by agent. The episode is over when `to_act` is empty."""

    to_act: dict[str, View] = field(default_factory=dict)
    rewards: dict[str, float] = field(default_factory=dict)
    ended: dict[str, tuple[End, View | None]] = field(default_factory=dict)

    def add(self, agent: object, view: View, terminated: bool, truncated: bool) -> None:
        if terminated or truncated:
            self.ended[str(agent)] = ("terminated" if terminated else "truncated", view)
        else:
            self.to_act[str(agent)] = view


class GymAdapter:
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self.env = env

    def reset(self, seed: int, options: dict[str, Any] | None) -> Turn:
        return Turn({SINGLE_AGENT: self.env.reset(seed=seed, options=options)})

    def step(self, actions: Mapping[str, Any]) -> Turn:
        observation, reward, terminated, truncated, info = self.env.step(actions[SINGLE_AGENT])
        turn = Turn(rewards={SINGLE_AGENT: float(reward)})
        turn.add(SINGLE_AGENT, (observation, info), terminated, truncated)
        return turn

    def peek(self, agent: str) -> View | None:
        """The current observation of an agent whose turn it is not, if the environment can supply one."""
        return None


class ParallelAdapter(GymAdapter):
    env: Any

    def reset(self, seed: int, options: dict[str, Any] | None) -> Turn:
        observations, infos = self.env.reset(seed=seed, options=options)
        return Turn({str(agent): (observations[agent], infos.get(agent, {})) for agent in self.env.agents})

    def step(self, actions: Mapping[str, Any]) -> Turn:
        env_actions = {agent: actions[str(agent)] for agent in self.env.agents if str(agent) in actions}
        observations, rewards, terminations, truncations, infos = self.env.step(env_actions)
        turn = Turn(rewards={str(agent): float(reward) for agent, reward in rewards.items()})
        for agent in dict.fromkeys([*observations, *env_actions]):
            terminated = terminations.get(agent, False)
            truncated = truncations.get(agent, False) or agent not in self.env.agents
            if agent in observations:
                turn.add(agent, (observations[agent], infos.get(agent, {})), terminated, truncated)
            elif terminated or truncated:
                turn.ended[str(agent)] = ("terminated" if terminated else "truncated", None)
        return turn


class TurnBasedAdapter(GymAdapter):
    env: Any

    def reset(self, seed: int, options: dict[str, Any] | None) -> Turn:
        self.env.reset(seed=seed, options=options)
        return self._advance(Turn())

    def step(self, actions: Mapping[str, Any]) -> Turn:
        self.env.step(actions[str(self.env.agent_selection)])
        return self._advance(Turn(rewards={str(agent): float(reward) for agent, reward in self.env.rewards.items()}))

    def _advance(self, turn: Turn) -> Turn:
        """Steps past the agents that have finished, as PettingZoo requires, up to the next one that acts."""
        while self.env.agents and not turn.to_act:
            observation, _, terminated, truncated, info = self.env.last()
            turn.add(self.env.agent_selection, (observation, info), terminated, truncated)
            if terminated or truncated:
                self.env.step(None)
        return turn

    def peek(self, agent: str) -> View | None:
        agent_id = next((candidate for candidate in self.env.agents if str(candidate) == agent), None)
        return None if agent_id is None else (self.env.observe(agent_id), self.env.infos.get(agent_id, {}))


def adapt(env: Any) -> GymAdapter:
    if isinstance(env, gym.Env):
        return GymAdapter(env)
    return TurnBasedAdapter(env) if hasattr(env, "agent_iter") else ParallelAdapter(env)
