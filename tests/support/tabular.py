"""A small MDP whose values are computed exactly. State 3 ends an episode, and otherwise a time limit does."""

import numpy as np
from gymnasium.spaces import Discrete

import offline_rl as orl
from support.data import dataset_of, small_job

SPACES, HORIZON, DISCOUNT = orl.AgentSpaces(Discrete(4), Discrete(2)), 4, 0.9
START = np.array([0.5, 0.3, 0.2, 0])
MOVES = np.array(
    [
        [[0.7, 0.2, 0.0, 0.1], [0.1, 0.7, 0.2, 0.0]],
        [[0.1, 0.2, 0.7, 0.0], [0.6, 0.1, 0.0, 0.3]],
        [[0.5, 0.2, 0.1, 0.2], [0.1, 0.2, 0.6, 0.1]],
        [[0.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0, 1.0]],
    ]
)
REWARDS = np.array([[0.2, 0.0], [1.0, 0.3], [0.5, 2.0], [0, 0]])
LOGGER = np.array([[0.4, 0.6], [0.7, 0.3], [0.45, 0.55], [0.5, 0.5]])
GOOD = np.eye(2)[[1, 0, 1, 0]]


def true_value(probabilities):
    values = np.zeros(4)
    for _ in range(HORIZON):
        values = (probabilities * (REWARDS + DISCOUNT * MOVES @ values)).sum(axis=1)
    return START @ values


def log(episodes, seed, policy=LOGGER, name="log", probabilities=True):
    rng = np.random.default_rng(seed)

    def draw(chances):
        return (rng.random((episodes, 1)) > chances.cumsum(axis=-1)[..., :-1]).sum(axis=1)

    states, actions = np.zeros((episodes, HORIZON + 1), int), np.zeros((episodes, HORIZON), int)
    states[:, 0] = draw(START)
    for step in range(HORIZON):
        actions[:, step] = draw(policy[states[:, step]])
        states[:, step + 1] = draw(MOVES[states[:, step], actions[:, step]])
    rewards = REWARDS[states[:, :-1], actions] + rng.normal(0, 0.3, actions.shape)
    made = (
        orl.Episode(
            observations=seen[: steps + 1],
            actions=done[:steps],
            rewards=paid[:steps],
            action_logps=np.log(policy[seen[:steps], done[:steps]]) if probabilities else None,
            end="terminated" if seen[steps] == 3 else "truncated",
        )
        for seen, done, paid, steps in zip(states, actions, rewards, (states[:, :-1] != 3).sum(axis=1), strict=True)
    )
    return dataset_of(*made, spaces=SPACES, name=name)


def run_of(policy, **more):
    """A clone of a table of probabilities."""
    algorithm = {"name": "bc", "learning_rate": 0.02}
    return orl.train(
        small_job(log(200, 1000, policy, "shown"), algorithm, 100, {"batch_size": 64}, **more), progress=False
    )
