"""Opens a run for training: builds and fits the job, and records how training ended."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from offline_rl.config.job import Job
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.episodes.spaces import Array
from offline_rl.errors import TrainingDiverged
from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.fs.paths import AnyPath
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.hardware import Hardware
from offline_rl.learning.worker import LearnerSpec
from offline_rl.loading.data_loader import DataLoader
from offline_rl.policy.preflight import check_can_act
from offline_rl.policy.saving import Snapshot
from offline_rl.reports.run_report import refresh_report
from offline_rl.runs.resuming import check_resumable
from offline_rl.runs.writer import RunWriter
from offline_rl.training.evaluation_budget import EvaluationBudget
from offline_rl.training.evaluation_scheduler import EvaluationScheduler, choose_measure
from offline_rl.training.format_upgrades import upgraded_state
from offline_rl.training.loop import TrainingLoop
from offline_rl.training.run_evaluators import (
    check_rollouts,
    open_off_policy_evaluator,
    open_rollout_evaluator,
    save_animation,
)
from offline_rl.training.run_folder import RunFolder, initial_record, record_failure
from offline_rl.training.setup import TrainingSetup


@dataclass(frozen=True)
class OpenRun:
    path: AnyPath
    loop: TrainingLoop
    hardware: Hardware
    loaders: dict[str, DataLoader]
    """Each module's loader, for a learner in this process."""
    state: TrainingState | None
    """The checkpoint that it resumes from."""
    needs_ray: bool
    """Whether Ray is still needed, now that the pieces are fitted and resident data is read."""


@contextmanager
def opened_run(
    job: Job,
    out: AnyPath | str | None,
    resume: bool,
    allow: Collection[str],
    name: str | None = None,
    candidate_rows: Array | None = None,
) -> Iterator[OpenRun]:
    """Yields a run that is ready to train. Afterwards its record and report say how the block ended.

    A candidate of `auto` trains on the `candidate_rows` of the dataset's index. It has no report.
    """
    with RunFolder(job, out, resume, name, listed=candidate_rows is None).opened() as folder:
        job, dataset, stack = folder.job, folder.dataset, folder.stack
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(job.training.seed)
        hardware = Hardware.find(job.resources)
        checkpoint = None if folder.existing is None else folder.existing.newest_checkpoint()
        setup = TrainingSetup(job, dataset, allow, hardware, checkpoint, candidate_rows)
        untrained = Snapshot.take(setup.modules, setup.mapping, 0).restore()
        check_can_act(untrained)
        rollout_evaluator, warnings = open_rollout_evaluator(job, dataset, allow, stack)
        check_rollouts(job, untrained, rollout_evaluator)

        record = initial_record(setup.resolved_job(), hardware, dataset, rollout_evaluator, warnings)
        record.modules = _describe_modules(setup)
        state = None if checkpoint is None else TrainingState.load(checkpoint)
        if folder.existing is not None:
            check_resumable(folder.existing.record, record, 0 if state is None else state.progress.updates)
        if state is not None:
            state = upgraded_state(state, setup.trainable_modules)
        learner_spec, loaders = _fit_and_load(setup, hardware, checkpoint, state)
        has_runners = rollout_evaluator is not None and job.evaluation.runners > 0
        needs_ray = hardware.remote or has_runners or any(loader.streams_through_ray for loader in loaders.values())
        fitted = Snapshot.take(setup.modules, setup.mapping, 0)
        off_policy_evaluator = open_off_policy_evaluator(job, setup.holdout, fitted, record, hardware, stack)
        record.ranked_by = choose_measure(job.evaluation.rank_by, rollout_evaluator, off_policy_evaluator)

        run = folder.create_run(record)
        callbacks = CallbackList(job.callbacks) if rollout_evaluator is None else rollout_evaluator.hooks
        budget = EvaluationBudget(job.evaluation.estimates.max_seconds, job.training.updates)
        scheduler = EvaluationScheduler(run, rollout_evaluator, off_policy_evaluator, budget)
        loop = TrainingLoop(job, learner_spec, run, scheduler, callbacks, folder.check_lock)
        try:
            yield OpenRun(run.path, loop, hardware, loaders, state, needs_ray)
            if loop.latest_snapshot is not None:
                save_animation(job, run, loop.latest_snapshot, rollout_evaluator)
        except BaseException as error:
            loop.outlast_checkpoint()
            folder.check_lock()
            record_failure(run, error)
            _save_last_policy(run, loop, error)
            if candidate_rows is None:
                refresh_report(run)
            raise
        run.update(
            status="finished",
            updates_per_second=loop.updates / loop.seconds,
            data_wait_fraction=loop.wait_seconds / loop.seconds,
        )
        if candidate_rows is None:
            refresh_report(run)


def _fit_and_load(
    setup: TrainingSetup, hardware: Hardware, checkpoint: AnyPath | None, state: TrainingState | None
) -> tuple[LearnerSpec, dict[str, DataLoader]]:
    """Remote learners read their own shares, so for them the rows that fitting read are dropped."""
    loaders = setup.fit(checkpoint, state)
    spec = setup.learner_spec(loaders)
    if hardware.remote:
        return spec, {}
    for loader in loaders.values():
        loader.preload()
    return spec, loaders


def _describe_modules(setup: TrainingSetup) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "agents": module.agents,
            "frozen": name not in setup.trainable_modules,
            "engine": setup.trainable_modules[name].data.engine if name in setup.trainable_modules else None,
            "pipelines": [repr(getattr(module.connectors, pipeline)) for pipeline in DEFAULTS],
        }
        for name, module in setup.modules.items()
    }


def _save_last_policy(run: RunWriter, loop: TrainingLoop, error: BaseException) -> None:
    snapshot = loop.last_good_snapshot if isinstance(error, TrainingDiverged) else loop.latest_snapshot
    if snapshot is not None:
        # The weights may be on the GPU whose fault ended the run.
        with suppress(RuntimeError):
            run.save_policy(snapshot)
