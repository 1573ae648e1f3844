"""Records `obstacle`."""

import numpy as np
from recipe import record
from sample_tasks.obstacle import GOAL


def passes_on_either_side(observation, state, rng):
    """Heads for the obstacle, swerves to a side that it chose by a coin flip, and then heads for the goal."""
    side = state.setdefault("side", rng.choice([-1, 1]))
    height = observation[1]
    if height < -0.5:
        target = np.zeros(2)
    elif height < 0.2:
        target = np.array([0.45 * side, height + 0.2])
    else:
        target = GOAL
    heading = (target - observation) / np.linalg.norm(target - observation)
    return (0.8 * heading + rng.normal(0, 0.1, 2)).clip(-1, 1).astype(np.float32)


if __name__ == "__main__":
    record("sample_tasks.obstacle:Obstacle", name="obstacle", episodes=200, policy=passes_on_either_side)
