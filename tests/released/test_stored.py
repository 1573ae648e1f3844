"""What each released format version stored still opens whole."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from released.reading import content_of, decisions_of
from torch.utils._pytree import tree_leaves

import offline_rl as orl
from support.runs import final_state
from support.service import Server, job_of


@pytest.fixture(params=["v1"], autouse=True)
def expected(request, tmp_path):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads(Path("expected.json").read_text())


def test_the_registry_lists_its_datasets_and_each_holds_what_it_held(expected):
    assert [f"{entry['name']}@{entry['version']}" for entry in orl.list_datasets()] == list(expected["datasets"])
    for name, content in expected["datasets"].items():
        assert orl.verify_dataset(name)
        assert content_of(orl.open_dataset(name)) == content


def test_a_fingerprint_is_computed_as_it_was(expected):
    for name, content in expected["datasets"].items():
        assert orl.filter_dataset(name, name="copy", min_length=1).fingerprint == content["fingerprint"]


def test_a_dataset_is_appended_to_and_stays_as_it_was(expected):
    Path("3.csv").write_text("size,kind,action,reward,action_prob,time\n4,lost,call,1,0.5,2024-01-03 00:00:00\n")
    appended = orl.import_dataset("3.csv", name="words", append=True)
    assert (appended.summary()["steps"], appended.manifest.format_version, orl.verify_dataset(appended)) == (25, 2, 5)
    assert content_of(orl.open_dataset("words@2")) == expected["datasets"]["words@2"]


def test_a_deleted_versions_number_stays_used():
    assert orl.filter_dataset("real", name="deleted", min_length=1).version == 2


def test_policies_act_as_they_did(expected):
    assert len(expected["decisions"]) == 7
    for name, decisions in expected["decisions"].items():
        assert tree_leaves(decisions_of(Path("runs", name))) == pytest.approx(tree_leaves(decisions), abs=1e-4), name


def test_a_policy_refuses_new_categories_and_one_that_starts_from_it_takes_them():
    Path("3.csv").write_text("size,kind,action,reward,action_prob,time\n4,lost,visit,1,0.5,2024-01-03 00:00:00\n")
    grown = orl.import_dataset("3.csv", name="words", append=True)
    resumed = orl.train(orl.load_job("runs/marwil/job.yaml", {"training.updates": 5}), out="runs/marwil", resume=True)
    with pytest.raises(orl.InputError, match=r"'nwe', which the training data never had\. Did you mean 'new'"):
        orl.load_policy(resumed.path).act({"size": 1, "kind": "nwe"})
    with pytest.raises(orl.InputError, match="values that the policy does not know: lost"):
        orl.estimate(resumed, grown)
    still = {"name": "marwil", "learning_rate": 1e-30}
    run = orl.train(
        orl.Job(dataset=grown, init="runs/marwil", algorithm=still, fallback=False, training={"updates": 1})
    )
    rows = [{"size": size, "kind": kind} for kind in ("new", "known", "lost", "nwe") for size in range(-20, 20, 4)]
    before, after = orl.load_policy(resumed.path).act_detailed(rows[:20]), orl.load_policy(run.path).act_detailed(rows)
    assert (after.actions[:20], after.unknown) == (before.actions, [False] * 30 + [True] * 10)


def test_runs_are_reported_and_go_on_from_their_checkpoints():
    for folder in Path("runs").iterdir():
        assert orl.report(folder).is_file()
        before = orl.Run(folder).metrics()
        run = orl.train(orl.load_job(folder / "job.yaml", {"training.updates": 6}), out=folder, resume=True)
        assert (run.metrics()[:-1], [row["update"] for row in run.metrics()]) == (before, [4, 6])


def test_runs_go_on_with_the_scaling_that_they_began_with_from_the_job_as_a_user_wrote_it():
    resumed = []
    for folder in Path("runs").iterdir():
        stored, before = orl.Run(folder).record.job, final_state(folder)
        if (name := stored["algorithm"]["name"]) == "bc":
            continue
        changed_defaults = ("conservative_weight", "temperature_learning_rate")
        written = {key: value for key, value in stored["algorithm"].items() if key not in changed_defaults}
        job = {**stored, "algorithm": written, "training": stored["training"] | {"updates": 6}}
        run = orl.train(orl.Job(**job), out=folder, resume=True)
        assert run.record.job["algorithm"].items() >= stored["algorithm"].items()
        assert (run.record.job["fallback"], run.record.job["algorithm"]["normalize_rewards"]) == (False, name != "cql")
        for key, value in final_state(folder).items():
            if key.endswith("reward_scale.unit"):
                assert value == before.get(key.replace("reward_scale.unit", "unit.size"), 1)
            elif "reward_scale" in key:
                assert value == key.endswith("reward_spread")
        job["training"]["updates"] = 7
        assert orl.train(orl.Job(**job), out=folder, resume=True).record.updates == 7
        resumed.append(name)
    assert set(resumed) == {"marwil", "cql", "iql", "td3_bc", "rebrac"}


@pytest.mark.parametrize("name", ["cql", "discrete_cql"])
def test_a_warm_start_takes_over_the_values_that_a_run_had_learned(name):
    stored = orl.Run(f"runs/{name}").record.job
    still = {"name": stored["algorithm"]["name"], "learning_rate": 1e-12}
    job = {
        "dataset": stored["dataset"],
        "init": f"runs/{name}",
        "training": {"updates": 1},
        "evaluation": {"episodes": 0},
    }
    plain, fitted = (
        orl.train(orl.Job(**job, algorithm=still | {"normalize_rewards": flag})).metrics()[0] for flag in (False, True)
    )
    assert fitted["q"] == pytest.approx(plain["q"], abs=1e-3)


def test_runs_and_sweeps_in_the_home_folder_are_found():
    Path("runs/cql").rename("home/runs/old-cql")
    Path("sweep").rename("home/runs/old-sweep")
    assert orl.open_run("old-cql").record.job["algorithm"]["name"] == "cql"
    found = {run["name"]: (run["status"], run["algorithm"]) for run in orl.list_runs(search="old-")}
    assert (found.pop("old-cql"), found.pop("old-sweep"), len(found)) == (("finished", "cql"), ("finished", "sweep"), 2)


def test_a_sweep_knows_its_finished_trials(expected):
    assert len(orl.sweep(orl.Job(**expected["sweep"]), out="sweep").skipped) == 2


def test_the_service_has_its_jobs_and_trains_from_its_run(expected, tmp_path):
    with Server(tmp_path).running() as server:
        for job in expected["jobs"]:
            assert server.job(job["id"]).items() >= job.items()
        assert orl.load_policy(server.download_and_unzip(f"/v1/runs/{job['id']}/policy")).updates == 5
        listed = server.get_json("/v1/runs")["items"]
        assert [(run["id"], run["status"], run["dataset"]) for run in listed] == [(job["id"], "succeeded", "served@1")]
        pages = ["/runs", f"/runs/{job['id']}", "/jobs", "/datasets/served", f"/jobs/{expected['jobs'][0]['id']}"]
        assert {server.get(page).status_code for page in pages} == {200}
        server.wait_until_ended(server.submit("/v1/runs", job_of("served", init=job["id"])))


@pytest.mark.parametrize(
    ("files", "use"),
    [
        ("home/datasets/real-*/manifest.json", lambda _: orl.open_dataset("real")),
        ("runs/bc/run.json", lambda _: orl.Run("runs/bc")),
        ("runs/bc/policy/policy.json", lambda _: orl.load_policy("runs/bc")),
        ("runs/bc/checkpoints/*/training.json", lambda _: orl.train("runs/bc/job.yaml", out="runs/bc", resume=True)),
        ("sweep/sweep.json", lambda expected: orl.sweep(orl.Job(**expected["sweep"]), out="sweep")),
    ],
    ids=["dataset", "run", "policy", "checkpoint", "sweep"],
)
def test_a_newer_format_is_refused_and_left_alone(files, use, expected):
    (file,) = Path().glob(files)
    file.write_text(newer := json.dumps({"format_version": 99, "all else": "is different"}))
    with pytest.raises(orl.InputError, match=r"format version 99.*Upgrade offline-rl"):
        use(expected)
    assert file.read_text() == newer


def test_a_newer_registry_is_refused():
    with closing(sqlite3.connect("home/registry.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(orl.InputError, match=r"newer release.*Upgrade offline-rl"):
        orl.list_datasets()
