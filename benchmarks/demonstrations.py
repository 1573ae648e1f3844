"""Flow matching against least squares, both with chunks, on the obstacle and on Push-T.

python benchmarks/demonstrations.py obstacle pusht [--pusht pusht.zarr.zip] [--seeds 0 1] [--algorithms flow_bc]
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

# task: (what is measured, its value in an episode of some return, the bar for flow_bc, whether a mean meets it)
TASKS = {
    "obstacle": ("share of collisions", lambda total: total < 0, "under 0.05", lambda mean: mean < 0.05),
    "pusht": ("highest reward", lambda total: total, "at least 0.90", lambda mean: mean >= 0.9),
}


def measure(home, task, algorithm, seeds, settings):
    title, value_of, bar, meets_bar = TASKS[task]
    values, seconds = [], []
    for seed in seeds:
        changes = [f"--set={setting}" for setting in (f"algorithm={algorithm}", f"training.seed={seed}", *settings)]
        started = time.perf_counter()
        evaluation = offline_rl(home, "train", ROOT / "pipelines" / f"{task}.yaml", *changes)["evaluation"]
        seconds.append(time.perf_counter() - started)
        values.append(fmean(map(value_of, evaluation["returns"])))
    passed = algorithm != "flow_bc" or meets_bar(fmean(values))
    verdict = f", bar of {bar} {'met' if passed else 'MISSED'}" if algorithm == "flow_bc" else ""
    by_seed = ", ".join(f"{value:.3f}" for value in values)
    print(f"{task}, {algorithm}: {title} {fmean(values):.3f} ({by_seed}){verdict}, at most {max(seconds):.0f} s")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--pusht", type=Path, help="Diffusion Policy's demonstrations, as a zarr folder or zip file.")
    parser.add_argument("--algorithms", nargs="+", choices=["flow_bc", "bc", "auto"], default=["flow_bc", "bc"])
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Passed on to `train`.")
    args = parser.parse_args()
    if "pusht" in args.tasks and args.pusht is None:
        parser.error("pusht needs --pusht.")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as home:
        if "pusht" in args.tasks:
            offline_rl(home, "datasets", "import", args.pusht, "--name=pusht")
        if "obstacle" in args.tasks:
            with contextlib.chdir(ROOT / "datasets"):
                run(home, sys.executable, "obstacle.py")
        passed = [measure(home, task, name, args.seeds, args.set) for task in args.tasks for name in args.algorithms]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
