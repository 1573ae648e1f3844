"""Times `datasets import` on Hopper-shaped steps, and watches the memory of all its processes.

python benchmarks/importing.py [--repeats 3]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from command import memory_readings

MILLION, EPISODE_STEPS = 1_000_000, 500
HDF5_SECONDS, SCALING = 5, 12
MEMORY_GB = {"local": 1.0, "ray": 2.5}


def random_steps(rows, rng):
    return rng.standard_normal((rows, 11), np.float32), rng.uniform(-1, 1, (rows, 3)).astype(np.float32)


def write_hdf5(path):
    rng = np.random.default_rng(0)
    observations, actions = random_steps(MILLION + 1, rng)
    with h5py.File(path, "w") as file:
        file["observations"] = observations[:-1]
        file["next_observations"] = observations[1:]
        file["actions"] = actions[1:]
        file["rewards"] = rng.random(MILLION, np.float32)
        file["terminals"] = np.zeros(MILLION, bool)
        file["timeouts"] = np.arange(1, MILLION + 1) % EPISODE_STEPS == 0


def write_table(folder, millions):
    """Rows shuffled over all the files, a million in each."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number, rows in enumerate(rng.permutation(millions * MILLION).reshape(millions, -1)):
        columns = {
            "episode": rows // EPISODE_STEPS,
            "step": rows % EPISODE_STEPS,
            "reward": rng.random(MILLION, np.float32),
        }
        columns["truncated"] = columns["step"] == EPISODE_STEPS - 1
        for role, values in zip(("obs", "action"), random_steps(MILLION, rng), strict=True):
            columns |= {f"{role}_{index}": column for index, column in enumerate(values.T)}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", row_group_size=100_000)


def run_import(source, engine, watch_memory):
    """Seconds, and the peak of the processes' summed proportional set size in GB."""
    with tempfile.TemporaryDirectory() as home:
        command = [
            Path(sys.executable).with_name("offline-rl"),
            "datasets",
            "import",
            source,
            "--name=x",
            f"--engine={engine}",
        ]
        started = time.perf_counter()
        process = psutil.Popen(
            command, env=os.environ | {"OFFLINE_RL_HOME": home}, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        peak = max(memory_readings(process, 0.05)) if watch_memory else 0
        errors = process.communicate()[1]
        if process.returncode:
            sys.exit(errors.decode())
        return time.perf_counter() - started, peak


def measure(title, source, engine, repeats):
    # Watching the memory costs time, so it gets a run of its own.
    times = [run_import(source, engine, watch_memory=False)[0] for _ in range(repeats)]
    peak = run_import(source, engine, watch_memory=True)[1]
    print(f"{title}, {engine}: {median(times):.1f} s ({min(times):.1f} to {max(times):.1f}), {peak:.2f} GB", flush=True)
    return median(times), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        hdf5 = Path(folder, "steps.hdf5")
        write_hdf5(hdf5)
        if measure("1 million steps of HDF5", hdf5, "auto", repeats)[0] > HDF5_SECONDS:
            missed.append(f"HDF5 in {HDF5_SECONDS} s")
        for millions in (1, 10):
            write_table(Path(folder, str(millions)), millions)
        for engine, bound in MEMORY_GB.items():
            (small_seconds, _), (large_seconds, peak) = (
                measure(f"{millions} million shuffled rows", Path(folder, str(millions)), engine, repeats)
                for millions in (1, 10)
            )
            print(f"  ten times the rows take {large_seconds / small_seconds:.1f} times as long")
            if large_seconds > SCALING * small_seconds:
                missed.append(f"{engine}: at most {SCALING} times as long")
            if peak > bound:
                missed.append(f"{engine}: at most {bound} GB")
    sys.exit("MISSED " + "; ".join(missed) if missed else 0)


if __name__ == "__main__":
    main()
