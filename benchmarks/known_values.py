"""Trains on simulated logs, and checks each policy and its verdict against the policy's true value.

python benchmarks/known_values.py [--tasks silo] [--algorithms iql] [--seeds 0 1] [--set KEY=VALUE] [--out FILE.jsonl]
python benchmarks/known_values.py --summarise FILE.jsonl
"""

import argparse
import json
import os
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import yaml
from command import SEEDS
from simulated_logs import TASKS

import offline_rl as orl

ALGORITHMS = ("marwil", "iql", "cql", "td3_bc", "rebrac")
CONTINUOUS_ONLY = ("td3_bc", "rebrac")
CLEAR_SHARE = 0.3


def train(simulator, algorithm, seed, settings):
    """The saved policy, the verdict (empty without a holdout), and the seconds that training and evaluation took."""
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, OFFLINE_RL_HOME=home):
        orl.import_dataset(simulator.log(seed), name="simulated", **simulator.import_options())
        job = {"dataset": "simulated", "algorithm": {"name": algorithm}, "training": {"seed": seed}}
        file = Path(home, "job.yaml")
        file.write_text(yaml.safe_dump(job | {"evaluation": {"holdout": 0.25}}))
        started = time.perf_counter()
        run = orl.train(orl.load_job(file, settings), progress=False)
        seconds = time.perf_counter() - started
        return orl.load_policy(run.path), run.summary().get("verdict") or {}, seconds


def score(task, algorithm, seed=0, settings=None):
    """One run's results. `task` is a name in TASKS, and `settings` maps a job's dotted keys to values."""
    simulator = TASKS[task]
    policy, verdict, seconds = train(simulator, algorithm, seed, settings)
    baseline = simulator.values(simulator.behaviour())
    gains = simulator.values(lambda obs: policy.act_batch(obs)[0]) - baseline
    gain, error = float(gains.mean()), float(gains.std(ddof=1) / len(gains) ** 0.5)
    if simulator.reference_policy:
        share = gain / float((simulator.values(simulator.reference_policy) - baseline).mean())
        harmed = share < -0.1
    else:
        share = None
        harmed = gain < -0.03 * abs(float(baseline.mean()))
    interval = verdict.get("gain")
    covered = None
    if interval:
        covered = interval["low"] - 2 * error <= gain <= interval["high"] + 2 * error
    return {
        "task": task,
        "algorithm": algorithm,
        "seed": seed,
        "settings": settings or {},
        "true_gain": gain,
        "standard_error": error,
        "share": share,
        "harmed": harmed,
        "decision": verdict.get("decision"),
        "interval": interval,
        "reasons": verdict.get("reasons", []),
        "covered": covered,
        "falsely_better": verdict.get("decision") == "better" and (share is None or gain <= 0),
        "seconds": round(seconds, 1),
    }


def table_cell(runs):
    if not runs:
        return ""
    harmed = f"{count(runs, 'harmed')} harmed"
    if runs[0]["share"] is None:
        return harmed
    share = f"{fmean(run['share'] for run in runs):.2f}"
    return f"{share} ({harmed})" if any(run["harmed"] for run in runs) else share


def count(runs, key):
    return f"{sum(run[key] for run in runs)} of {len(runs)}"


def summarise(runs):
    tasks, algorithms = (list(dict.fromkeys(run[key] for run in runs)) for key in ("task", "algorithm"))
    print(f"\n| Task | {' | '.join(algorithms)} |\n|---|{'---|' * len(algorithms)}")
    for task in tasks:
        groups = ([run for run in runs if (run["task"], run["algorithm"]) == (task, name)] for name in algorithms)
        print(f"| {task} | {' | '.join(map(table_cell, groups))} |")
    with_verdict = [run for run in runs if run["decision"]]
    detected = [run["decision"] == "better" for run in with_verdict if (run["share"] or 0) > CLEAR_SHARE]
    print("\n| Outcome | Runs |\n|---|---|")
    print(f"| Harmed | {count(runs, 'harmed')} |")
    print(f"| Falsely `better` | {count(with_verdict, 'falsely_better')} |")
    print(f"| Intervals that cover the true gain | {count([run for run in runs if run['interval']], 'covered')} |")
    print(f"| `better` where the share is above {CLEAR_SHARE} | {sum(detected)} of {len(detected)} |")


def parse_setting(text):
    key, value = text.split("=", 1)
    try:
        return key, json.loads(value)  # YAML alone would read 3e-4 as text.
    except ValueError:
        return key, yaml.safe_load(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--algorithms", nargs="+", default=ALGORITHMS, help="td3_bc and rebrac skip discrete tasks.")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="Each seeds both the log and the training.")
    parser.add_argument("--set", nargs="+", action="extend", type=parse_setting, default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, metavar="FILE.jsonl", help="Each run's line is appended to this file.")
    parser.add_argument("--summarise", type=Path, metavar="FILE.jsonl", help="Only print the tables of saved lines.")
    args = parser.parse_args()
    if args.summarise:
        summarise([json.loads(line) for line in args.summarise.read_text().splitlines() if line.strip()])
        return
    if args.out:
        args.out.touch()  # A bad path should fail before the first training run.
    runs = []
    for seed, task, algorithm in product(args.seeds, args.tasks, args.algorithms):
        if algorithm in CONTINUOUS_ONLY and not TASKS[task].continuous:
            continue
        runs.append(score(task, algorithm, seed, dict(args.set)))
        line = json.dumps(runs[-1])
        print(line, flush=True)
        if args.out:
            with args.out.open("a") as file:
                print(line, file=file)
    summarise(runs)


if __name__ == "__main__":
    main()
