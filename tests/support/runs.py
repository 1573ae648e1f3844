"""Helpers that start, interrupt and compare training runs."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Discrete

import offline_rl as orl
from offline_rl.config.job_yaml import dump_job
from offline_rl.runs.writer import RunWriter
from offline_rl.storage import writer
from support.data import NUMBER, random_dataset, small_job

COMMAND = Path(sys.executable).with_name("offline-rl")
STREAMING = {"memory": 6000}


def data(action=None, name="data", lengths=(20,) * 12):
    """A dataset in row groups so small that the STREAMING budget holds only a few."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "ROW_GROUP_BYTES", 400)
        return random_dataset(orl.AgentSpaces(NUMBER, action or Discrete(2)), lengths, name=name)


def final_state(run):
    return safetensors.torch.load((RunWriter(run).newest_checkpoint() / "training.safetensors").read_bytes())


def assert_identical(left, right):
    assert len({(orl.Run(folder).path / "policy/weights.safetensors").read_bytes() for folder in (left, right)}) == 1
    torch.testing.assert_close(final_state(left), final_state(right), rtol=0, atol=0)


class Signals(orl.Callback):
    """Raises a signal in this process when the metrics of the given update are logged."""

    def __init__(self, update, name="SIGINT"):
        self.update = update
        self.name = name

    def on_train_result(self, context):
        if context.updates == self.update:
            signal.raise_signal(getattr(signal, self.name))


def start_training(job, out, **options):
    """Starts `offline-rl train --resume` in a process group of its own."""
    Path("job.yaml").write_text(dump_job(job.model_dump(mode="json")))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    command = [COMMAND, "train", "job.yaml", "--out", str(out), "--resume"]
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def wait_for_rows(process, run, rows):
    metrics = Path(run, "metrics.jsonl")
    while process.poll() is None and (not metrics.exists() or metrics.read_text().count("\n") < rows):
        time.sleep(0.005)


def assert_all_end(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    # If the cluster dies before Ray's agents do, they try to reach it for a minute.
    deadline = time.monotonic() + 90
    while (survivors := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not survivors


def job_for_two(dataset, algorithm="bc", updates=5, training=None, resources=None, **settings):
    resources = {"learners": 2, "device": "cpu", **(resources or {})}
    return small_job(dataset, algorithm, updates, training, resources=resources, **settings)


def learner_states(state):
    """For `pair.call`: each module's weights and optimiser state on this rank."""
    return {name: learner.state() for name, learner in state.learner_group.workers[0].learners.items()}
