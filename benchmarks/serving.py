"""Times list and detail requests from 16 clients, with 10,000 versions, 10,000 runs and a job that trains.

python benchmarks/serving.py [--seconds 30]       With OFFLINE_RL_DATABASE_URL set to an empty database, on PostgreSQL.
"""

import argparse
import http.client
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import offline_rl as orl
from offline_rl import hosting
from offline_rl.registry.schema import registry, versions

RUNS = 10_000
NAMES, VERSIONS_EACH, CLIENTS, BAR_MS = 2500, 4, 16, 250


def fill_registry():
    """Each version has a folder of its own, with the files of one real dataset."""
    first = orl.record("CartPole-v1", name="trained-on", episodes=200)
    with registry.writing() as connection:
        template_row = connection.execute(versions.select()).mappings().one()
        rows = []
        for number in range(NAMES * VERSIONS_EACH):
            location = f"datasets/copy-{number}"
            shutil.copytree(first.path, hosting.home_folder() / location, copy_function=os.link)
            name, version = divmod(number, VERSIONS_EACH)
            rows.append({**template_row, "name": f"line-{name:04}", "version": version + 1, "location": location})
        connection.execute(versions.insert(), rows)


def fill_runs():
    """Copies of one real run, which the registry finds in the home folder. Returns their ids."""
    job = orl.Job(dataset="trained-on", algorithm="bc", training={"updates": 1000}, evaluation={"holdout": 0.2})
    first = orl.train(job, progress=False)
    for number in range(RUNS - 1):
        ignore = shutil.ignore_patterns("checkpoints", "run.json", ".lock")
        folder = shutil.copytree(
            first.path, first.path.with_name(f"copy-{number}"), ignore=ignore, copy_function=os.link
        )
        trained_on = first.record.job | {"dataset": f"line-{number % NAMES:04}@1"}
        record = first.record.model_copy(update={"name": f"try-{number:05}", "job": trained_on})
        (folder / "run.json").write_text(record.model_dump_json())
    started = time.perf_counter()
    ids = [run["id"] for run in orl.list_runs()]
    print(f"Finding and listing {len(ids):,} runs for the first time took {time.perf_counter() - started:.0f} s")
    return ids


def send_request(connection, path, body=None):
    payload = json.dumps(body) if body else None
    connection.request("POST" if body else "GET", path, payload, {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read()


def client(port, run, run_ids, seed, seconds):
    """Sends its next request as soon as the last is answered."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    rng = random.Random(seed)
    timings = []
    deadline = time.perf_counter() + seconds
    while (started := time.perf_counter()) < deadline:
        name = f"line-{rng.randrange(NAMES):04}"
        paths = {
            "a page of datasets": f"/v1/datasets?cursor={name}",
            "a search": f"/v1/datasets?search={name[-4:]}",
            "a dataset": f"/v1/datasets/{name}@{rng.randint(1, VERSIONS_EACH)}",
            "its versions": f"/v1/datasets/{name}/versions",
            "the runs": "/v1/runs",
            "a dataset's runs": f"/v1/runs?dataset={name}",
            "a search of the runs": f"/v1/runs?search={name[-4:]}",
            "the page of runs, by gain": "/runs?sort=gain",
            "a finished run": f"/v1/runs/{rng.choice(run_ids)}",
            "the run that trains": f"/v1/runs/{run}",
        }
        kind = rng.choice(list(paths))
        timings.append((kind, send_request(connection, paths[kind])[0], 1000 * (time.perf_counter() - started)))
    return timings


def measure(port, run_ids, seconds):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    job = {"dataset": "trained-on", "algorithm": "cql", "training": {"updates": 10**8}}
    run = json.loads(send_request(connection, "/v1/runs", job)[1])["id"]

    def updates():
        connection.close()
        details = json.loads(send_request(connection, f"/v1/runs/{run}")[1])
        assert details["status"] in ("queued", "running"), details
        return (details["progress"] or {"done": 0})["done"]

    while not (before := updates()):
        time.sleep(0.2)
    with ThreadPoolExecutor(CLIENTS) as clients:
        per_client = clients.map(lambda seed: client(port, run, run_ids, seed, seconds), range(CLIENTS))
        timings = [timing for client_timings in per_client for timing in client_timings]
    by_kind = defaultdict(list)
    for kind, _, milliseconds in timings:
        by_kind[kind].append(milliseconds)
        by_kind["all"].append(milliseconds)
    for kind, latencies in sorted(by_kind.items()):
        median, p99 = np.median(latencies), np.quantile(latencies, 0.99)
        print(f"{kind}: {len(latencies):,} requests, median {median:.0f} ms, p99 {p99:.0f} ms")
    errors = sum(status != 200 for _, status, _ in timings)
    new_updates = updates() - before
    print(
        f"{errors} errors, {len(timings) / seconds:.0f} requests/s, {new_updates:,} updates meanwhile, bar {BAR_MS} ms"
    )
    return (
        not errors and new_updates > 0 and all(np.quantile(latencies, 0.99) < BAR_MS for latencies in by_kind.values())
    )


@contextmanager
def running_server():
    """Yields its port."""
    command = [Path(sys.executable).with_name("offline-rl"), "serve", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)$", server.stderr.readline())[1])
            send_request(http.client.HTTPConnection("127.0.0.1", port), "/healthz")
            yield port
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=30)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as home:
        os.environ["OFFLINE_RL_HOME"] = home
        fill_registry()
        run_ids = fill_runs()
        with running_server() as port:
            passed = measure(port, run_ids, seconds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
