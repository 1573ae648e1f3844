"""A team task that needs history, nested spaces and normalisation at once."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from pettingzoo import ParallelEnv

STEPS, FIRST_MILESTONE, ROAD_LENGTH = 40, 5000, 20
SKY, DRONE_SPEED, BEAM_RADIUS = 1000, 70, 35
SEEKERS = ("seeker_0", "seeker_1")


class Patrol(ParallelEnv):
    """Two seekers walk a road, and a tracker aims a beam at a drone.

    A seeker cannot see its beacon. It earns 1 for a step towards it and -1 for a step away, and a beacon that is
    reached moves. The tracker earns 1 for aiming where the drone is about to be, with a beam of the drone's colour.
    """

    possible_agents = (*SEEKERS, "tracker")

    def __init__(self):
        sky = Box(-SKY, SKY, (2,))
        self._seeker_spaces = Dict(milestone=Box(0, 2 * FIRST_MILESTONE, (1,)), weather=Discrete(3)), Discrete(2)
        self._tracker_spaces = Dict(drone=Tuple([sky, Discrete(3)])), Dict(aim=sky, colour=Discrete(3))

    def observation_space(self, agent):
        return (self._seeker_spaces if agent in SEEKERS else self._tracker_spaces)[0]

    def action_space(self, agent):
        return (self._seeker_spaces if agent in SEEKERS else self._tracker_spaces)[1]

    def reset(self, seed=None, options=None):
        self._rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._steps = 0
        self._positions = {agent: self._rng.integers(ROAD_LENGTH) for agent in SEEKERS}
        self._beacons = {agent: self._new_beacon(position) for agent, position in self._positions.items()}
        self._drone = self._rng.uniform(-SKY / 2, SKY / 2, 2)
        self._heading = self._rng.uniform(0, 2 * np.pi)
        self._colour = int(self._rng.integers(3))
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {agent: self._walk(agent, 2 * actions[agent] - 1) for agent in SEEKERS}
        self._heading += 0.3
        self._drone = self._drone + DRONE_SPEED * np.array([np.cos(self._heading), np.sin(self._heading)])
        beam = actions["tracker"]
        on_target = np.linalg.norm(beam["aim"] - self._drone) < BEAM_RADIUS
        rewards["tracker"] = float(on_target and beam["colour"] == self._colour)
        self._colour = int(self._rng.integers(3))
        self._steps += 1
        truncated = self._steps == STEPS
        if truncated:
            self.agents = []
        terminations = dict.fromkeys(rewards, False)
        truncations = dict.fromkeys(rewards, truncated)
        return self._observe(), rewards, terminations, truncations, {agent: {} for agent in rewards}

    def _walk(self, agent, direction):
        closer = direction * (self._beacons[agent] - self._positions[agent]) > 0
        self._positions[agent] += direction
        if self._positions[agent] == self._beacons[agent]:
            self._beacons[agent] = self._new_beacon(self._positions[agent])
        return 1.0 if closer else -1.0

    def _new_beacon(self, position):
        return position + self._rng.choice([-1, 1]) * self._rng.integers(5, 15)

    def _observe(self):
        observations = {
            agent: {
                "milestone": np.array([FIRST_MILESTONE + position], np.float32),
                "weather": int(self._rng.integers(3)),
            }
            for agent, position in self._positions.items()
        }
        return observations | {"tracker": {"drone": (self._drone.astype(np.float32), self._colour)}}
