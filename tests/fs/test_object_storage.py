import gzip
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import offline_rl as orl
from offline_rl.fs.paths import locate
from offline_rl.runs import lock
from support.data import dataset_of, episode, flat_file, outline, small_job
from support.environments import COUNTDOWN
from support.runs import STREAMING, Signals, assert_identical, data, start_training
from support.s3 import SECRET, free_ports


def csv_log(name):
    return f"episode,obs,action,reward\n{name},1,0,1\n{name},2,1,1\n".encode()


@pytest.fixture
def bucket_storage(s3, monkeypatch):
    monkeypatch.setenv("OFFLINE_RL_STORAGE", str(s3))
    return s3


class TestSources:
    @pytest.mark.parametrize(
        ("source", "ids"),
        [("logs/site=a/1.csv", "a"), ("logs", "abc"), ("logs/*/?.csv", "ac"), ("logs/**/*.gz", "b"), ("logs/*=b", "c")],
    )
    def test_a_file_a_folder_and_a_glob(self, s3, source, ids):
        (s3 / "logs/site=a/1.csv").write_bytes(csv_log("a"))
        (s3 / "logs/site=a/2.csv.gz").write_bytes(gzip.compress(csv_log("b")))
        (s3 / "logs/site=b/3.csv").write_bytes(csv_log("c"))
        (s3 / "logs/_SUCCESS").write_bytes(b"")
        assert sorted(outline(orl.import_dataset(f"{s3}/{source}", name="data"))) == list(ids)

    def test_remote_hdf5_and_minari_import_like_their_local_copies(self, s3, home):
        local = orl.import_dataset(flat_file("flat.h5"), name="local")
        exported = orl.export_dataset(local, "minari")
        for file in [Path("flat.h5").resolve(), *exported.glob("data/*")]:
            (s3 / file.relative_to(Path.cwd()).as_posix()).write_bytes(file.read_bytes())
        for name in ("flat.h5", "minari", "minari/data/main_data.hdf5"):
            remote, local_copy = (orl.import_dataset(source, name="data") for source in (s3 / name, name))
            assert remote.fingerprint == local_copy.fingerprint
        assert not list((home / "scratch").iterdir())

    def test_errors_name_the_object_and_not_its_copy(self, s3):
        (s3 / "bad/log.csv").write_bytes(b"episode,obs,action,reward\na,1,0,1\na,2,1,oops\n")
        with pytest.raises(orl.InputError, match=f"{s3}/bad/log.csv"):
            orl.import_dataset(s3 / "bad", name="data")
        with pytest.raises(orl.InputError, match=f"{s3}/none does not exist"):
            orl.import_dataset(s3 / "none", name="data")


class TestDatasets:
    def test_import_append_filter_and_delete_work_in_a_bucket(self, bucket_storage, home, cli):
        (bucket_storage / "logs/1.csv").write_bytes(csv_log("a"))
        first = cli("datasets", "import", bucket_storage / "logs", "--name", "data", "--json").json
        assert first["path"].startswith(f"{bucket_storage}/datasets/data-")
        (bucket_storage / "logs/2.csv").write_bytes(csv_log("b"))
        second = orl.import_dataset(bucket_storage / "logs", name="data", append=True)
        assert sorted(outline(second)) == ["a", "b"]
        assert list(outline(orl.filter_dataset("data", name="some", exclude_ids=["a"]))) == ["b"]
        assert orl.delete_dataset("data@1") == ["data@1"]
        assert not locate(first["path"]).exists()
        assert orl.verify_dataset(str(second.path)) == 4
        assert not list(home.rglob("*.parquet"))
        assert not any(SECRET.encode() in file.read_bytes() for file in [*bucket_storage.files(), home / "registry.db"])

    def test_a_local_version_can_be_appended_to_in_a_bucket_and_back(self, s3, monkeypatch):
        for name, storage in (("a", ""), ("b", str(s3)), ("c", "")):
            monkeypatch.setenv("OFFLINE_RL_STORAGE", storage)
            Path(f"{name}.csv").write_bytes(csv_log(name))
            dataset = orl.import_dataset(f"{name}.csv", name="data", append=True)
            assert isinstance(dataset.path, Path) == (not storage)
        assert (orl.verify_dataset("data"), sorted(outline(dataset))) == (6, ["a", "b", "c"])

    def test_a_refused_import_leaves_nothing(self, bucket_storage):
        with pytest.raises(orl.InputError, match="Two episodes"):
            dataset_of(episode([0, 1], id="same"), episode([2, 3], id="same"))
        assert not bucket_storage.files()

    def test_the_endpoint_can_be_given_in_the_uri(self, bucket_storage, s3_variables, monkeypatch):
        dataset = dataset_of(episode([0, 1]))
        monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
        uri = f"{dataset.path}?endpoint_override={s3_variables['AWS_ENDPOINT_URL_S3']}"
        assert (outline(orl.open_dataset(uri)), orl.open_dataset(uri).reference) == (outline(dataset), uri)

    def test_another_of_arrows_filesystems_holds_datasets_and_runs(self, monkeypatch):
        monkeypatch.setenv("OFFLINE_RL_STORAGE", "fsspec+memory://store/folder")
        run = orl.train(small_job(dataset_of(episode([0, 1, 2]))))
        assert str(run.path).startswith("fsspec+memory://store/folder/runs/")
        assert orl.load_policy(str(run.path)).updates == 5


