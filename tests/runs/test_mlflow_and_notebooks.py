"""Runs as other tools show them."""

import sys
from html import escape

import pytest

import offline_rl as orl
from support.data import small_job
from support.runs import data

NAME = "<b>pumps</b> & co"


@pytest.fixture
def run():
    job = small_job(
        data(), updates=20, training={"log_every": 10}, evaluation={"holdout": 0.5, "estimates": {"fqe_updates": 5}}
    )
    return orl.train(job, name=NAME, progress=False)


def test_a_run_is_logged_to_mlflow_whole(run, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    client = pytest.importorskip("mlflow").MlflowClient()
    run_id = cli("runs", "mlflow", NAME, "--json").json["mlflow_run"]
    logged = client.get_run(run_id)
    assert (logged.info.run_name, logged.info.status) == (NAME, "FINISHED")
    assert client.get_experiment(logged.info.experiment_id).name == "data"
    assert (logged.data.params["training.updates"], logged.data.params["algorithm.name"]) == ("20", "bc")
    assert logged.data.tags["offline_rl.verdict"] == run.summary()["verdict"]["decision"]
    curve = [(point.step, point.value) for point in client.get_metric_history(run_id, "updates_per_second")]
    assert sorted(curve) == [(row["update"], row["updates_per_second"]) for row in run.metrics()]
    assert orl.load_policy(client.download_artifacts(run_id, "policy")).updates == 20


def test_without_mlflow_the_message_has_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(orl.InputError, match=r"pip install 'offline-rl\[mlflow\]'"):
        orl.log_to_mlflow("any")


def test_notebooks_show_tables_in_which_users_text_stays_text(run):
    shown = run._repr_html_()
    assert escape(NAME) in shown
    assert escape(run.summary()["verdict_text"]) in shown
    assert "<td" in run.assessment._repr_html_()
    assert "6 held-out episodes of data@1" in run.assessment._repr_html_()
    assert ">240</td>" in orl.open_dataset("data")._repr_html_()
