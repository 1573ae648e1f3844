"""Records `cue`."""

from recipe import record
from sample_tasks.cue import ASK


def remembers(observation, state, rng):
    cue = state.setdefault("cue", observation["symbol"])
    return cue if observation["phase"] == ASK else int(rng.integers(4))


if __name__ == "__main__":
    record("sample_tasks.cue:Cue", name="cue", episodes=2000, policy=remembers)
