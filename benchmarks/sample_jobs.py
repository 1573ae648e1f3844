"""Records the sample datasets, and runs the jobs in pipelines/ beside their baselines.

python benchmarks/sample_jobs.py [--only cue patrol] [--seeds 0 1]
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from command import SEEDS, offline_rl, run

ROOT = Path(__file__).resolve().parents[1]
PLAIN = ["connectors=[]", "model.memory=none"]
SPREAD = "mpe2.simple_spread_v4:parallel_env"
EVALUATION_SEED = 1_000_000

# recipe: [(job, changed settings, the mean return to reach)]
TASKS = {
    "hidden_velocity": [
        ("hidden_velocity_stacking", [], 400),
        ("hidden_velocity_lstm", [], 400),
        ("hidden_velocity_attention", [], 400),
        ("hidden_velocity_stacking", PLAIN, None),
    ],
    "cue": [("cue_attention", [], 0.95), ("cue_attention", PLAIN, None)],
    "patrol": [("patrol", [], None), ("patrol", PLAIN, None)],
    "simple_spread": [("simple_spread", [], None)],
    "catch": [("catch_pixels", [], None)],
    "cartpole_demo": [("pole_length_sweep", [], None)],
}


def spread_bar(home):
    """90% of the way from random play to the scripted team, both on the evaluation's episodes."""
    returns = []
    for policy in ("random", "simple_spread:spread"):
        arguments = ["--policy", policy, "--episodes", 200, "--seed", EVALUATION_SEED]
        returns.append(offline_rl(home, "record", SPREAD, "--name", "reference", *arguments)["mean_return"])
    print(f"  random play {returns[0]:.2f}, the scripted team {returns[1]:.2f}")
    return returns[0] + 0.9 * (returns[1] - returns[0])


def measure(home, job, settings, bar, seeds):
    evaluations, seconds = [], []
    for seed in seeds:
        changes = [f"--set={setting}" for setting in (*settings, f"training.seed={seed}")]
        started = time.perf_counter()
        evaluations.append(offline_rl(home, "train", ROOT / "pipelines" / f"{job}.yaml", *changes)["evaluation"])
        seconds.append(time.perf_counter() - started)
    returns = [evaluation["mean_return"] for evaluation in evaluations]
    passed = bar is None or fmean(returns) >= bar
    verdict = "" if bar is None else f", bar {bar:.2f} {'met' if passed else 'MISSED'}"
    by_seed = ", ".join(f"{mean_return:.2f}" for mean_return in returns)
    print(f"  {job} {' '.join(settings)}: {fmean(returns):.2f} ({by_seed}){verdict}, at most {max(seconds):.0f} s")
    if len(evaluations[0]["modules"]) > 1:
        for module in evaluations[0]["modules"]:
            module_return = fmean(evaluation["modules"][module]["mean_return"] for evaluation in evaluations)
            print(f"    {module}: {module_return:.2f}")
    for tag in evaluations[0]["tags"]:
        for scores in zip(*(evaluation["tags"][tag] for evaluation in evaluations), strict=True):
            print(f"    {tag} = {scores[0]['value']}: {fmean(score['mean_return'] for score in scores):.2f}")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    args = parser.parse_args()
    passed = []
    sys.stdout.reconfigure(line_buffering=True)
    # The command finds the scripted players in the current folder.
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(ROOT / "datasets"):
        for task in args.only:
            print(run(home, sys.executable, f"{task}.py"), end="")
            for job, settings, bar in TASKS[task]:
                needed = spread_bar(home) if task == "simple_spread" else bar
                passed.append(measure(home, job, settings, needed, args.seeds))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
