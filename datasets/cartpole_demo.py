"""Records `cartpole-demo`, as `offline-rl demo` does."""

from recipe import record

from offline_rl.jobs.demo import RECORDING

if __name__ == "__main__":
    record(**RECORDING)
