"""Records `patrol`."""

import numpy as np
from recipe import record


def seek(reward, state, rng):
    """Turns round after a step that did not pay, and one time in ten steps at random."""
    way = state.get("way", 1) if reward is None or reward > 0 else 1 - state["way"]
    state["way"] = int(rng.integers(2)) if rng.random() < 0.1 else way
    return state["way"]


def track(observation, state, rng):
    """Expects the drone to repeat its last move, and aims with a shaky hand."""
    position, colour = observation["drone"]
    aim, state["seen"] = 2 * position - state.get("seen", position), position
    return {"aim": np.clip(aim + rng.normal(0, 10, 2), -1000, 1000).astype(np.float32), "colour": colour}


def team(observation, agent, reward, state, rng):
    return track(observation, state, rng) if agent == "tracker" else seek(reward, state, rng)


if __name__ == "__main__":
    record("sample_tasks.patrol:Patrol", name="patrol", episodes=400, policy=team)
