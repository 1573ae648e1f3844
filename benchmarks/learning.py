"""Final returns on any dataset, with default settings and through the command, and optionally d3rlpy's beside them.

python benchmarks/learning.py d4rl://hopper-medium-v2 [--env ID] [--algorithms iql cql] [--updates 50000] [--d3rlpy]
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from command import SEEDS, offline_rl, run_peer
from transitions import save_transitions

import offline_rl as orl
from offline_rl import hosting
from offline_rl.training.algorithm_choice import suitable_algorithms

IN_D3RLPY = ("bc", "cql", "iql", "td3_bc", "rebrac")


def import_source(home, source, env):
    env_flag = [f"--env={env}"] if env else []
    return offline_rl(home, "datasets", "import", source, "--name=data", *env_flag)


def train_seeds(home, algorithm, updates, seeds, settings):
    """Each seed's final return and updates per second. On a GPU the seeds train together."""
    sweep = {"seeds": seeds, "at_once": 1, "together": torch.cuda.is_available()}
    job = {"dataset": "data", "algorithm": algorithm, "training": {"updates": updates}, "sweep": sweep}
    file = Path(home, "job.yaml")
    file.write_text(json.dumps(job | {"evaluation": {"every": 0}}))
    runs = offline_rl(home, "train", file, *(f"--set={setting}" for setting in settings))["runs"]
    if runs[0]["evaluation"] is None:
        raise SystemExit(f"There were no rollouts. Pass --env, and install it. {' '.join(runs[0]['warnings'])}")
    return [(run["evaluation"]["mean_return"], run["updates_per_second"]) for run in runs]


def train_d3rlpy(home, dataset, algorithm, updates, seed, settings):
    file = Path(home, "transitions.npz")
    if not file.exists():
        save_transitions(orl.open_dataset(dataset["path"]), file)
    run = run_peer("d3rlpy", "learn", file, algorithm, updates, seed, dataset["environment"]["id"], settings)
    return run["mean_return"], run["rate"]


def format_results(results):
    returns, rates = zip(*results, strict=True)
    by_seed = ", ".join(f"{mean_return:.1f}" for mean_return in returns)
    return f"{fmean(returns):.1f} ({by_seed}), {fmean(rates):.0f} updates/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="Anything that `datasets import` takes.")
    parser.add_argument("--env", help="By default the dataset's.")
    parser.add_argument("--algorithms", nargs="+", choices=hosting.algorithm_names(), help="By default all that suit.")
    parser.add_argument("--updates", type=int, default=50_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Passed on to `train`.")
    parser.add_argument("--d3rlpy", nargs="?", const="too", choices=["too", "only"], help="Needs `make .venv-d3rlpy`.")
    parser.add_argument("--d3rlpy-config", default="{}", metavar="JSON", help="More arguments for d3rlpy's config.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        dataset = import_source(home, args.source, args.env)
        print(f"The data: {dataset['mean_return']:.1f}", flush=True)
        for name in args.algorithms or suitable_algorithms(orl.open_dataset(dataset["path"])):
            if args.d3rlpy != "only":
                results = train_seeds(home, name, args.updates, args.seeds, args.set)
                print(f"{name}: {format_results(results)}", flush=True)
            if args.d3rlpy and name in IN_D3RLPY:
                config = args.d3rlpy_config
                results = [train_d3rlpy(home, dataset, name, args.updates, seed, config) for seed in args.seeds]
                print(f"d3rlpy's {name}: {format_results(results)}", flush=True)


if __name__ == "__main__":
    main()
