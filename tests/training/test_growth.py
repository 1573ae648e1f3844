"""Large categories, wide tables and many appends. benchmarks/growth.py times them."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete

import offline_rl as orl
from offline_rl.evaluation.off_policy.mlp_ensemble import MEMBERS, Ensemble
from support.data import random_dataset, small_job
from support.runs import final_state

QUICK_BC = {"name": "bc", "learning_rate": 0.02}


def customers(count=300, rows=1500):
    numbers = np.arange(rows) % count
    size = np.random.default_rng(0).normal(size=rows)
    log = pd.DataFrame({"customer": [f"c{number}" for number in numbers], "size": size, "action": numbers % 2})
    return log.assign(reward=1.0, time=pd.date_range("2024-01-01", periods=rows, freq="min"))


def imported(log, episode_every="row", **options):
    return orl.import_dataset(log, name="log", columns={"obs": "size,customer"}, episode_every=episode_every, **options)


def widest_input(policy):
    (module,) = policy.modules.values()
    return module.network.trunk.size


class TestLargeCategory:
    def test_is_embedded_learned_and_exported(self):
        log = customers()
        run = orl.train(small_job(imported(log), QUICK_BC, 60, {"batch_size": 256}))
        policy = orl.load_policy(run.path)
        rows = log[:20]
        assert widest_input(policy) == 17
        assert [policy.act(row)[0] for _, row in rows.iterrows()] == rows["action"].tolist()
        session = onnxruntime.InferenceSession(str(orl.export_policy(policy, "policy.onnx").path))
        inputs = {"obs.customer": np.array([*rows["customer"][:3], "new"]), "obs.size": np.zeros((4, 1))}
        actions, unknown = session.run(["action", "unknown"], inputs)
        assert (actions[:3].tolist(), unknown.tolist()) == ([0, 1, 0], [False, False, False, True])

    def test_reaches_the_clone_of_a_running_log_and_the_estimators(self):
        evaluation = {"holdout": 0.3, "estimates": {"fqe_updates": 5}}
        job = small_job(imported(customers(), "1h"), "cql", evaluation=evaluation)
        run = orl.train(job)
        policy = orl.load_policy(run.path)
        assert [policy.act({"customer": f"c{number}", "size": 50})[0] for number in range(20)] == [0, 1] * 10
        assert run.summary()["estimates"]["fqe"] is not None

    @pytest.mark.parametrize(
        ("space", "settings", "width"),
        [
            (Discrete(200, start=5), {"connectors": [{"type": "frame_stacking", "frames": 3}]}, 48),
            (MultiDiscrete([200, 3]), {"model": {"hidden": [4], "memory": {"type": "lstm", "size": 4}}}, 36),
            (Discrete(128), {}, 128),
            (Discrete(200), {"model": {"hidden": [4], "one_hot_up_to": None}}, 200),
        ],
    )
    def test_with_other_spaces_and_settings(self, space, settings, width):
        run = orl.train(small_job(random_dataset(orl.AgentSpaces(space, Discrete(2))), "marwil", **settings))
        policy = orl.load_policy(run.path)
        assert widest_input(policy) == width
        assert policy.act(space.sample())[0] in (0, 1)

    def test_stays_one_hot_in_a_run_whose_files_do_not_have_the_setting(self):
        dataset = imported(customers())
        run = orl.train(small_job(dataset, model={"hidden": [16], "one_hot_up_to": None}), out="run")
        for path in [Path("run/run.json"), *Path("run").rglob("policy.json")]:
            document = json.loads(path.read_text())
            for section in document["modules"] if path.name == "policy.json" else [document["job"]]:
                del section["model"]["one_hot_up_to"]
            path.write_text(json.dumps(document))
        assert widest_input(orl.load_policy(run.path)) == 302
        resumed = orl.train(small_job(dataset, updates=6), out="run", resume=True)
        assert widest_input(orl.load_policy(resumed.path)) == 302


def test_fqe_computes_only_the_outputs_of_the_choices_that_it_needs():
    network = Ensemble(3, 300 * 4, bounded=True)
    inputs = torch.randn(MEMBERS, 5, 3)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    choices = torch.randint(300, (MEMBERS, 5, 2))
    expected = network(inputs).view(MEMBERS, 5, 300, 4).take_along_dim(choices[..., None], dim=2)
    torch.testing.assert_close(network.of_choices(inputs, choices, 4), expected, atol=1e-4, rtol=1e-4)


class TestWideTable:
    def log(self, seed=0):
        rng = np.random.default_rng(seed)
        log = pd.DataFrame(rng.normal(size=(60, 120))).add_prefix("Sensor ").assign(mode=["day", "night"] * 30)
        return log.assign(action=(log["Sensor 7"] > 0).astype(int), reward=rng.normal(size=60), propensity=0.5)

    def imported(self, log, name="wide", **options):
        return orl.import_dataset(log, name=name, columns={"obs": "sensor_*,mode"}, **options)

    def test_its_numbers_are_one_vector_that_a_policy_fills_by_name(self):
        log = self.log()
        dataset = self.imported(log)
        assert list(dataset.spaces["agent"].observation) == ["Numbers", "mode"]
        assert self.imported(log[log.columns[::-1]], "mirrored").fingerprint == dataset.fingerprint
        policy = orl.load_policy(orl.train(small_job(dataset, QUICK_BC, 40)).path)
        assert [policy.act(row[::-1])[0] for _, row in log.iterrows()] == log["action"].tolist()

    def test_appends_merges_and_warm_starts_with_a_dataset_that_has_one_leaf_per_column(self, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr("offline_rl.sources.tables.column_layout._MAX_SCALAR_LEAVES", 1000)
            loose, loose_second = self.imported(self.log()), self.imported(self.log(1), "second")
        packed, packed_second = self.imported(self.log(), "packed"), self.imported(self.log(1), "packed-second")
        assert len(loose.spaces["agent"].observation) == 121
        appended = orl.import_dataset(self.log(1), name="wide", append=True)
        assert appended.fingerprint == orl.merge_datasets(loose, loose_second, name="both").fingerprint
        assert (
            orl.merge_datasets(packed, loose_second, name="mixed").fingerprint
            == orl.merge_datasets(packed, packed_second, name="alike").fingerprint
        )
        first = str(orl.train(small_job(loose, updates=1)).path)
        states = [final_state(orl.train(small_job(data, init=first)).path) for data in (loose_second, packed_second)]
        assert all((tensor == states[1][key]).all() for key, tensor in states[0].items())


def test_appends_share_their_parents_data_and_index(home):
    for night in range(6):
        log = customers(3, 400).drop(columns="time").assign(size=np.random.default_rng(night).normal(size=400))
        dataset = imported(log, append=night > 0)
    stored = {path.stat().st_ino for path in home.rglob("*.parquet")}
    assert stored == {path.stat().st_ino for path in dataset.path.rglob("*.parquet")}
    for version in range(1, 6):
        orl.delete_dataset(f"log@{version}")
    assert (len(orl.open_dataset("log").to_pandas()), orl.verify_dataset("log")) == (2 * 2400, 12)
    orl.delete_dataset("log")
    assert not list((home / "datasets").iterdir())


def test_rows_that_repeat_by_chance_among_many_files_are_no_overlap():
    Path("nights").mkdir()
    sizes = np.random.default_rng(0).integers(50_000, size=(40, 200))
    for night, size in enumerate(sizes):
        pd.DataFrame({"obs": size, "action": 0}).to_csv(f"nights/{night}.csv", index=False)
    assert orl.import_dataset("nights", name="log").summary()["steps"] == 8000
    pd.DataFrame({"obs": sizes[3][::-1], "action": 0}).to_csv("again.csv", index=False)
    with pytest.raises(orl.InputError, match="The exports overlap"):
        orl.import_dataset("again.csv", name="log", append=True)
