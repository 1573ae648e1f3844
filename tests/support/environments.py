"""Tiny environments whose right results are known."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

from offline_rl.episodes.spaces import map_values
from support.data import NUMBER

COUNTDOWN, COME_AND_GO, TURNS = (f"{__name__}:{name}" for name in ("Countdown", "ComeAndGo", "Turns"))


def _number(value):
    return np.array([value], np.float32)


class Countdown(gym.Env):
    """Shows the step's number and pays 1 for each of `length` steps. With no length it never ends."""

    observation_space = NUMBER

    def __init__(self, length=3, bounds=None):
        self.length = length
        self.action_space = Discrete(2) if bounds is None else Box(*bounds, (1,))
        self.resets, self.received = [], []

    def reset(self, *, seed=None, options=None):
        self.resets.append((seed, options))
        self.steps = 0
        return _number(0), {}

    def step(self, action):
        self.received.append(action)
        self.steps += 1
        return _number(self.steps), 1.0, self.steps == self.length, False, {}


class Replay(gym.Env):
    """Plays back the observations, rewards and infos of episode `seed`, whatever the actions."""

    def __init__(self, spaces, episodes):
        self.observation_space, self.action_space, self.episodes = spaces.observation, spaces.action, episodes

    def reset(self, *, seed=None, options=None):
        self.episode, self.steps = self.episodes[seed], 0
        return self._view()

    def step(self, action):
        self.steps += 1
        observation, info = self._view()
        return observation, self.episode.rewards[self.steps - 1], self.steps == len(self.episode), False, info

    def _view(self):
        info = self.episode.infos[self.steps] if self.episode.infos else {}
        return map_values(lambda leaf: leaf[self.steps], self.episode.observations), info


class ComeAndGo(ParallelEnv):
    """`early` acts at steps 0 and 1, `steady` at 0 to 3, and `late`, which has other spaces, at 2 and 3."""

    possible_agents = ("early", "steady", "late")

    def observation_space(self, agent):
        return Discrete(5) if agent == "late" else NUMBER

    def action_space(self, agent):
        return Box(-2, 2, (2,)) if agent == "late" else Discrete(2)

    def reset(self, seed=None, options=None):
        self.steps, self.agents = 0, ["early", "steady"]
        return self._observe(self.agents), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self.steps += 1
        self.agents = {1: ["early", "steady"], 4: []}.get(self.steps, ["steady", "late"])
        present = list(dict.fromkeys([*actions, *self.agents]))
        terminated = {agent: agent not in self.agents and agent != "late" for agent in present}
        truncated = {agent: agent not in self.agents and agent == "late" for agent in present}
        return self._observe(present), dict.fromkeys(actions, 1.0), terminated, truncated, {}

    def _observe(self, agents):
        return {agent: self.steps if agent == "late" else _number(self.steps) for agent in agents}


class Turns(AECEnv):
    """Two players take two turns each. Move n pays the mover n, and the other player 10 n."""

    possible_agents = ("first", "second")

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return Discrete(3)

    def observe(self, agent):
        return _number(self.moves)

    def reset(self, seed=None, options=None):
        self.moves, self.agents, self.agent_selection = 0, list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self._offer_moves()

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        assert self.infos[self.agent_selection]["action_mask"][action]
        self.moves += 1
        self.rewards = {agent: self.moves * (1 if agent == self.agent_selection else 10) for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, self.moves == 4)
        self.agent_selection = self.agents[self.moves % 2]
        self._offer_moves()

    def _offer_moves(self):
        self.infos = {agent: {"action_mask": np.arange(3) != self.moves % 3} for agent in self.agents}

    def close(self):
        pass


class WithAReserve(ComeAndGo):
    """Declares an agent with spaces of its own, who never turns up."""

    possible_agents = (*ComeAndGo.possible_agents, "reserve")

    def action_space(self, agent):
        return Discrete(9) if agent == "reserve" else super().action_space(agent)
