"""Runs us, d3rlpy, RLlib and Ray Data in turn on the same data, networks and batch, and prints the ratios.

make bench, or python benchmarks/speed.py [--rounds 3] [--only learning feeding starting]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from command import COMMAND, offline_rl, run, run_peer
from transitions import load_episodes, save_transitions

import offline_rl as orl

OBSERVATIONS, ACTIONS, EPISODE = 11, 3, 500
# The same work as d3rlpy does, where our defaults differ from its.
LIKE_D3RLPY = {"cql": {"samples": 10}, "iql": {"dropout": 0}}
# (our measurement, the one to compare it with, the ratio to reach)
TARGETS = [
    ("bc", "d3rlpy bc", 4),
    ("bc", "RLlib bc", 3),
    ("marwil", "RLlib marwil", 2.5),
    ("iql", "d3rlpy iql", 3),
    ("cql float32", "d3rlpy cql", 1.7),
    ("cql bfloat16", "d3rlpy cql", 3),
    ("rows from memory", "d3rlpy rows", 25),
    ("rows through Ray Data", "Ray's own rows", 4),
    ("bc on 10M steps", "bc on 1M steps", 0.85),
]


def make_dataset(name, steps):
    rng = np.random.default_rng(0)
    arrays = {
        "observations": rng.standard_normal((steps, OBSERVATIONS), np.float32),
        "actions": rng.uniform(-1, 1, (steps, ACTIONS)).astype(np.float32),
        "rewards": rng.standard_normal(steps, np.float32),
        "terminals": np.arange(steps) % EPISODE == EPISODE - 1,
    }
    return orl.import_dataset(arrays, name=name, action_space="box:-1:1", engine="local")


def export_for_peers(home, dataset):
    """The same steps as arrays for d3rlpy, and as a table of transitions for RLlib and Ray Data."""
    arrays = home / f"{dataset.name}.npz"
    save_transitions(dataset, arrays)
    folder = home / f"{dataset.name}-table"
    folder.mkdir()
    episodes = load_episodes(arrays)[0]
    per_file = 200

    def list_array(parts):
        values = np.concatenate(parts)
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    for first in range(0, len(episodes), per_file):
        observations, actions, rewards, _ = zip(*episodes[first : first + per_file], strict=True)
        columns = {
            "obs": list_array([sequence[:-1] for sequence in observations]),
            "new_obs": list_array([sequence[1:] for sequence in observations]),
            "actions": list_array(actions),
            "rewards": np.concatenate(rewards).astype(np.float32),
            "terminateds": np.concatenate([np.arange(len(sequence)) == len(sequence) - 1 for sequence in rewards]),
        }
        pq.write_table(pa.table(columns), folder / f"{first}.parquet")
    return arrays, folder


def job_file(home, dataset, algorithm, training, **overrides):
    file = home / "job.yaml"
    file.write_text(json.dumps({"dataset": dataset, "algorithm": algorithm, "training": training} | overrides))
    return file


def our_rate(home, dataset, algorithm, updates, precision="auto"):
    algorithm = {"name": algorithm} | LIKE_D3RLPY.get(algorithm, {})
    file = job_file(home, dataset, algorithm, {"updates": updates, "precision": precision})
    return offline_rl(home, "train", file)["updates_per_second"]


def learning(home):
    arrays, table = export_for_peers(home, make_dataset("small", 100_000))
    # Each of ours is next to its peer's in time, since a shared machine's speed drifts.
    while True:
        rates = {"marwil": our_rate(home, "small", "marwil", 1500)}
        rates |= {f"RLlib {name}": rate for name, rate in run_peer("rllib", table, "marwil:400", "bc:600").items()}
        for name, our_updates, peer_updates in (("bc", 3000, 600), ("iql", 700, 250)):
            rates[name] = our_rate(home, "small", name, our_updates)
            rates[f"d3rlpy {name}"] = run_peer("d3rlpy", "rates", arrays, f"{name}:{peer_updates}")[name]
        rates["cql float32"] = our_rate(home, "small", "cql", 100, "float32")
        rates["d3rlpy cql"] = run_peer("d3rlpy", "rates", arrays, "cql:50")["cql"]
        rates["cql bfloat16"] = our_rate(home, "small", "cql", 150, "bfloat16")
        yield rates


def feeding(home):
    dataset = make_dataset("million", 1_000_000)
    script = Path(__file__).with_name("feeding.py")
    arrays, table = export_for_peers(home, dataset)
    while True:
        yield {
            "rows from memory": float(run(home, sys.executable, script, "memory", dataset.path)),
            "d3rlpy rows": run_peer("d3rlpy", "sample", arrays, 600),
            "rows through Ray Data": float(run(home, sys.executable, script, "streamed", dataset.path)),
            "Ray's own rows": float(run(home, sys.executable, script, "rays_own", table)),
        }


def seconds_to_first_update(home, engine):
    with tempfile.TemporaryDirectory() as out:
        file = job_file(home, "million", "bc", {"updates": 1}, resources={"engine": engine})
        metrics = Path(out, "metrics.jsonl")
        started = time.perf_counter()
        with subprocess.Popen(
            [COMMAND, "train", file, "--out", out], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.02)
            seconds = time.perf_counter() - started
            errors = process.communicate()[1]
        if process.returncode:
            sys.exit(errors.decode())
        return seconds


def starting(home):
    make_dataset("million", 1_000_000)
    make_dataset("ten-million", 10_000_000)
    while True:
        started = time.perf_counter()
        run(home, COMMAND, "--help")
        yield {
            "seconds to --help (bar 0.3)": time.perf_counter() - started,
            "seconds to the first update (bar 4)": seconds_to_first_update(home, "local"),
            "seconds to the first update on Ray (bar 12)": seconds_to_first_update(home, "ray"),
            "bc on 1M steps": our_rate(home, "million", "bc", 3000),
            "bc on 10M steps": our_rate(home, "ten-million", "bc", 3000),
        }


def format_spread(values):
    digits = 0 if median(values) >= 100 else 1 if median(values) >= 5 else 2
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def main():
    suites = {suite.__name__: suite for suite in (learning, feeding, starting)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["OFFLINE_RL_HOME"] = home
        for suite_name in args.only:
            measured = defaultdict(list)
            for measurements in islice(suites[suite_name](Path(home)), args.rounds):
                for name, value in measurements.items():
                    measured[name].append(value)
            for name, values in measured.items():
                print(f"{name}: {format_spread(values)}")
            for ours, theirs, target in TARGETS:
                if ours not in measured:
                    continue
                ratios = [rate / peer_rate for rate, peer_rate in zip(measured[ours], measured[theirs], strict=True)]
                verdict = "met" if median(ratios) >= target else "MISSED"
                print(f"{ours} / {theirs}: {format_spread(ratios)}, target {target} {verdict}", flush=True)


if __name__ == "__main__":
    main()
