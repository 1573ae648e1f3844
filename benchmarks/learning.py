"""Final returns on any dataset, with default settings and through the command, and optionally d3rlpy's beside them.

python benchmarks/learning.py d4rl://hopper-medium-v2 [--env ID] [--algorithms iql cql] [--updates 50000] [--d3rlpy]
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from command import offline_rl, peer
from transitions import save_transitions

import offline_rl as orl
from offline_rl import hosting

IN_D3RLPY = ("bc", "cql", "iql", "td3_bc", "rebrac")


def imported(home, source, env):
    return offline_rl(home, "datasets", "import", source, "--name=data", *[f"--env={env}"] * bool(env))


def ours(home, algorithm, updates, seeds, settings):
    """Each seed's final return and rate. On a GPU the seeds train together."""
    sweep = {"seeds": seeds, "at_once": 1, "together": torch.cuda.is_available()}
    job = {"dataset": "data", "algorithm": algorithm, "training": {"updates": updates}, "sweep": sweep}
    (file := Path(home, "job.yaml")).write_text(json.dumps(job | {"evaluation": {"every": 0}}))
    runs = offline_rl(home, "train", file, *(f"--set={setting}" for setting in settings))["runs"]
    if runs[0]["evaluation"] is None:
        raise SystemExit(f"There were no rollouts. Pass --env, and install it. {' '.join(runs[0]['warnings'])}")
    return [(run["evaluation"]["mean_return"], run["updates_per_second"]) for run in runs]


def d3rlpys(home, dataset, algorithm, updates, seed, settings):
    if not (file := Path(home, "transitions.npz")).exists():
        save_transitions(orl.open_dataset(dataset["path"]), file)
    run = peer("d3rlpy", "learn", file, algorithm, updates, seed, dataset["environment"]["id"], settings)
    return run["mean_return"], run["rate"]


def described(results):
    returns, rates = zip(*results, strict=True)
    return f"{fmean(returns):.1f} ({', '.join(f'{own:.1f}' for own in returns)}), {fmean(rates):.0f} updates/s"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="Anything that `datasets import` takes.")
    parser.add_argument("--env", help="By default the dataset's.")
    parser.add_argument("--algorithms", nargs="+", choices=hosting.algorithm_names(), default=hosting.algorithm_names())
    parser.add_argument("--updates", type=int, default=50_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Passed on to `train`.")
    parser.add_argument("--d3rlpy", nargs="?", const="too", choices=["too", "only"], help="Needs `make .venv-d3rlpy`.")
    parser.add_argument("--d3rlpy-config", default="{}", metavar="JSON", help="More arguments for d3rlpy's config.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        dataset = imported(home, given.source, given.env)
        print(f"The data: {dataset['mean_return']:.1f}", flush=True)
        for name in given.algorithms:
            if given.d3rlpy != "only":
                results = ours(home, name, given.updates, given.seeds, given.set)
                print(f"{name}: {described(results)}", flush=True)
            if given.d3rlpy and name in IN_D3RLPY:
                config = given.d3rlpy_config
                results = [d3rlpys(home, dataset, name, given.updates, seed, config) for seed in given.seeds]
                print(f"d3rlpy's {name}: {described(results)}", flush=True)


if __name__ == "__main__":
    main()
