"""Writes what this release stores, with what it reads back: python tests/released/make_stored.py vN.tar.xz

Run it once for each format version. An archive that is committed is never made again.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import pandas as pd
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from released.reading import content_of, decisions_of

import offline_rl as orl
from support.data import NUMBER, dataset_of, random_dataset, random_episode
from support.environments import COME_AND_GO, TURNS
from support.service import LOG, Server, job_of

NESTED = orl.AgentSpaces(
    Dict(image=Box(0, 255, (8, 8, 1), "uint8"), more=Tuple([Discrete(3), MultiBinary(2), NUMBER])),
    Dict(choices=MultiDiscrete([2, 3]), force=Box(-2, 2, (1,))),
)
SMALL = {"size": 4, "sequence_length": 4}
EVERY_PIECE = [
    {"type": "info_to_observation", "keys": ["load"]},
    *("frame_stacking", "previous_actions_rewards", "reward_clipping", "reward_scaling"),
    {"type": "n_step", "steps": 2},
]
JOBS = {
    "bc": {"dataset": "nested", "algorithm": "bc"},
    "marwil": {
        "dataset": "words",
        "algorithm": "marwil",
        "evaluation": {"holdout": 0.5, "estimates": {"fqe_updates": 2}},
    },
    "discrete_cql": {"dataset": "masked", "algorithm": "cql"},
    "cql": {"dataset": "real", "algorithm": {"name": "cql", "lagrange_threshold": 1}, "connectors": EVERY_PIECE},
    "iql": {"dataset": "agents", "algorithm": "iql", "evaluation": {"env": COME_AND_GO, "episodes": 2}},
    "td3_bc": {"dataset": "real", "algorithm": "td3_bc", "model": {"memory": {"type": "lstm", **SMALL}}},
    "rebrac": {
        "dataset": "real",
        "algorithm": "rebrac",
        "model": {"memory": {"type": "attention", "layers": 1, "heads": 2, "context": 3, **SMALL}},
    },
}


def job(model=None, evaluation=None, **more):
    training = {"updates": 4, "batch_size": 8}
    return orl.Job(
        model={"hidden": [4]} | (model or {}), training=training, evaluation=evaluation or {"episodes": 0}, **more
    )


def store_datasets():
    random_dataset(NESTED, name="nested")
    real = orl.AgentSpaces(NUMBER, Box(-2, 2, (2,)))
    more = {"infos": [{"load": step / 2} for step in range(10)], "tags": {"site": "north"}, "group": "a"}
    dataset_of(*(random_episode(real, 9, seed, "truncated", **more) for seed in (0, 2)), spaces=real, name="real")
    orl.record(COME_AND_GO, name="agents", episodes=3)
    orl.record(TURNS, name="masked", episodes=3)
    for day, append in ((1, False), (2, True)):
        log = pd.DataFrame({"size": range(12), "kind": ["new", "known"] * 6, "action": ["mail", "call", "wait"] * 4})
        log.assign(
            reward=log["size"] % 2, action_prob=1 / 3, time=pd.date_range(f"2024-01-0{day}", periods=12, freq="h")
        ).to_csv(f"{day}.csv", index=False)
        options = {} if append else {"columns": {"obs": "size,kind"}, "episode_every": "3h"}
        orl.import_dataset(f"{day}.csv", name="words", append=append, **options)
    orl.delete_dataset(random_dataset(real, name="deleted").reference)


def use_the_service(folder):
    with Server(folder).running() as server:
        jobs = [
            server.wait_until_ended(server.submit("/v1/datasets", {"name": "served", "source": server.upload(LOG)}))
        ]
        jobs.append(server.wait_until_ended(server.submit("/v1/runs", job_of("served"))))
    return [{key: record[key] for key in ("id", "kind", "status", "created")} for record in jobs]


def main(archive):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["OFFLINE_RL_HOME"] = str(Path(folder, "home"))
        store_datasets()
        expected = {"jobs": use_the_service(Path(folder))}
        versions = [f"{entry['name']}@{entry['version']}" for entry in orl.list_datasets()]
        expected["datasets"] = {name: content_of(orl.open_dataset(name)) for name in versions}
        runs = {name: orl.train(job(**settings), out=f"runs/{name}") for name, settings in JOBS.items()}
        expected["decisions"] = {name: decisions_of(run.path) for name, run in runs.items()}
        swept = job(dataset="real", algorithm="bc", sweep={"seeds": [0, 1], "at_once": 1})
        orl.sweep(swept, out="sweep")
        expected["sweep"] = swept.model_dump(mode="json", exclude_unset=True)
        Path("expected.json").write_text(json.dumps(expected))
        with tarfile.open(archive, "x:xz") as tar:
            for name in ("home", "runs", "sweep", "expected.json"):
                tar.add(
                    name,
                    filter=lambda member: None if "report." in member.name or member.name.endswith("log") else member,
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
