"""Trains on data many times the memory budget, and watches the memory of all processes and the wait for data.

python benchmarks/streaming.py [CASE]...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from command import memory_readings
from gymnasium.spaces import Box, Discrete

import offline_rl as orl

STEPS, EPISODE_STEPS, OBSERVATIONS = 2_000_000, 500, 128
BUDGET = 100_000_000
MIN_RATIO = 10
MAX_GROWTH = 0.05
MAX_WAIT = 0.05
TWO_EPOCHS = 2 * STEPS // 256
CASES = {
    "cql-ray": ("cql", {"engine": "ray"}),
    "cql-local": ("cql", {"engine": "local"}),
    "cql-two-learners": ("cql", {"learners": 2}),
    "bc-ray": ("bc", {"engine": "ray"}),
}


def episodes():
    rng = np.random.default_rng(0)
    for _ in range(STEPS // EPISODE_STEPS):
        yield orl.Episode(
            observations=rng.standard_normal((EPISODE_STEPS + 1, OBSERVATIONS), np.float32),
            actions=rng.integers(4, size=EPISODE_STEPS),
            rewards=rng.random(EPISODE_STEPS),
            end="truncated",
        )


def measure(folder, case):
    """The command's result, its peak memory in each quarter of the updates, and its overall peak."""
    algorithm, resources = CASES[case]
    job = {"dataset": "large", "algorithm": algorithm, "training": {"updates": TWO_EPOCHS}}
    (folder / "job.yaml").write_text(json.dumps(job | {"resources": resources | {"memory": BUDGET}}))
    command = [Path(sys.executable).with_name("offline-rl"), "train", folder / "job.yaml", "--out", folder / case]
    with (folder / "log").open("w") as log:
        process = psutil.Popen([*command, "--json"], stdout=subprocess.PIPE, stderr=log)
    metrics = folder / case / "metrics.jsonl"
    quarters = [0.0] * 4
    peak = 0.0
    for reading in memory_readings(process, 0.5):
        peak = max(peak, reading)
        rows = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        if not rows:
            continue
        quarter = 4 * json.loads(rows[-1])["update"] // TWO_EPOCHS
        # After the last update comes the report, which loads a plotting library.
        if quarter < 4:
            quarters[quarter] = max(quarters[quarter], reading)
    if process.returncode:
        sys.exit((folder / "log").read_text())
    return json.load(process.stdout), quarters, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Any of: {', '.join(CASES)}. By default all.")
    cases = parser.parse_args().cases or CASES
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"OFFLINE_RL_HOME": folder, "OMP_NUM_THREADS": "1"}
        spaces = orl.AgentSpaces(Box(-np.inf, np.inf, (OBSERVATIONS,), np.float32), Discrete(4))
        size = orl.create_dataset(episodes(), name="large", spaces=spaces, engine="local").decoded_bytes
        print(f"{size / 1e9:.2f} GB of data, {size / BUDGET:.1f} times the budget", flush=True)
        if size < MIN_RATIO * BUDGET:
            missed.append(f"{MIN_RATIO} times the budget")
        for case in cases:
            result, quarters, peak = measure(Path(folder), case)
            growth = quarters[3] / quarters[1] - 1
            wait = result["data_wait_fraction"]
            by_quarter = ", ".join(f"{gigabytes:.2f}" for gigabytes in quarters)
            print(
                f"{case}: {result['updates_per_second']:.0f} updates/s, {wait:.1%} waiting for data; GB by quarter "
                f"{by_quarter} ({growth:+.1%} in the second epoch), peak {peak:.2f}",
                flush=True,
            )
            if growth > MAX_GROWTH:
                missed.append(f"{case}: flat memory")
            if CASES[case][0] == "cql" and wait >= MAX_WAIT:
                missed.append(f"{case}: under {MAX_WAIT:.0%} waiting")
    sys.exit("MISSED " + "; ".join(missed) if missed else 0)


if __name__ == "__main__":
    main()
