"""Trains with default settings on public datasets, through the command, and compares the returns with their bars.

python benchmarks/bars.py DATA_FOLDER [--only pendulum_random-cql] [--seeds 0 1]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from command import SEEDS
from learning import format_results, import_source, train_seeds

# name: (file, environment, algorithm, updates, the mean return to reach, or None for a baseline)
CASES = {
    "cartpole-bc": ("cartpole_v1.1.0.h5", "CartPole-v1", "bc", 5_000, 475),
    "cartpole_random-bc": ("cartpole_random_v1.1.0.h5", "CartPole-v1", "bc", 5_000, None),
    "cartpole_random-marwil": ("cartpole_random_v1.1.0.h5", "CartPole-v1", "marwil", 5_000, 400),
    "cartpole_random-cql": ("cartpole_random_v1.1.0.h5", "CartPole-v1", "cql", 10_000, 450),
    "pendulum_random-bc": ("pendulum_random_v1.1.0.h5", "Pendulum-v1", "bc", 5_000, None),
    "pendulum_random-marwil": ("pendulum_random_v1.1.0.h5", "Pendulum-v1", "marwil", 5_000, None),
    "pendulum_random-cql": ("pendulum_random_v1.1.0.h5", "Pendulum-v1", "cql", 10_000, -200),
    "pendulum_random-iql": ("pendulum_random_v1.1.0.h5", "Pendulum-v1", "iql", 15_000, -200),
    "pendulum_random-fql": ("pendulum_random_v1.1.0.h5", "Pendulum-v1", "fql", 10_000, -200),
    "hopper_replay-iql": ("hopper-v5-replay.hdf5", "Hopper-v5", "iql", 50_000, 2_800),
}


def measure(data, name, seeds, settings):
    file, env, algorithm, updates, bar = CASES[name]
    source = next(data.rglob(file), None)
    if source is None:
        sys.exit(f"There is no {file} under {data}.")
    with tempfile.TemporaryDirectory() as home:
        import_source(home, source, env)
        results = train_seeds(home, algorithm, updates, seeds, settings)
    passed = bar is None or fmean(mean_return for mean_return, _ in results) >= bar
    verdict = "no bar" if bar is None else f"bar {bar} {'met' if passed else 'MISSED'}"
    print(f"{name}: {format_results(results)}, {verdict}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="A folder that holds the files, at any depth.")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Passed on to `train`.")
    args = parser.parse_args()
    passed = [measure(args.data, name, args.seeds, args.set) for name in args.only]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
