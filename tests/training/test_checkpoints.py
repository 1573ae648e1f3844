"""Checkpoints are written while training goes on."""

import errno
import threading

import pytest
import torch

import offline_rl as orl
from offline_rl.learning.learner import Learner
from offline_rl.policy.saving import Snapshot
from offline_rl.runs.writer import RunWriter
from support.data import small_job
from support.runs import assert_identical, data

TRAINING = {"log_every": 5, "checkpoint_every": 10}


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(monkeypatch):
    constant = {"name": "bc", "schedule": "constant"}
    dataset = data()
    orl.train(small_job(dataset, constant, 10, TRAINING), out="short")
    write, update, moved_on = RunWriter._write_checkpoint, Learner.update, threading.Event()

    def write_late(*arguments):
        assert moved_on.wait(60)
        return write(*arguments)

    def update_and_signal(learner, batch):
        update(learner, batch)
        if learner.updates == 17:
            moved_on.set()

    monkeypatch.setattr(RunWriter, "_write_checkpoint", write_late)
    monkeypatch.setattr(Learner, "update", update_and_signal)
    run = orl.train(small_job(dataset, constant, 20, TRAINING), out="long")
    assert (run.record.status, run.record.updates, orl.load_policy("long").updates) == ("finished", 20, 20)
    for name in ("weights.safetensors", "training.safetensors"):
        short, long = (orl.Run(folder).path / "checkpoints/000000010" / name for folder in ("short", "long"))
        assert short.read_bytes() == long.read_bytes()


def test_a_checkpoint_that_cannot_be_written_stops_the_run_which_then_resumes(monkeypatch):
    job = small_job(data(), "bc", 60, TRAINING)
    write = RunWriter._write_checkpoint

    def write_unless_full(run, snapshot, *arguments):
        if snapshot.updates == 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(run, snapshot, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "_write_checkpoint", write_unless_full)
        with pytest.raises(OSError, match="No space left"):
            orl.train(job, out="parts")
    assert (orl.Run("parts").record.status, RunWriter("parts").newest_checkpoint().name) == ("failed", "000000010")
    orl.train(job, out="parts", resume=True)
    assert_identical("parts", orl.train(job).path)


def test_a_snapshot_can_stay_on_its_device():
    policy = orl.load_policy(orl.train(small_job(data())).path)
    policy.modules["default"].network.to("meta")
    snapshot = Snapshot.take(policy.modules, policy.mapping, 5, device=None)
    assert {tensor.device for key, tensor in snapshot.weights.items() if "/network." in key} == {torch.device("meta")}
