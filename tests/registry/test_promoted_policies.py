import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import offline_rl as orl
from offline_rl.registry import schema
from support import tabular
from support.data import SIMPLE, dataset_of, episode, random_dataset, small_job, valve_run
from support.environments import COUNTDOWN
from support.runs import Signals, assert_identical

WET = {"sky": "wet", "level": 1.0}


def action_of(reference):
    return orl.load_policy(reference).act(WET)[0]


def test_a_name_follows_promotions_and_rollbacks_and_outlives_its_runs(database, cli):
    opens, shuts = valve_run("open"), valve_run("shut")
    first = cli("policies", "promote", opens.path, "--name", "valve", "--json").json
    assert (first["version"], first["run"], first["dataset"]) == (1, str(opens.path), "valves@1")
    assert first["fingerprint"] == orl.open_dataset("valves@1").fingerprint
    assert orl.promote(shuts, name="valve").reference == "valve@2"
    shutil.rmtree(opens.path)
    assert [action_of(reference) for reference in ("valve", "valve@1", "valve@2")] == ["shut", "open", "shut"]

    assert "valve@1" in cli("policies", "rollback", "valve").out
    assert (action_of("valve"), action_of("valve@2")) == ("open", "shut")
    assert "no earlier version" in cli("policies", "rollback", "valve").err
    assert orl.promote(shuts, name="valve").version == 3
    assert orl.rollback("valve").version == 1
    assert [policy.reference for policy in orl.list_policies()] == ["valve@1"]
    history = cli("policies", "list", "valve", "--json").json
    assert [(entry["version"], entry["rolled_back"]) for entry in history] == [(3, True), (2, True), (1, False)]
    assert cli("policies", "show", "valve", "--json").json == first


def test_wrong_names_are_refused_with_the_likely_one(cli):
    run = valve_run()
    assert "No policy has been promoted" in cli("policies", "list").out
    assert "cannot name a policy" in cli("policies", "promote", run.path, "--name", "../up").err
    orl.promote(run, name="valve")
    assert "Did you mean 'valve'" in cli("policies", "show", "valv").err
    with pytest.raises(orl.NotFound, match="current version is valve@1"):
        orl.load_policy("valve@7")
    with pytest.raises(orl.InputError, match="holds no policy"):
        orl.load_policy("other")


def test_a_folder_of_the_same_name_keeps_its_meaning():
    orl.promote(valve_run("open"), name="valve")
    shutil.copytree(valve_run("shut").path, "valve")
    assert (action_of("valve"), action_of("valve@1")) == ("shut", "open")


def test_a_worse_unfinished_or_damaged_policy_is_not_promoted():
    # The environment pays 3 in all, and the log got 9.
    dataset = dataset_of(*(episode(range(4), rewards=[3, 3, 3 + bonus]) for bonus in np.arange(8) / 100))
    worse = orl.train(small_job(dataset, evaluation={"env": COUNTDOWN, "episodes": 5}))
    with pytest.raises(orl.InputError, match=r"Worse than the log.*force=True"):
        orl.promote(worse, name="live")
    with pytest.raises(KeyboardInterrupt):
        orl.train(small_job(dataset, "bc", 9, {"log_every": 2}, callbacks=[Signals(2)]), out="stopped")
    with pytest.raises(orl.InputError, match="it is interrupted"):
        orl.promote("stopped", name="live")
    weights = orl.Run("stopped").path / "policy/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(orl.InputError, match="damaged"):
        orl.promote("stopped", name="live", force=True)
    assert orl.list_policies() == []
    assert orl.promote(worse, name="live", force=True).provenance["verdict"]["decision"] == "worse"


