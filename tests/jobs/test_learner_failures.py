"""Learners that are started for one job each: killed, signalled, failing, and asked for in vain."""

import os
import random
import signal
import subprocess
import time

import psutil
import pytest
import torch

import offline_rl as orl
from offline_rl.algorithms.bc import Cloning
from offline_rl.storage.ray_session import ray_session
from support.data import small_job
from support.runs import STREAMING, assert_all_end, assert_identical, data, start_training, wait_for_rows

TWO = {"learners": 2, "device": "cpu"}


def children_of(process):
    children = psutil.Process(process.pid).children(recursive=True)
    assert sum("RayTrainWorker" in " ".join(own.cmdline()) for own in children if own.status() != "zombie") == 2
    return children


@pytest.mark.parametrize("resources", [{}, STREAMING], ids=["resident", "streaming"])
def test_kills_and_signals_change_nothing_and_leave_no_process(resources):
    training = {"log_every": 5, "checkpoint_every": 10, "batch_size": 4}
    job = small_job(data(), "marwil", 120, training, resources=TWO | resources, evaluation={"episodes": 0})
    rng = random.Random(len(resources))
    with start_training(job, "parts") as process:
        wait_for_rows(process, "parts", rng.randint(3, 6))
        children = children_of(process)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_all_end(children)

    with start_training(job, "parts", stderr=subprocess.PIPE, text=True) as process:
        wait_for_rows(process, "parts", len(orl.Run("parts").metrics()) + 1)
        children = children_of(process)
        # To the whole group, as a terminal or `timeout` sends it.
        os.killpg(process.pid, signal.SIGTERM if resources else signal.SIGINT)
        assert process.communicate()[1].startswith("Error: Training was stopped.")
    assert_all_end(children)
    stopped = orl.Run("parts")
    assert (stopped.record.status, int(stopped.newest_checkpoint().name)) == ("interrupted", stopped.record.updates)

    with ray_session():
        orl.train(job, out="parts", resume=True)
        orl.train(job, out="whole")
    assert_identical("whole", "parts")


class Faulty(orl.BC):
    fatal: bool

    def build(self, networks):
        objective = FaultyCloning(networks)
        objective.fatal = self.fatal
        return objective


class FaultyCloning(Cloning):
    def losses(self, batch, step):
        if step.update == 3 and torch.distributed.get_rank() == 1:
            if self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("only here")
        return super().losses(batch, step)


@pytest.mark.usefixtures("embedded_ray")
class TestOnOneRay:
    def test_an_exception_on_one_rank_stops_all_and_is_shown(self):
        with pytest.raises(ZeroDivisionError, match=r"(?s)only here.*Raised in learner 1.*in losses"):
            orl.train(small_job(data(), Faulty(fatal=False), resources=TWO), out="run")
        record = orl.Run("run").record
        assert (record.status, record.warnings) == ("failed", [])
        assert record.error.startswith("ZeroDivisionError: only here")
        assert_all_end([own for own in psutil.Process().children(recursive=True) if "RayTrainW" in own.name()])

    def test_restarts_are_bounded(self):
        job = small_job(data(), Faulty(fatal=True), training={"checkpoint_every": 2}, resources=TWO | {"restarts": 0})
        with pytest.raises(orl.OfflineRLError, match=r"(?s)A learner died. Ray says of rank 1.*from update 2"):
            orl.train(job, out="run")
        assert (orl.Run("run").record.status, orl.load_policy("run").updates) == ("failed", 2)

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            (
                "resources={learners: 999, device: cpu}",
                "asks for 999 learners with 1 CPU each, but Ray on this machine has",
            ),
            ("resources={learners: 99, device: cuda}", "99 learners with 1 CPU and 1 GPU each"),
            ("resources={learners: 99, device: cuda, wait: 0.5}", "after 0.5 seconds"),
            ("resources={learners: 2, device: 'cuda:1'}", "Ray chooses each learner's GPU"),
            ("evaluation={runners: 9999, env: CartPole-v1}", "asks for 9999 runners"),
        ],
    )
    def test_a_request_that_cannot_be_met_says_what_exists(self, cli, tmp_path, settings, message):
        (tmp_path / "job.yaml").write_text(f"{{dataset: {data().name}, algorithm: bc}}")
        outcome = cli("train", "job.yaml", "--set", settings, "--out", "run")
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
        assert not (tmp_path / "run").exists()
