"""Runs the GPU tests, then times `offline-rl train` and d3rlpy on the GPU, and prints the table.

python benchmarks/gpu.py [SOURCE] [--no-tests]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from command import offline_rl, run_peer
from speed import LIKE_D3RLPY, make_dataset
from transitions import save_transitions

import offline_rl as orl


class Case(NamedTuple):
    algorithm: str
    updates: int
    aim: int
    d3rlpy_updates: int = 0
    seeds: int = 1


CASES = {
    "BC": Case("bc", 100_000, 12_000, 1000),
    "IQL": Case("iql", 50_000, 5_000, 1000),
    "CQL, 10 samples": Case("cql", 20_000, 2_000, 1000),
    "IQL, 16 seeds together": Case("iql", 20_000, 25_000, seeds=16),
}


def time_training(home, case, updates, compiled):
    """Updates per second after the first row of metrics, with checkpoints, and the seconds that that row took."""
    job = {
        "dataset": "data",
        "algorithm": {"name": case.algorithm} | LIKE_D3RLPY.get(case.algorithm, {}),
        # The periods of the shortest run that compiles by default.
        "training": {"updates": updates, "compile": compiled, "log_every": 1000, "checkpoint_every": 10_000},
        "resources": {"device": "cuda"},
        "evaluation": {"episodes": 0},
        "sweep": {"seeds": list(range(case.seeds))} if case.seeds > 1 else None,
    }
    folder = Path(tempfile.mkdtemp(dir=home))
    file = folder / "job.yaml"
    file.write_text(json.dumps(job))
    result = offline_rl(home, "train", file, "--out", folder / "run", strict=True)
    # The last seed's clock also runs while the others save.
    first, *rows = orl.Run(result.get("runs", [result])[-1]["run"]).metrics()
    rate = len(rows) / sum(1 / row["updates_per_second"] for row in rows) if rows else 0
    return case.seeds * rate, first["update"] / first["updates_per_second"]


def d3rlpy_rate(arrays, case, updates):
    return run_peer("d3rlpy", "gpu_rate", arrays, case.algorithm, updates)


def run_tests():
    tests = Path(__file__).resolve().parents[1] / "tests/learning/test_gpu.py"
    workers = str(max(1, min(8, os.cpu_count() // 2)))
    return subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", workers, tests]).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", help="For `datasets import`. By default random steps shaped as Hopper's.")
    parser.add_argument("--no-tests", action="store_true")
    args = parser.parse_args()
    started = time.monotonic()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    with tempfile.TemporaryDirectory() as home, ThreadPoolExecutor(2 * len(CASES) + 1) as pool:
        os.environ |= {"OFFLINE_RL_HOME": home, "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
        tests = None if args.no_tests else pool.submit(run_tests)
        if args.source is None:
            dataset = make_dataset("data", 100_000)
        else:
            dataset = orl.import_dataset(args.source, name="data", action_space="box:-1:1", engine="local")
        arrays = Path(home, "transitions.npz")
        save_transitions(dataset, arrays)
        # Everything is compiled now, in parallel, and then timed alone from the compiler's cache.
        compiling = {name: pool.submit(time_training, home, case, 20, True) for name, case in CASES.items()}
        d3rlpy_warm_ups = [pool.submit(d3rlpy_rate, arrays, case, 20) for case in CASES.values() if case.d3rlpy_updates]
        test_status = 0 if tests is None else tests.result()
        for future in (*compiling.values(), *d3rlpy_warm_ups):
            future.result()
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        print(
            "| Updates/s | Not compiled | Compiled | Aim | d3rlpy | Ratio | Seconds to compile |\n" + "|---" * 7 + "|"
        )
        for name, case in CASES.items():
            eager_rate = time_training(home, case, case.updates // 5, compiled=False)[0]
            compiled_rate = time_training(home, case, case.updates, compiled=True)[0]
            peer_rate = d3rlpy_rate(arrays, case, case.d3rlpy_updates) if case.d3rlpy_updates else None
            compared = f"{peer_rate:,.0f} | {compiled_rate / peer_rate:.1f}" if peer_rate else " | "
            seconds = compiling[name].result()[1]
            print(
                f"| {name} | {eager_rate:,.0f} | {compiled_rate:,.0f} | {case.aim:,} | {compared} | {seconds:.0f} |",
                flush=True,
            )
    print(f"\nThat took {time.monotonic() - started:.0f} seconds.")
    sys.exit(test_status)


if __name__ == "__main__":
    main()
