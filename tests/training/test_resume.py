import random
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.runs.lock import locked
from support.data import small_job
from support.environments import COME_AND_GO, COUNTDOWN
from support.runs import STREAMING, Signals, assert_identical, data, final_state, start_training, wait_for_rows


@pytest.mark.parametrize("resources", [{}, STREAMING], ids=["resident", "streaming"])
@pytest.mark.parametrize(
    ("algorithm", "action"),
    [("bc", None), ("marwil", None), ("cql", None), ({"name": "cql", "lagrange_threshold": 1}, Box(0, 1, (1,)))],
    ids=["bc", "marwil", "discrete cql", "continuous cql"],
)
def test_a_signal_checkpoints_and_the_resumed_run_ends_identical(algorithm, action, resources):
    dataset = data(action)
    pieces = ["frame_stacking"] if algorithm == "bc" else ["frame_stacking", "reward_scaling"]

    def job(*callbacks):
        return small_job(
            dataset, algorithm, 40, {"log_every": 10}, connectors=pieces, resources=resources, callbacks=list(callbacks)
        )

    handler = signal.getsignal(signal.SIGINT)
    orl.train(job(), out="whole")
    for update, name in ((10, "SIGINT"), (30, "SIGTERM")):
        with pytest.raises(KeyboardInterrupt):
            orl.train(job(Signals(update, name)), out="parts", resume=True)
        assert (orl.Run("parts").record.status, orl.load_policy("parts").updates) == ("interrupted", update + 1)
    assert orl.train(job(), out="parts", resume=True).record.status == "finished"
    assert_identical("whole", "parts")
    assert signal.getsignal(signal.SIGINT) is handler


def test_several_modules_with_memory_and_dropout_resume_exactly():
    dataset = orl.record(COME_AND_GO, name="data", episodes=20)
    model = {"hidden": [8], "memory": {"type": "lstm", "size": 4}, "encoder": "support.user_code:Dropping"}

    def job(*callbacks):
        return small_job(
            dataset,
            "cql",
            9,
            {"log_every": 3},
            model=model,
            evaluation={"env": COME_AND_GO, "every": 2},
            callbacks=list(callbacks),
        )

    orl.train(job(), out="whole")
    with pytest.raises(KeyboardInterrupt):
        orl.train(job(Signals(4)), out="parts")
    orl.train(job(), out="parts", resume=True)
    assert_identical("whole", "parts")


@pytest.mark.slow
@pytest.mark.parametrize("resources", [{}, STREAMING], ids=["resident", "streaming"])
def test_kills_at_random_moments_change_nothing(resources):
    training = {"log_every": 10, "checkpoint_every": 20}
    evaluation = {"env": COUNTDOWN, "every": 100, "episodes": 2}
    job = small_job(data(), "marwil", 600, training, resources=resources, evaluation=evaluation)
    whole = orl.train(job, out="whole")
    rng = random.Random(0)
    for rows in (1, 12, 25):
        with start_training(job, "parts") as process:
            wait_for_rows(process, "parts", rows)
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    resumed = orl.train(job, out="parts", resume=True)
    assert_identical("whole", "parts")
    updates = [row["update"] for row in resumed.metrics()]
    assert updates == sorted(set(updates))
    assert resumed.evaluation == whole.evaluation
    assert not [path for path in resumed.path.rglob(".*") if path.name != ".lock"]


def test_a_finished_run_is_extended_from_its_own_job_file(cli):
    dataset = data()
    algorithm = {"name": "cql", "schedule": "constant"}
    orl.train(small_job(dataset, algorithm, 12), out="whole")
    orl.train(small_job(dataset, algorithm, 5), out="parts")
    for _ in range(2):
        outcome = cli("train", "parts/job.yaml", "--resume", "--set", "training.updates=12", "--json")
        assert outcome.json["updates"] == 12
    assert_identical("whole", "parts")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("dataset=other", r"trained on data@1 .* not on other@1"),
        ("algorithm.learning_rate=0.5", "algorithm.learning_rate was 0.001, and is now 0.5"),
        ("training.batch_size=8", "training.batch_size was 16"),
        ("training.updates=2", "has had 5 updates already"),
    ],
)
def test_other_data_or_an_incompatible_job_is_refused_and_the_run_stays(cli, change, message):
    run = orl.train(small_job(data()), out="run")
    data(name="other", lengths=[3])
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    outcome = cli("train", "run/job.yaml", "--resume", "--set", "fingerprint=null", "--set", change)
    assert outcome.status == 2
    assert re.search(message, outcome.err)
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_a_run_is_neither_overwritten_nor_trained_twice_at_once(tmp_path):
    job = small_job(data())
    run = orl.train(job, out="run")
    with pytest.raises(orl.InputError, match="resume=True"):
        orl.train(job, out="run")
    with locked(run.path), pytest.raises(orl.InputError, match="Another process is training"):
        orl.train(job, out="run", resume=True)
    Path("mine").mkdir()
    Path("mine/job.yaml").write_text("my own")
    with pytest.raises(orl.InputError, match="not an empty folder"):
        orl.train(job, out="mine", resume=True)


class TestWarmStart:
    def started_from(self, source_run, name, action=None, algorithm_settings=None, **job_settings):
        algorithm = {"name": name, "learning_rate": 1e-30, **(algorithm_settings or {})}
        return orl.train(small_job(data(action, "other", [7, 9]), algorithm, 1, init=source_run, **job_settings))

    @pytest.mark.filterwarnings("error::offline_rl.OfflineRLWarning")
    def test_the_same_algorithm_keeps_every_network_and_fitted_piece(self):
        pieces = ["frame_stacking", "reward_scaling"]
        source_run = orl.train(small_job(data(), "marwil", connectors=pieces))
        new_run = self.started_from(source_run, "marwil", connectors=pieces)
        before, after = final_state(source_run.path), final_state(new_run.path)
        carried_over = [key for key in before if ("/objective/" in key or "/targets/" in key)]
        carried_over = [key for key in carried_over if "mean_square" not in key and "reward_scale" not in key]
        assert {"default/objective/value.head.output.bias", "default/targets/pieces.0.moments.mean"} <= set(
            carried_over
        )
        assert all(torch.equal(before[key], after[key]) for key in carried_over)
        weights_file = "policy/weights.safetensors"
        assert (new_run.path / weights_file).read_bytes() == (source_run.path / weights_file).read_bytes()
        assert_identical(orl.train(new_run.path / "job.yaml").path, new_run.path)

    def test_between_algorithms_the_policy_alone_carries_over(self):
        box = Box(-1, 1, (1,))
        source_run = orl.train(small_job(data(box), "marwil"))
        new_run = self.started_from(source_run, "cql", box, algorithm_settings={"actor_learning_rate": 1e-30})
        before, after = (orl.load_policy(run.path).act([0.5])[0] for run in (source_run, new_run))
        assert after == pytest.approx(np.tanh(before))
        assert not any("/value." in key for key in final_state(new_run.path))

    def test_other_spaces_are_refused(self):
        with pytest.raises(orl.InputError, match="trained on other spaces"):
            self.started_from(orl.train(small_job(data())), "bc", Box(-1, 1, (1,)))
