"""Learners that raise, die or cannot be placed. Each test starts its own."""

import os
import signal

import psutil
import pytest
import torch

import offline_rl as orl
from offline_rl.algorithms.bc import BCObjective
from support.data import small_job
from support.runs import assert_all_end, data

TWO_LEARNERS = {"learners": 2, "device": "cpu"}


class Faulty(orl.BC):
    fatal: bool

    def build(self, networks):
        objective = FaultyObjective(networks)
        objective.fatal = self.fatal
        return objective


class FaultyObjective(BCObjective):
    def losses(self, batch, step):
        if step.update == 3 and torch.distributed.get_rank() == 1:
            if self.fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ZeroDivisionError("only here")
        return super().losses(batch, step)


@pytest.mark.usefixtures("embedded_ray")
class TestOnEmbeddedRay:
    @pytest.mark.slow
    def test_an_exception_on_one_rank_stops_all_and_is_shown(self):
        with pytest.raises(ZeroDivisionError, match=r"(?s)only here.*Raised in learner 1.*in losses"):
            orl.train(small_job(data(), Faulty(fatal=False), resources=TWO_LEARNERS), out="run")
        record = orl.Run("run").record
        assert (record.status, record.warnings) == ("failed", [])
        assert record.error.startswith("ZeroDivisionError: only here")
        assert_all_end([child for child in psutil.Process().children(recursive=True) if "RayTrainW" in child.name()])

    @pytest.mark.slow
    def test_restarts_are_bounded(self):
        job = small_job(
            data(), Faulty(fatal=True), training={"checkpoint_every": 2}, resources=TWO_LEARNERS | {"restarts": 0}
        )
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