def test_the_policys_files_carry_its_provenance_and_onnx_gives_its_probabilities(cli):
    promoted = orl.promote(valve_run(connectors=[orl.ChooseAction(sample=True)]), name="valve")
    assert json.loads((promoted.path / "policy.json").read_text())["provenance"] == promoted.provenance
    assert cli("export", "valve", "--out", "valve.onnx").status == 0
    exported = json.loads(onnx.load("valve.onnx").metadata_props[0].value)["provenance"]
    assert exported == promoted.provenance | {"run": Path(promoted.provenance["run"]).name}

    noise = np.random.default_rng(0).standard_normal((3, 1), np.float32)
    inputs = {"obs.sky": np.array(["wet", "wet", "hail"]), "obs.level": np.ones((3, 1)), "noise": noise}
    (probabilities,) = onnxruntime.InferenceSession("valve.onnx").run(["probability"], inputs)
    rows = [WET, WET, WET | {"sky": "hail"}]
    expected = orl.load_policy("valve").act_detailed(rows, rng=np.random.default_rng(0)).probabilities
    assert probabilities == pytest.approx(expected, rel=1e-4)


def test_rows_outside_the_logs_range_are_flagged():
    run = valve_run()
    orl.promote(run, name="valve")
    rows = [WET | {"level": level} for level in (0.09, 0.1, 4.0, 4.01)]
    assert orl.load_policy("valve").act_detailed(rows).outside == [True, False, False, True]
    assert orl.load_policy(run.path).act_detailed(rows).outside == [None] * 4


def test_each_module_has_the_range_of_its_own_agents_without_placeholders():
    readings = {"a": [*np.linspace(15, 25, 30), -9999, 20], "b": np.linspace(100, 101, 32)}
    agents = {agent: episode(values) for agent, values in readings.items()}
    dataset = orl.create_dataset(
        [orl.MultiAgentEpisode(agents=agents)], name="two", spaces=dict.fromkeys(agents, SIMPLE)
    )
    orl.promote(orl.train(small_job(dataset, modules={agent: {"agents": agent} for agent in agents})), name="two")
    rows = [[-200], [20], [50], [100.5]]
    assert orl.load_policy("two").act_detailed(rows, agent="a").outside == [True, False, True, True]
    assert orl.load_policy("two").act_detailed(rows, agent="b").outside == [True, True, True, False]


def test_a_sweeps_trials_all_start_from_the_version_that_it_began_with():
    run = valve_run()
    first = orl.promote(run, name="valve")
    job = small_job("valves", init="valve", sweep={"seeds": [0, 1], "at_once": 1})
    sweep = orl.sweep(job, progress=False, on_progress=lambda *_: orl.promote(run, name="valve"))
    assert [trial.record.job["init"] for trial in sweep.runs] == [str(first.path)] * 2


def test_a_job_starts_from_a_name_as_from_its_run_and_resumes_with_that_version():
    dataset = random_dataset(SIMPLE)
    first = orl.train(small_job(dataset, "cql"))
    orl.promote(first, name="live")

    def job(init, *callbacks):
        return small_job(dataset, "cql", 8, {"log_every": 2}, init=init, callbacks=callbacks)

    with pytest.raises(KeyboardInterrupt):
        orl.train(job("live", Signals(2)), out="parts")
    orl.promote(orl.train(small_job(dataset, "cql", 9)), name="live")
    orl.train(job("live"), out="parts", resume=True)
    assert_identical("parts", orl.train(job(first)).path)


def test_what_a_promoted_policy_trained_on_stays_out_of_its_successors_verdict():
    dataset = tabular.log(60, seed=0)
    first = orl.train(small_job(dataset))
    orl.promote(first, name="live")
    shutil.rmtree(first.path)
    evaluation = {"holdout": 0.3, "estimates": {"fqe_updates": 2}}
    assert orl.train(small_job(dataset, init="live", evaluation=evaluation)).assessment.trained_on


def test_the_migrations_build_exactly_the_declared_tables():
    with schema.training_registry.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.training_registry.version_table})
        assert context.get_current_revision() == schema.training_registry.revision
        assert compare_metadata(context, schema.training_metadata) == []
