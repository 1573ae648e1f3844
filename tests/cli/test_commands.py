import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import offline_rl as orl
from support.data import flat_file

COMMAND = Path(sys.executable).with_name("offline-rl")
DATASET_KEYS = {"name", "version", "fingerprint", "path", "episodes", "steps", "mean_return", "warnings"}
JOB = "dataset: pole\nalgorithm: bc\nmodel: {hidden: [8]}\ntraining: {updates: 4}\nevaluation: {episodes: 3}\n"


@pytest.fixture
def job(cli, tmp_path):
    assert cli("record", "CartPole-v1", "--name", "pole", "--episodes", 3, "--json").json.keys() >= DATASET_KEYS
    (tmp_path / "job.yaml").write_text(JOB)
    return "job.yaml"


def test_import_list_and_show(cli):
    imported = cli("datasets", "import", flat_file("flat.h5"), "--name", "flat", "--json").json
    assert imported.keys() >= DATASET_KEYS
    assert (imported["episodes"], imported["steps"], imported["mean_return"]) == (1, 7, 7)
    assert cli("datasets", "show", "flat@1", "--json").json == imported
    assert [row["fingerprint"] for row in cli("datasets", "list", "--json").json] == [imported["fingerprint"]]
    assert "flat@1" in cli("datasets", "list").out
    assert "7.0000" in cli("datasets", "show", imported["path"]).out


def test_train_evaluate_record_and_report(cli, job):
    outcome = cli("train", job, "--out", "run", "--set", "training.updates=6", "--json")
    trained = outcome.json
    assert trained.keys() >= {"run", "updates", "updates_per_second", "data_wait_fraction", "evaluation"}
    assert trained["evaluation"].keys() >= {"episodes", "mean_return", "low", "high", "updates"}
    assert (trained["updates"], trained["evaluation"]["updates"]) == (6, 6)
    assert all(text in outcome.err for text in ("6/6 updates", "/s", "left"))

    assert cli("evaluate", "run", "--json").json["evaluation"] == trained["evaluation"] | {"asked_by": None}
    short = cli("evaluate", "run", "--env-arg", "max_episode_steps=2", "--episodes", 4, "--json").json["evaluation"]
    assert short["returns"] == [2] * 4
    arguments = ["--policy", "run", "--episodes", 3, "--seed", trained["evaluation"]["seed"], "--json"]
    replayed = cli("record", "CartPole-v1", "--name", "again", *arguments).json
    assert replayed["mean_return"] == trained["evaluation"]["mean_return"]

    assert cli("train", job, "--out", "other", "--set", "algorithm=cql").status == 0
    written = cli("report", "run", "other", "--out", "both.html", "--json").json
    assert [run["label"] for run in json.loads(Path(written["json"]).read_text())["runs"]] == ["bc", "cql"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("datasets import missing.h5 --name x", "missing.h5 does not exist"),
        ("datasets import cut.h5 --name x", "cut.h5 is cut off"),
        ("datasets import nan.h5 --name x", "'rewards' is missing or NaN at row 1"),
        ("datasets import job.yaml --name x", "job.yaml has no header of column names"),
        ("datasets import flat.h5 --name x --engine spark", "Unknown engine 'spark'"),
        ("datasets show pol", "Did you mean 'pole'"),
        ("train missing.yaml", "Cannot read the job file missing.yaml"),
        ("train job.yaml --set training.sed=1", "Did you mean 'seed'"),
        ("train job.yaml --set seed", "Expected KEY=VALUE"),
        ("train job.yaml --set evaluation.env=Acrobot-v1", "spaces differ"),
        ("evaluate nowhere", "holds no policy"),
        ("report nowhere", "is not a run's folder"),
        ("record CartPole-v1 --name x --episodes 0", "--episodes"),
    ],
)
def test_bad_input_exits_with_2_and_a_message_and_changes_nothing(cli, job, home, arguments, message):
    Path("cut.h5").write_bytes(Path(flat_file("flat.h5")).read_bytes()[:-100])
    flat_file("nan.h5", rows=2, rewards=[1, np.nan])
    before = set(home.rglob("*"))
    outcome = cli(*arguments.split(), "--json")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert "Traceback" not in outcome.err
    assert set(home.rglob("*")) - {home / "locks", home / "locks/datasets"} == before


def test_divergence_exits_with_1_and_says_where_the_last_good_policy_is(cli, job):
    outcome = cli("train", job, "--out", "run", "--set", "algorithm={name: 'support.user_code:Explodes', at: 3}")
    assert outcome.status == 1
    assert "stopped being finite at update 3" in outcome.err
    assert str(Path("run/policy").resolve()) in outcome.err


def test_an_algorithm_in_a_file_beside_the_job_trains_and_what_it_prints_stays_out_of_the_json(job, tmp_path):
    (tmp_path / "research").mkdir()
    (tmp_path / "research" / "mine.py").write_text(
        "import offline_rl as orl\nprint('hello')\n\nclass Mine(orl.BC):\n    boldness: float = 1\n"
    )
    (tmp_path / "research" / "job.yaml").write_text(JOB.replace("bc", "{name: 'mine:Mine', boldness: 2}"))
    process = subprocess.run(
        [COMMAND, "train", "research/job.yaml", "--json"], capture_output=True, text=True, check=True
    )
    assert json.loads(process.stdout)["evaluation"]["episodes"] == 3
    assert "hello" in process.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["datasets", "list"]])
def test_light_commands_import_nothing_heavy(arguments):
    process = subprocess.run([sys.executable, "-X", "importtime", COMMAND, *arguments], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "ray", "pandas", "pyarrow", "matplotlib", "gymnasium"}


def test_a_log_goes_through_every_datasets_command(cli):
    rows = [
        f"p{day % 2};2024-01-0{day} 0{hour}:00;{hour},5;{'ab'[hour % 2]};{day}"
        for day in range(1, 7)
        for hour in range(3)
    ]
    Path("log.csv").write_text("\n".join(["Pump;Time;Level;Valve;Cost", *rows]))
    columns = ["--column", "group=pump", "--column", "obs=level", "--column", "action=valve", "--episode-every", "1d"]

    def datasets(*arguments):
        return cli("datasets", *arguments, "--json").json

    assert datasets("import", "log.csv", "--name", "log", *columns)["mean_return"] == -10.5
    assert "read as categories: Valve (2 values)" in datasets("check", "log")["warnings"][0]
    assert datasets("verify", "log")["files"] == 2
    assert datasets("filter", "log", "--top", "0.5", "--name", "best")["mean_return"] == -6
    assert [part["episodes"] for part in datasets("split", "log", "--at", "2024-01-05")] == [4, 2]
    assert datasets("merge", "best", "log-test", "--name", "some")["episodes"] == 5
    assert "Made from" in cli("datasets", "show", "some").out
    assert Path(datasets("report", "some")["report"]).name == "some-report.html"
    with pytest.warns(orl.OfflineRLWarning):
        exported = datasets("export", "some", "--out", "some.hdf5")["path"]
    assert datasets("import", exported, "--name", "back")["steps"] == 15
    assert datasets("delete", "best") == {"deleted": ["best@1"]}
    assert cli("datasets", "filter", "log", "--exclude-ids", "14").status == 2


def test_help_truncates_no_summary_and_version_prints_the_version(cli):
    for group in ([], ["datasets"]):
        assert "..." not in cli(*group, "--help").out.partition("Commands:")[2]
    assert cli("--version").out == f"offline-rl {version('offline-rl')}\n"
