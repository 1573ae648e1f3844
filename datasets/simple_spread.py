"""Records `simple-spread`."""

from itertools import permutations

import numpy as np
from recipe import record

ENV = "mpe2.simple_spread_v4:parallel_env"
PUSHES = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


def spread(observation):
    """Assigns landmarks to minimise the team's summed squared distance, and steers to this agent's."""
    velocity, landmarks = observation[:2], observation[4:10].reshape(3, 2)
    team = np.vstack([[0, 0], observation[10:14].reshape(2, 2)])
    costs = np.square(team[:, None] - landmarks).sum(axis=2)
    assignment = min(permutations(range(3)), key=lambda order: costs[range(3), order].sum())
    coasting_error = landmarks[assignment[0]] - 0.4 * velocity
    return int(np.linalg.norm(coasting_error - 0.2 * PUSHES, axis=1).argmin())


if __name__ == "__main__":
    # The team has mostly settled after 10 of the 25 steps, and behaviour cloning needs to see many layouts.
    record(ENV, name="simple-spread", episodes=15_000, max_steps=10, policy=spread)
