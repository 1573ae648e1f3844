"""A test of long memory."""

import gymnasium as gym
from gymnasium.spaces import Dict, Discrete

SHOW, WAIT, ASK = range(3)


class Cue(gym.Env):
    """Shows one of four symbols, then random ones. Naming the first, `delay` steps later, pays 1."""

    def __init__(self, delay=30):
        self.delay = delay
        self.observation_space = Dict(phase=Discrete(3), symbol=Discrete(4))
        self.action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.cue = int(self.np_random.integers(4))
        return {"phase": SHOW, "symbol": self.cue}, {}

    def step(self, action):
        answered = self.steps == self.delay
        self.steps += 1
        observation = {"phase": ASK if self.steps == self.delay else WAIT, "symbol": int(self.np_random.integers(4))}
        return observation, float(answered and action == self.cue), answered, False, {}
