"""How costs grow with a category's size, a table's width, the number of appends and the lines of RLlib's JSON.

python benchmarks/growth.py [--only words columns appends lines]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from command import COMMAND, offline_rl

import offline_rl as orl


def import_and_train(home, table, obs, job):
    """Imports and trains through the command. Returns its result, its seconds of CPU and its peak memory in GB."""
    file = Path(home, "log.parquet")
    table.to_parquet(file)
    offline_rl(home, "datasets", "import", file, "--name=log", f"--column=obs={obs}")
    job_file = Path(home, "job.yaml")
    job_file.write_text(json.dumps({"dataset": "log", **job}))
    environment = os.environ | {"OFFLINE_RL_HOME": home}
    with subprocess.Popen([COMMAND, "train", job_file, "--json"], env=environment, stdout=subprocess.PIPE) as process:
        stdout = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return json.loads(stdout), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def random_decisions(rng, rows):
    return pd.DataFrame({"action": rng.integers(3, size=rows), "propensity": 1 / 3, "size": rng.normal(size=rows)})


def words(home, rng):
    """Each customer has one action that pays 1, so the log earns 1/3 and the best policy gains 2/3."""
    for count in (500, 5000):
        table = random_decisions(rng, 50_000)
        customers = rng.integers(count, size=50_000)
        table["customer"] = [f"c{number}" for number in customers]
        table["reward"] = (table["action"] == rng.integers(3, size=count)[customers]).astype(float)
        job = {"algorithm": "cql", "training": {"updates": 2000}, "evaluation": {"holdout": 0.2}}
        result, seconds, memory = import_and_train(home, table, "size,customer", job)
        print(f"{count:,} words: {seconds:.1f} s, {memory:.2f} GB, gain {result['verdict']['gain']}", flush=True)


def columns(home, rng):
    numbers = pd.DataFrame(rng.normal(size=(20_000, 1000)).astype(np.float32)).add_prefix("sensor_")
    table = pd.concat([random_decisions(rng, 20_000), numbers], axis=1).assign(
        mode=rng.choice(["day", "night"], 20_000)
    )
    for obs in ("sensor_*", "sensor_*,mode"):
        result, seconds, _ = import_and_train(
            home, table.assign(reward=0.0), obs, {"algorithm": "bc", "training": {"updates": 500}}
        )
        print(f"{obs}: {seconds:.1f} s, {result['updates_per_second']:.0f} updates/s", flush=True)


def appends(home, rng):
    csv_bytes = 0
    for night in range(1, 101):
        table = random_decisions(rng, 5000).assign(
            reward=rng.integers(2, size=5000), size=rng.normal(size=5000).round(6)
        )
        file = Path(home, f"night-{night}.csv")
        table.drop(columns="propensity").to_csv(file, index=False)
        csv_bytes += file.stat().st_size
        started = time.process_time()
        orl.import_dataset(file, name="log", append=night > 1, columns={"obs": "size"})
        if night in (25, 50, 100):
            # Hard links to one file count once.
            sizes = {path.stat().st_ino: path.stat().st_size for path in Path(home, "datasets").rglob("*")}
            print(
                f"{night} nights: {csv_bytes / 1e6:.1f} MB of CSV, {sum(sizes.values()) / 1e6:.1f} MB stored, "
                f"{time.process_time() - started:.1f} s for the last",
                flush=True,
            )


def lines(home, rng):
    observations = rng.normal(size=(2001, 4)).tolist()
    steps = [
        {"eps_id": t // 100, "t": t % 100, "obs": observations[t], "new_obs": observations[t + 1]}
        | {"actions": t % 2, "rewards": 1.0, "dones": t % 100 == 99}
        for t in range(2000)
    ]
    for name, batches in (("one line", [steps]), ("2,000 lines", [[step] for step in steps])):
        records = [
            {"type": "SampleBatch"} | {key: [step[key] for step in batch] for key in batch[0]} for batch in batches
        ]
        file = Path(home, "batches.json")
        file.write_text("\n".join(map(json.dumps, records)))
        seconds = []
        for number in range(5):
            started = time.process_time()
            orl.import_dataset(file, name=f"batches-{len(batches)}-{number}")
            seconds.append(time.process_time() - started)
        print(f"{name}: {np.median(seconds):.2f} s", flush=True)


CASES = {case.__name__: case for case in (words, columns, appends, lines)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["OFFLINE_RL_HOME"] = folder
            CASES[name](folder, np.random.default_rng(0))
