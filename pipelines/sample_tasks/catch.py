"""A game that is seen only as pixels."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

CELLS, PIXELS_PER_CELL = 8, 3
BALL, PADDLE = (255, 80, 80), (80, 160, 255)


class Catch(gym.Env):
    """A ball falls, drifting sideways and bouncing off the walls. Meeting it with the paddle pays 1."""

    def __init__(self):
        self.observation_space = Box(0, 255, (CELLS * PIXELS_PER_CELL, CELLS * PIXELS_PER_CELL, 3), np.uint8)
        self.action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = 0
        self.column = self.np_random.integers(CELLS)
        self.paddle = self.np_random.integers(2, CELLS - 2)
        self.drift = self.np_random.integers(-1, 2)
        return self._draw(), {}

    def step(self, action):
        self.paddle = min(max(self.paddle + action, 0), CELLS - 1)
        if not 0 <= self.column + self.drift < CELLS:
            self.drift = -self.drift
        self.row += 1
        self.column += self.drift
        landed = self.row == CELLS - 1
        return self._draw(), float(landed and self.paddle == self.column), landed, False, {}

    def _draw(self):
        cells = np.zeros((CELLS, CELLS, 3), np.uint8)
        cells[-1, self.paddle] = PADDLE
        cells[self.row, self.column] = BALL
        return cells.repeat(PIXELS_PER_CELL, axis=0).repeat(PIXELS_PER_CELL, axis=1)