class TestRuns:
    def test_a_run_in_a_bucket_streams_stops_resumes_and_serves(self, bucket_storage, cli):
        training = {"log_every": 10, "checkpoint_every": 5}
        evaluation = {"env": COUNTDOWN, "episodes": 2}
        job = small_job(data(), "marwil", 40, training, resources=STREAMING, evaluation=evaluation)
        uninterrupted = orl.train(job, out="whole")
        out = f"{bucket_storage}/run"
        with pytest.raises(KeyboardInterrupt):
            orl.train(job.model_copy(update={"callbacks": [Signals(20)]}), out=out)
        with pytest.raises(orl.InputError, match="resume=True"):
            orl.train(job, out=out)
        # A partial checkpoint, as a process that is killed while saving leaves.
        (bucket_storage / "run/checkpoints/000000099/training.json").write_bytes(b"{")
        assert cli("train", f"{out}/job.yaml", "--resume", "--set", "callbacks=[]", "--json").json["run"] == out
        assert_identical("whole", out)
        assert [row["update"] for row in orl.Run(out).metrics()] == [5, 10, 15, 20, 21, 25, 30, 35, 40]
        assert sorted(int(folder.name) for folder in (bucket_storage / "run/checkpoints").iterdir()) == [30, 35, 40]

        assert cli("evaluate", out, "--allow-module", "support", "--json").json["evaluation"]["mean_return"] == 3
        assert len(json.loads((bucket_storage / "run/report.json").read_bytes())["runs"][0]["evaluations"]) == 2
        report = cli("report", out, uninterrupted.path, "--out", f"{bucket_storage}/both.html", "--json").json
        assert report["json"].endswith("both.json")
        assert orl.train(small_job("data", "marwil", init=out)).record.status == "finished"
        assert orl.record(COUNTDOWN, name="played", episodes=1, policy=out).manifest.origin["policy"] == out

    def test_a_killed_run_resumes_at_once_on_the_same_machine(self, bucket_storage):
        job = small_job(data(), "marwil", 400, {"checkpoint_every": 20})
        out = bucket_storage / "run"
        orl.train(job, out="whole")
        with start_training(job, out) as process:
            while process.poll() is None and not (out / "checkpoints/000000040").exists():
                time.sleep(0.005)
            process.kill()
        assert (process.returncode, (out / ".lock").exists()) == (-9, True)
        orl.train(job, out=out, resume=True)
        assert_identical("whole", out)

    def test_another_machine_is_kept_out_until_the_lease_ends(self, s3, monkeypatch):
        monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.05)
        with lock.locked(s3) as check:
            monkeypatch.setenv("OFFLINE_RL_HOME", "elsewhere")
            with pytest.raises(orl.InputError, match="Another machine is training"), lock.locked(s3):
                pass
            check()
            deadline = time.monotonic() + 10

            def take_over():
                while time.monotonic() < deadline:
                    (s3 / ".lock").write_bytes(json.dumps({"machine": "other", "token": "", "until": 0}).encode())
                    check()

            with pytest.raises(lock.RunTakenOver):
                take_over()
        with lock.locked(s3) as check:
            check()

    def test_a_job_that_is_retried_on_a_new_machine_gets_its_lease_back(self, s3, monkeypatch):
        monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.5)
        until = time.time() + 1
        (s3 / ".lock").write_bytes(json.dumps({"machine": "the dead pod", "token": "", "until": until}).encode())
        with pytest.warns(orl.OfflineRLWarning, match="Waiting"), lock.locked(s3) as check:
            check()
        assert time.time() > until

    def test_a_trainer_whose_lease_expired_writes_nothing_more(self, s3, monkeypatch):
        with lock.locked(s3) as check:
            # Meanwhile another machine took the lock, finished, and released it.
            (s3 / ".lock").unlink()
            monkeypatch.setattr(lock, "time", SimpleNamespace(time=lambda: time.time() + 61))
            with pytest.raises(lock.RunTakenOver):
                check()


@pytest.mark.parametrize(
    ("variables", "source", "status", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "s3://bucket/log.csv", 2, "Check the address and your credentials"),
        ({}, "s3://no-such-bucket/log.csv", 2, "s3://no-such-bucket/log.csv"),
        ({}, "s3://me:secret@bucket/log.csv", 2, "holds a password"),
        ({}, "S3://me:sec/ret@bucket/log.csv", 2, "holds a password"),
        ({}, "s3:/bucket/log.csv", 2, "has lost a slash"),
        ({}, "s3://bucket/log.csv?regoin=x", 2, "Did you mean 'region'"),
        ({}, "nonsense://bucket/log.csv", 2, "Cannot use nonsense://bucket/log.csv"),
        ({"OFFLINE_RL_HOME": "s3://bucket/home"}, "log.csv", 2, "set OFFLINE_RL_STORAGE"),
        ({"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:{closed}"}, "s3://bucket/log.csv", 1, "Cannot reach s3://bucket"),
    ],
)
def test_a_store_that_cannot_be_used_is_explained(s3, cli, monkeypatch, variables, source, status, message):
    monkeypatch.setattr("offline_rl.fs.remote._S3_ATTEMPTS", 1)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(closed=free_ports(1)[0]))
    outcome = cli("datasets", "import", source, "--name", "data")
    assert (outcome.status, message in outcome.err) == (status, True), outcome.err
