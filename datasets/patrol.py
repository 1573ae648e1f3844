"""Records `patrol`."""

import numpy as np
from recipe import record


def seek(reward, state, rng):
    """Turns round after a step that did not pay, and picks a random direction one time in ten."""
    direction = state.get("direction", 1) if reward is None or reward > 0 else 1 - state["direction"]
    state["direction"] = int(rng.integers(2)) if rng.random() < 0.1 else direction
    return state["direction"]


def track(observation, state, rng):
    """Expects the drone to repeat its last move, and aims there with Gaussian noise."""
    position, colour = observation["drone"]
    aim = 2 * position - state.get("previous_position", position)
    state["previous_position"] = position
    return {"aim": np.clip(aim + rng.normal(0, 10, 2), -1000, 1000).astype(np.float32), "colour": colour}


def team(observation, agent, reward, state, rng):
    return track(observation, state, rng) if agent == "tracker" else seek(reward, state, rng)


if __name__ == "__main__":
    record("sample_tasks.patrol:Patrol", name="patrol", episodes=400, policy=team)
