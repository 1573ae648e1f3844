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
        self._seeker = Dict(milestone=Box(0, 2 * FIRST_MILESTONE, (1,)), weather=Discrete(3)), Discrete(2)
        self._tracker = Dict(drone=Tuple([sky, Discrete(3)])), Dict(aim=sky, colour=Discrete(3))

    def observation_space(self, agent):
        return (self._seeker if agent in SEEKERS else self._tracker)[0]

    def action_space(self, agent):
        return (self._seeker if agent in SEEKERS else self._tracker)[1]

    def reset(self, seed=None, options=None):
        self._rng = np.random.default_rng(seed)
        self.agents, self._steps = list(self.possible_agents), 0
        self._places = {agent: self._rng.integers(ROAD_LENGTH) for agent in SEEKERS}
        self._beacons = {agent: self._elsewhere(place) for agent, place in self._places.items()}
        self._drone, self._heading = self._rng.uniform(-SKY / 2, SKY / 2, 2), self._rng.uniform(0, 2 * np.pi)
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
        over = self._steps == STEPS
        self.agents = [] if over else self.agents
        flags = dict.fromkeys(rewards, False), dict.fromkeys(rewards, over)
        return self._observe(), rewards, *flags, {agent: {} for agent in rewards}

    def _walk(self, agent, direction):
        closer = direction * (self._beacons[agent] - self._places[agent]) > 0
        self._places[agent] += direction
        if self._places[agent] == self._beacons[agent]:
            self._beacons[agent] = self._elsewhere(self._places[agent])
        return 1.0 if closer else -1.0

    def _elsewhere(self, place):
        return place + self._rng.choice([-1, 1]) * self._rng.integers(5, 15)

    def _observe(self):
        seen = {
            agent: {"milestone": np.array([FIRST_MILESTONE + place], np.float32), "weather": int(self._rng.integers(3))}
            for agent, place in self._places.items()
        }
        return seen | {"tracker": {"drone": (self._drone.astype(np.float32), self._colour)}}
