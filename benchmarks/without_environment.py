"""Trains `auto` on public logs of random play without naming their environments, and only then tries the policy there.

python benchmarks/without_environment.py DATA_FOLDER [--only cartpole_random] [--seeds 0 1]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from command import SEEDS

import offline_rl as orl

# name: (environment, the mean return to reach)
CASES = {"cartpole_random": ("CartPole-v1", 450), "pendulum_random": ("Pendulum-v1", -200)}


def measure(dataset, env, seed):
    started = time.process_time()
    run = orl.train(orl.Job(dataset=dataset, training={"seed": seed}), progress=False)
    seconds, decision = time.process_time() - started, run.summary()["verdict"]["decision"]
    assert run.evaluation is None
    mean_return = orl.evaluate(run, env=env, episodes=20).mean_return
    winner = f"{run.record.selection.winner} at {run.record.updates:,} updates"
    print(f"{dataset.name}, seed {seed}: {mean_return:.1f}, {winner}, {decision}, {seconds:.0f} s of CPU", flush=True)
    return mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="A folder that holds d3rlpy's files, at any depth.")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    args = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as home:
        os.environ["OFFLINE_RL_HOME"] = home
        for name in args.only:
            env, bar = CASES[name]
            dataset = orl.import_dataset(next(args.data.rglob(f"{name}_v*.h5")), name=name)
            mean_return = fmean(measure(dataset, env, seed) for seed in args.seeds)
            missed |= mean_return < bar
            print(f"{name}: {mean_return:.1f}, bar {bar} {'met' if mean_return >= bar else 'MISSED'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
