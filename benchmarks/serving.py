"""Times list and detail requests from 16 clients, with 10,000 versions registered and a training job running.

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


def send_request(connection, path, body=None):
    payload = json.dumps(body) if body else None
    connection.request("POST" if body else "GET", path, payload, {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read()


def client(port, run, seed, seconds):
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
            "the run": f"/v1/runs/{run}",
        }
        kind = rng.choice(list(paths))
        timings.append((kind, send_request(connection, paths[kind])[0], 1000 * (time.perf_counter() - started)))
    return timings


def measure(port, seconds):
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
        per_client = clients.map(lambda seed: client(port, run, seed, seconds), range(CLIENTS))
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
        with running_server() as port:
            passed = measure(port, seconds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
