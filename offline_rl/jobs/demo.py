"""The demo: three algorithms on CartPole episodes of mixed quality."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from offline_rl.config.job import Job
from offline_rl.distributed.ray_session import ray_session
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.jobs.record import record
from offline_rl.jobs.train import train
from offline_rl.policy.actor_protocol import Decision
from offline_rl.reports.html_pages import page_path
from offline_rl.reports.run_report import report
from offline_rl.runs.run import Run
from offline_rl.storage.dataset import Dataset

RECORDING: dict[str, Any] = {
    "env": "CartPole-v1",
    "name": "cartpole-demo",
    "episodes": 1000,
    "policy": f"{__name__}:mixed_cartpole",
}
UPDATES = {"bc": 1000, "marwil": 2000, "cql": 4000}

_SKILLED_SHARE = 0.03
_EPSILON = 0.5


def mixed_cartpole(observation: Array, rng: np.random.Generator, state: dict[str, Any]) -> Decision:
    """The demo's behaviour policy. In a few episodes it uses the whole state, and in the rest only the pole's angle.

    Either way, half of its actions are random.
    """
    skilled = state.setdefault("skilled", rng.random() < _SKILLED_SHARE)
    position, speed, angle, spin = observation
    correction = 0.5 * spin + 0.02 * position + 0.1 * speed if skilled else 0
    intended = int(angle + correction > 0)
    action = int(rng.integers(2)) if rng.random() < _EPSILON else intended
    probability = _EPSILON / 2 + (1 - _EPSILON) if action == intended else _EPSILON / 2
    return Decision(action, log_prob=math.log(probability))


def demo_job(algorithm: str, dataset: Dataset | str = RECORDING["name"]) -> Job:
    return Job(
        dataset=dataset,
        algorithm=algorithm,
        training={"updates": UPDATES[algorithm]},
        resources={"engine": "ray"},
        evaluation={"every": 500},
    )


def demo(out: Path, force: bool = False) -> tuple[Dataset, list[Run], AnyPath]:
    """Records the dataset and trains on it. Returns the dataset, the runs and the path of their joint report."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {out}: {error.strerror}.") from None
    page = page_path(out / "report.html", force)
    with ExitStack() as stack:
        # Networks this small train faster on one thread.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(ray_session())
        dataset = record(**RECORDING, engine="ray")
        runs = [train(demo_job(algorithm, dataset)) for algorithm in UPDATES]
    return dataset, runs, report(*runs, out=page, force=force)
