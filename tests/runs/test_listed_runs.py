"""The registry of runs, from Python and the command."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import offline_rl as orl
from offline_rl.evaluation.statistics import around
from offline_rl.progress import ProgressState
from offline_rl.runs.live import progress_file
from offline_rl.runs.lock import locked
from offline_rl.runs.writer import RunWriter
from support.data import dataset_of, episode, small_job
from support.environments import COUNTDOWN
from support.runs import Signals, data


def train(dataset="data", name=None, out=None, **settings):
    return orl.train(small_job(dataset, **settings), name=name, out=out, progress=False)


def names(**query):
    return [run["name"] for run in orl.list_runs(**query)]


def test_runs_are_listed_wherever_their_folder_is(database, cli):
    data()
    data(name="Data2")
    judged = train(name="first try", out="elsewhere/a", evaluation={"holdout": 0.5, "estimates": {"fqe_updates": 5}})
    unnamed = train("Data2", algorithm="marwil")
    newest, oldest = cli("runs", "list", "--json").json
    assert [newest, oldest] == orl.list_runs()
    assert (newest["name"], newest["algorithm"], newest["verdict"]) == (unnamed.path.name, "marwil", None)
    assert (oldest["name"], oldest["dataset"], oldest["status"]) == ("first try", "data@1", "finished")
    assert (oldest["path"], oldest["verdict"]) == (str(judged.path), judged.summary()["verdict"])
    assert oldest["seconds"] > judged.record.updates / judged.record.updates_per_second
    assert names(dataset="data") == names(dataset="data@1") == names(search="FIRST") == ["first try"]
    assert names(dataset="data2") == names(dataset="data@2") == names(status="failed") == names(search="%") == []
    assert names(sort="decision", descending=False) == names(sort="algorithm", descending=False) == names()[::-1]
    for reference in ("first try", oldest["id"], "elsewhere/a"):
        assert cli("runs", "show", reference, "--json").json["id"] == oldest["id"]
    assert cli("runs", "show", "first try").out.endswith(f"{oldest['verdict_text']}\n".split("`")[-1])
    assert "Did you mean 'first try'" in cli("runs", "show", "frist try").err


def test_a_name_serves_wherever_a_run_does(cli):
    data()
    cli("train", "--dataset", "data", "--name", "pumps", "--set", "algorithm=bc", "--set", "training.updates=2")
    assert cli("evaluate", "pumps", "--env", COUNTDOWN, "--episodes", 2, "--json").json["run"] is not None
    assert orl.list_runs()[0]["mean_return"] == 3
    assert orl.load_policy("pumps").updates == 2
    later = train(name="later", init="pumps", model={})
    promoted = orl.promote("pumps", name="live")
    shown = orl.describe_run("pumps")
    assert (shown["promoted_as"], shown["continued_by"]) == (["live@1"], [orl.describe_run(later)["id"]])
    assert (promoted.provenance["run_id"], promoted.provenance["run_name"]) == (shown["id"], "pumps")


class Notifies(orl.Callback):
    def __init__(self, token):
        self.token = token


def test_a_callbacks_secret_is_in_none_of_the_runs_files():
    run = train(data(), callbacks=[Notifies("hunter2")])
    assert not [file for file in run.path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    with pytest.raises(orl.InputError, match="token is a credential"):
        orl.load_job(run.path / "job.yaml")


def test_a_run_that_breaks_a_limit_is_promoted_only_by_force():
    run = train(data(), evaluation={"holdout": 0.5, "estimates": {"fqe_updates": 1}})
    one = around(1, 0.1)
    broken = {"leaks": orl.OutcomeEstimate(logged=one, policy=one, change=one, limit=0, status="broken")}
    RunWriter(run.path).add_assessment(run.assessment.model_copy(update={"outcomes": broken}))
    with pytest.raises(orl.InputError, match="force=True"):
        orl.promote(run, name="live")
    assert orl.promote(run, name="live", force=True).version == 1


def test_a_name_that_two_runs_share_is_refused_with_their_ids(cli):
    data()
    train(name="twice")
    with pytest.warns(orl.OfflineRLWarning, match="Another run is called"):
        train(name="twice")
    refused = cli("runs", "delete", "twice")
    assert refused.status == 2
    assert all(run["id"] in refused.err for run in orl.list_runs())
    assert len(orl.list_runs()) == 2
    with pytest.raises(orl.InputError, match="cannot name a run"):
        train(name="two\nlines")


def test_a_run_resumes_by_its_name_and_stays_one_run():
    job = small_job(data(), updates=20, training={"log_every": 5}, callbacks=[Signals(5)])
    with pytest.raises(KeyboardInterrupt):
        orl.train(job, name="nightly", resume=True, progress=False)
    (stopped,) = orl.list_runs()
    orl.train(job, name="nightly", resume=True, progress=False)
    (ended,) = orl.list_runs()
    assert [(run["status"], run["id"]) for run in (stopped, ended)] == [
        ("interrupted", ended["id"]),
        ("finished", ended["id"]),
    ]
    assert ended["seconds"] > stopped["seconds"]


def test_runs_in_the_home_folder_are_found_without_their_rows(home):
    data()
    assert orl.list_runs() == []
    original = train(name="kept", out="mine")
    shutil.copytree(original.path, home / "runs" / "copied")
    (home / "runs" / "notes").mkdir()
    (home / "runs" / "broken").mkdir()
    (home / "runs" / "broken" / "run.json").write_text("{")
    found = {Path(run["path"]).name: (run["name"], run["status"]) for run in orl.list_runs()}
    assert found == {"mine": ("kept", "finished"), "copied": ("kept", "finished"), "broken": ("broken", "unreadable")}
    shutil.copytree(original.path, home / "runs" / "notes", dirs_exist_ok=True)
    assert len(orl.list_runs()) == 4


def test_a_killed_or_moved_run_is_noticed_and_a_reused_folder_is_another_run():
    data()
    run = train(out="run")
    with locked(run.path):
        RunWriter(run.path).update(status="running")
        first = orl.describe_run(run)
        assert first["status"] == "running"
        with pytest.raises(orl.InUse):
            orl.delete_run(run)
    assert names(status="running") == []
    assert names(status="interrupted") == ["run"]
    run.path.rename("away")
    assert orl.list_runs()[0]["status"] == "missing"
    Path("away").rename(run.path)
    assert orl.list_runs()[0]["status"] == "interrupted"
    old_id = orl.describe_run(run)["id"]
    shutil.rmtree(run.path)
    train(out="run")
    assert [entry["id"] == old_id for entry in orl.list_runs()] == [False]


def test_deleting_never_takes_another_runs_or_another_tools_files(home):
    data()
    train(name="alpha", out="a"), train(name="beta", out="b")
    shutil.rmtree("a")
    Path("b").rename("a")
    with pytest.raises(orl.NotFound):
        orl.delete_run("alpha")
    foreign = home / "runs" / "foreign"
    foreign.mkdir(parents=True)
    (foreign / "run.json").write_text("{}")
    with pytest.raises(orl.InputError, match="Remove its folder yourself"):
        orl.delete_run("foreign")
    assert (orl.Run("a").name, (foreign / "run.json").exists()) == ("beta", True)


def test_deleting_keeps_the_users_files_and_promoted_policies(cli):
    data()
    shared, plain = train(name="shared", out="shared"), train(name="plain")
    orl.promote(shared, name="live")
    train(name="later", init=shared, model={})
    for name in ("notes.txt", "policy/card.md", "checkpoints/mine.pt"):
        (shared.path / name).write_text("mine")
    with pytest.warns(orl.OfflineRLWarning) as caught:
        orl.delete_run("shared")
    assert "later started from shared" in str(caught[-1].message)
    assert {path.name for path in shared.path.rglob("*")} == {
        "notes.txt",
        "policy",
        "card.md",
        "checkpoints",
        "mine.pt",
    }
    assert orl.load_policy("live").updates == 5
    assert cli("runs", "delete", "plain").status == 0
    assert (plain.path.exists(), names()) == (False, ["later"])


def test_a_sweep_is_listed_with_its_trials_and_goes_with_them():
    sweep = orl.sweep(small_job(data(), sweep={"seeds": [0, 1], "at_once": 1}), name="seeds", progress=False)
    shown = orl.describe_run("seeds")
    assert (shown["status"], shown["algorithm"], shown["dataset"]) == ("finished", "sweep", "data@1")
    assert [trial["name"] for trial in shown["trials"]] == ["seeds/seed=0", "seeds/seed=1"]
    assert len(orl.delete_run("seeds")) == 3
    assert (orl.list_runs(), sweep.path.exists()) == ([], False)


def test_pruning_spares_the_newest_versions_and_those_that_are_needed(cli):
    for length in range(2, 7):
        dataset_of(episode(range(length)), episode(range(3)))
    train("data@1", name="old", evaluation={"holdout": "data@2", "estimates": {"fqe_updates": 1}})
    assert cli("datasets", "prune", "data", "--keep", 2, "--dry-run", "--json").json["deleted"] == ["data@3"]
    assert orl.prune_dataset("data", keep=2) == (["data@3"], {"data@1": "runs old", "data@2": "runs old"})
    orl.promote("old", name="live", force=True)
    orl.delete_run("old")
    assert orl.prune_dataset("data") == (["data@2", "data@4"], {"data@1": "policies live@1"})
    with pytest.warns(orl.OfflineRLWarning, match="live@1"):
        assert orl.prune_dataset("data", force=True).deleted == ["data@1"]
    assert [version["version"] for version in orl.list_datasets()] == [5]


class Watches(orl.Callback):
    def __init__(self):
        self.seen = []

    def on_episode_start(self, context):
        (run,) = orl.list_runs(status="running")
        self.seen.append(ProgressState.load(progress_file(Path(run["path"]))))


def test_a_run_that_is_being_judged_says_so_and_can_be_stopped_there():
    class Stops(Watches):
        def on_episode_start(self, context):
            super().on_episode_start(context)
            Signals(context.updates).on_train_result(context)

    dataset, callback = dataset_of(episode([0, 1, 2], actions=[0, 1])), Stops()
    with pytest.raises(KeyboardInterrupt):
        train(dataset, evaluation={"env": COUNTDOWN, "episodes": 1}, callbacks=[callback])
    assert [(state.phase, state.done, state.total) for state in callback.seen] == [("judging", 5, 5)]
    assert orl.list_runs()[0]["status"] == "interrupted"


def test_listing_runs_loads_neither_torch_nor_ray():
    program = (
        "import sys, offline_rl as orl, offline_rl.hosting; orl.list_runs(); print({'torch', 'ray'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
