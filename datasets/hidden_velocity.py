"""Records `hidden-velocity`."""

from recipe import record


def teacher(observation, info, rng):
    position, speed, angle, spin = info["state"]
    if rng.random() < 0.3:
        return int(rng.integers(2))
    return int(angle + 0.5 * spin + 0.02 * position + 0.1 * speed > 0)


if __name__ == "__main__":
    record("sample_tasks.cartpole:HiddenVelocity", name="hidden-velocity", episodes=100, policy=teacher, max_steps=500)
