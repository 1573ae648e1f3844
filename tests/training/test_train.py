import threading
from dataclasses import replace

import pytest
import torch
import yaml

import offline_rl as orl
from support.data import dataset_of, episode, small_job
from support.environments import COUNTDOWN


@pytest.fixture
def dataset():
    return dataset_of(episode([0, 1, 2, 3], [0, 1, 1]))


def weights(folder):
    return orl.load_policy(folder).modules["default"].state_dict()


def test_a_run_folder_holds_the_job_metrics_checkpoints_policy_and_report(dataset):
    run = orl.train(small_job("data", "cql", 7, {"log_every": 3, "checkpoint_every": 2, "keep_checkpoints": 2}))
    names = {path.name for path in run.path.iterdir()}
    assert names >= {"job.yaml", "metrics.jsonl", "checkpoints", "policy", "report.html", "report.json"}
    assert sorted(orl.load_policy(path).updates for path in (run.path / "checkpoints").iterdir()) == [6, 7]
    assert [row["update"] for row in run.metrics()] == [2, 3, 4, 6, 7]
    saved = yaml.safe_load((run.path / "job.yaml").read_text())
    assert (saved["dataset"], saved["fingerprint"]) == ("data@1", dataset.fingerprint)
    assert saved["algorithm"]["conservative_weight"] == 0.2
    assert saved.keys() == orl.Job.model_fields.keys()


def test_evaluating_and_logging_do_not_change_what_is_learned(dataset):
    quiet = orl.train(small_job(dataset, "cql", 6))
    busy = orl.train(small_job(dataset, "cql", 6, {"log_every": 1}, evaluation={"env": COUNTDOWN, "every": 2}))
    torch.testing.assert_close(weights(quiet.path), weights(busy.path), rtol=0, atol=0)


def test_training_leaves_no_thread_and_does_not_touch_the_callers_random_state(dataset):
    threads = set(threading.enumerate())
    state = torch.get_rng_state()
    orl.train(small_job(dataset))
    assert set(threading.enumerate()) <= threads
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("bad_update", "saved_update"), [(1, 0), (4, 0), (5, 0), (6, 4), (12, 8)])
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_policy(dataset, bad_update, saved_update):
    job = small_job(
        dataset, {"name": "support.user_code:Explodes", "at": bad_update}, 12, {"log_every": 4, "checkpoint_every": 4}
    )
    with pytest.raises(orl.TrainingDiverged, match=f"loss/policy stopped being finite at update {bad_update},"):
        orl.train(job, out="run")
    assert (orl.Run("run").record.status, orl.load_policy("run").updates) == ("diverged", saved_update)
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_an_existing_folder_is_never_overwritten(dataset, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").touch()
    with pytest.raises(orl.InputError, match="already exists"):
        orl.train(small_job(dataset), out="taken")
    assert [path.name for path in (tmp_path / "taken").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evaluation": {"env": "CartPole-v1"}}, r"spaces differ from the dataset's: the observation space is Box"),
        ({"evaluation": {"env": COUNTDOWN, "env_args": {"bounds": [0, 1]}}}, r"not Discrete\(2\)"),
        ({"evaluation": {"env": "Missing-v0"}}, "Cannot make the environment 'Missing-v0'"),
        ({"fingerprint": "abc"}, "pinned to the fingerprint abc"),
        ({"algorithm": {"name": "cql", "samples": 3}}, "is for continuous actions"),
        ({"resources": {"device": "cuda:99"}}, r"torch finds \d+ GPUs"),
        ({"model": {"encoder": "support.user_code:Projection"}}, "missing a required argument: 'size'"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_anything_is_written(dataset, settings, message, home):
    with pytest.raises(orl.InputError, match=message):
        orl.train(small_job(dataset, **settings))
    assert not (home / "runs").exists()


def test_demonstrations_without_rewards_can_only_be_cloned():
    dataset = dataset_of(replace(episode([0, 1, 2]), rewards=None))
    assert orl.train(small_job(dataset, "bc")).record.status == "finished"
    with pytest.raises(orl.InputError, match="MARWIL needs rewards"):
        orl.train(small_job(dataset, "marwil"))


def test_the_datasets_environment_is_the_default():
    run = orl.train(small_job(orl.record("CartPole-v1", name="data", episodes=2)))
    assert (run.evaluation.env, run.evaluation.updates) == ("CartPole-v1", 5)


@pytest.mark.parametrize(("env", "reason"), [("Missing-v0", "Cannot make"), (COUNTDOWN, "allow=..support")])
def test_a_datasets_environment_that_is_missing_or_not_allowed_is_skipped_with_a_warning(env, reason):
    with pytest.warns(orl.OfflineRLWarning, match=f"Training without rollouts.*{reason}"):
        run = orl.train(small_job(dataset_of(episode([0, 1]), env=env)))
    assert (run.record.status, run.evaluation) == ("finished", None)


def test_a_datasets_own_environment_runs_with_permission_and_its_arguments():
    dataset = dataset_of(episode([0, 1]), env=COUNTDOWN, env_args={"length": 6})
    run = orl.train(small_job(dataset), allow=["support"])
    assert run.evaluation.mean_return == 6
    with pytest.raises(orl.InputError, match=r"allow=..support"):
        orl.evaluate(run)
    assert orl.evaluate(run, env_args={"length": 2}, allow=["support"]).mean_return == 2
