"""Ranks policies of different quality by fitted Q evaluation alone, and compares that order with their rollouts'.

python benchmarks/ranking.py DATA_FOLDER [--only cartpole] [--seed 0]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from command import SEEDS

import offline_rl as orl

BAR, ROLLOUTS = 0.8, 100
SMALL = {"model": {"hidden": [64, 64]}, "evaluation": {"episodes": 0}}
# name: (file, environment, the policies as (algorithm, updates))
TASKS = {
    "cartpole": (
        "cartpole_random_v1.1.0.h5",
        "CartPole-v1",
        [
            ("bc", 10),
            ("bc", 2000),
            *(("marwil", n) for n in (3, 10, 30, 100, 2000)),
            *(("cql", n) for n in (100, 500, 4000)),
        ],
    ),
    "pendulum": (
        "pendulum_random_v1.1.0.h5",
        "Pendulum-v1",
        [("bc", 10), ("bc", 2000), ("marwil", 3000), *(("cql", n) for n in (300, 1000, 1500, 2000, 3000, 4000, 6000))],
    ),
}


def measure(data, name, seed):
    """The policies are trained on one half of the episodes, and evaluated on the other."""
    file, env, policies = TASKS[name]
    source = next(data.rglob(file), None)
    if source is None:
        sys.exit(f"There is no {file} under {data}.")
    training, held_out = orl.split_dataset(orl.import_dataset(source, name=name, env=env), fraction=0.5, seed=seed)
    rows = []
    for algorithm, updates in policies:
        job = orl.Job(dataset=training, algorithm=algorithm, training={"updates": updates, "seed": seed}, **SMALL)
        run = orl.train(job, progress=False)
        started = time.perf_counter()
        fqe = orl.estimate(run, held_out).estimates["fqe"]
        seconds = time.perf_counter() - started
        rollouts = orl.evaluate(run, episodes=ROLLOUTS)
        rows.append({"fqe": fqe.value, "return": rollouts.mean_return})
        print(
            f"{name} {algorithm} {updates}: FQE {fqe.value:.1f} ({fqe.low:.1f} to {fqe.high:.1f}) in {seconds:.0f} s, "
            f"return {rollouts.mean_return:.1f}",
            *fqe.doubts,
            flush=True,
        )
    correlation = pd.DataFrame(rows).rank().corr().loc["fqe", "return"]
    print(f"{name}: Spearman {correlation:.2f} over {len(rows)} policies, bar {BAR}", flush=True)
    return correlation >= BAR


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="A folder that holds d3rlpy's files, at any depth.")
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seed", type=int, default=SEEDS[0])
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as home:
        os.environ["OFFLINE_RL_HOME"] = home
        passed = [measure(args.data, name, args.seed) for name in args.only]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
