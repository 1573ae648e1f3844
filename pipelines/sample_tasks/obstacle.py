"""A task that demonstrators do in two ways, whose average fails."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

RADIUS, SPEED, GOAL, MAX_STEPS = 0.25, 0.05, np.array([0.0, 1.0]), 80


class Obstacle(gym.Env):
    """A point moves from near (0, -1) to (0, 1), past a disc at the origin. Arriving pays 1, and a collision -1."""

    def __init__(self):
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.position = np.array([0.0, -1.0]) + self.np_random.uniform(-0.1, 0.1, 2)
        return self.position.astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        self.position = self.position + SPEED * np.clip(action, -1, 1)
        collided = bool(np.linalg.norm(self.position) < RADIUS)
        arrived = bool(np.linalg.norm(self.position - GOAL) < 0.15)
        reward = float(arrived) - float(collided)
        return self.position.astype(np.float32), reward, collided or arrived, self.steps == MAX_STEPS, {}
