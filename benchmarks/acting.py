"""Times `POST /v1/policies/{name}/act` from 16 clients on loopback, with a promotion in the middle.

python benchmarks/acting.py [--seconds 20]
"""

import argparse
import http.client
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
from command import offline_rl
from serving import CLIENTS, running_server, send_request

import offline_rl as orl

SENSORS, BAR_MS = [f"sensor_{number}" for number in range(10)], 50


def trained_runs():
    """Two policies with the default networks, on a table of numbers and a category."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame(rng.normal(size=(2000, len(SENSORS))), columns=SENSORS)
    log = log.assign(site=rng.choice(list("abcd"), 2000), action=rng.choice(["low", "mid", "high"], 2000), reward=1.0)
    orl.import_dataset(log, name="log", columns={"obs": [*SENSORS, "site"]}, episode_length=20)
    jobs = (orl.Job(dataset="log", algorithm="bc", training={"updates": 20, "seed": seed}) for seed in (0, 1))
    return [orl.train(job, progress=False) for job in jobs]


def client(port, seed, seconds):
    """Sends its next row as soon as the last is answered. Returns each answer's version and milliseconds."""
    connection, rng, answers = http.client.HTTPConnection("127.0.0.1", port), np.random.default_rng(seed), []
    deadline = time.perf_counter() + seconds
    while (started := time.perf_counter()) < deadline:
        row = dict(zip(SENSORS, rng.normal(size=len(SENSORS)).tolist(), strict=True)) | {"site": "a"}
        _, body = send_request(connection, "/v1/policies/live/act", {"observation": row, "explore": 0.1})
        answers.append((json.loads(body).get("version"), 1000 * (time.perf_counter() - started)))
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as home:
        os.environ["OFFLINE_RL_HOME"] = home
        first, second = trained_runs()
        orl.promote(first, name="live")
        with running_server() as port, ThreadPoolExecutor(CLIENTS) as clients:
            pending = [clients.submit(client, port, seed, seconds) for seed in range(CLIENTS)]
            time.sleep(seconds / 3)
            offline_rl(home, "policies", "promote", second.path, "--name=live")
            versions, latencies = zip(*(answer for answers in pending for answer in answers.result()), strict=True)
    median, p99 = np.quantile(latencies, [0.5, 0.99])
    print(f"{len(latencies) / seconds:.0f} requests/s, median {median:.0f} ms, p99 {p99:.0f} ms, bar {BAR_MS} ms")
    print(f"{versions.count(None)} errors; {versions.count(1):,} answers of version 1 and {versions.count(2):,} of 2")
    sys.exit(set(versions) != {1, 2} or bool(p99 >= BAR_MS))


if __name__ == "__main__":
    main()
