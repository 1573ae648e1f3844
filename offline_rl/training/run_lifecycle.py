"""Opens a run for training: checks the job, fits it, locks the folder, and records how training ended."""

import platform
import traceback
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version

import numpy as np
import torch
from pydantic_core import to_jsonable_python

from offline_rl.algorithms.catalogue import name_of
from offline_rl.code_references import PermissionNeeded, require_permission
from offline_rl.config.job import Job
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.episodes.environments import EnvironmentUnavailable, WrongArguments
from offline_rl.errors import InputError, NotAllowed, OfflineRLError, TrainingDiverged, warn
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.holdout import ids_digest
from offline_rl.evaluation.off_policy.settings import EstimateSettings, discount_for
from offline_rl.evaluation.rollouts.animation import animation
from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.evaluation.rollouts.evaluator import RolloutEvaluator, open_evaluator
from offline_rl.evaluation.rollouts.rollout_spec import RolloutSpec
from offline_rl.evaluation.verdict import VerdictTerms
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.fs.remote import RemotePath
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.hardware import Hardware
from offline_rl.learning.worker import LearnerSpec
from offline_rl.loading.data_loader import DataLoader
from offline_rl.policy.preflight import check_can_act
from offline_rl.policy.saving import Snapshot
from offline_rl.registry.datasets import open_pinned
from offline_rl.registry.home import storage_folder
from offline_rl.registry.usage_locks import lock_version, record_run
from offline_rl.reports.run_report import refresh_report
from offline_rl.runs.lineage import ancestors_of, exclude_trained_episodes, training_sets
from offline_rl.runs.lock import locked
from offline_rl.runs.resuming import check_resumable, resumed_record
from offline_rl.runs.run import ANIMATION_FILE, Run
from offline_rl.runs.run_record import RunRecord
from offline_rl.runs.tensorboard import check_tensorboard
from offline_rl.runs.writer import RunWriter
from offline_rl.secret_redaction import hide_in_document
from offline_rl.settings_base import memory_bytes
from offline_rl.storage.dataset import Dataset
from offline_rl.training.evaluation_budget import EvaluationBudget
from offline_rl.training.evaluation_scheduler import EvaluationScheduler, choose_measure
from offline_rl.training.format_upgrades import upgraded_state, with_stored_defaults
from offline_rl.training.loop import TrainingLoop
from offline_rl.training.setup import TrainingSetup
from offline_rl.training.warm_start import with_pinned_policies

_RETURN_QUANTILES = 2000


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


def algorithm_title(job: Job) -> str:
    return name_of(job.algorithm).rpartition(":")[2].rpartition(".")[2]


@contextmanager
def opened_run(job: Job, out: AnyPath | str | None, resume: bool, allow: Collection[str]) -> Iterator[OpenRun]:
    """Yields a run that is ready to train. Afterwards its record and report say how the block ended."""
    dataset = open_pinned(job.dataset, job.fingerprint)
    if job.fingerprint not in (None, dataset.fingerprint):
        raise InputError(
            f"The job is pinned to the fingerprint {job.fingerprint}, but {dataset.reference} has "
            f"{dataset.fingerprint}. Name the version that it was made for, or remove `fingerprint`."
        )
    folder = _new_folder(dataset, algorithm_title(job)) if out is None else locate(out)
    if isinstance(folder, RemotePath) and not folder.replaces_atomically:
        raise InputError(f"A run cannot be kept in {folder.store}, where a stop could empty its files. Pass --out.")
    if job.training.tensorboard:
        check_tensorboard(folder)

    with ExitStack() as stack:
        stack.enter_context(lock_version(dataset.name, dataset.version))
        existing_run = None
        if resume and Run.is_at(folder):
            check_lock = stack.enter_context(locked(folder))
            existing_run = RunWriter(folder)
            job, existing_run.record.job = with_stored_defaults(job, existing_run.record.job)
        else:
            RunWriter.check_free(folder, resume)
        job = with_pinned_policies(job, None if existing_run is None else existing_run.record.job)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(job.training.seed)
        hardware = Hardware.find(job.resources)
        checkpoint = None if existing_run is None else existing_run.newest_checkpoint()
        setup = TrainingSetup(job, dataset, allow, hardware, checkpoint)
        untrained = Snapshot.take(setup.modules, setup.mapping, 0).restore()
        check_can_act(untrained)
        rollout_evaluator, warnings = _open_rollout_evaluator(job, dataset, allow, stack)
        if rollout_evaluator is not None:
            untrained.check_spaces(rollout_evaluator.spaces)
        if job.evaluation.animate:
            if rollout_evaluator is None:
                raise InputError("evaluation.animate needs rollouts, and this job has none.")
            animation(untrained, rollout_evaluator.rollouts, steps=1)

        record = _initial_record(setup, hardware, dataset, rollout_evaluator, warnings)
        state = None if checkpoint is None else TrainingState.load(checkpoint)
        if existing_run is not None:
            check_resumable(existing_run.record, record, 0 if state is None else state.progress.updates)
        if state is not None:
            state = upgraded_state(state, setup.trainable_modules)
        learner_spec, loaders = _fit_and_load(setup, hardware, checkpoint, state)
        has_runners = rollout_evaluator is not None and job.evaluation.runners > 0
        needs_ray = hardware.remote or has_runners or any(loader.streams_through_ray for loader in loaders.values())
        if setup.holdout is not None:
            stack.enter_context(lock_version(setup.holdout.dataset.name, setup.holdout.dataset.version))
        off_policy_evaluator = _open_off_policy_evaluator(job, setup, record, hardware.local_device)
        record.ranked_by = choose_measure(job.evaluation.rank_by, rollout_evaluator, off_policy_evaluator)

        if existing_run is None:
            check_lock = stack.enter_context(locked(folder))
            RunWriter.check_free(folder, resume)
        else:
            record = resumed_record(existing_run.record, record)
        run = RunWriter.create(folder, record)
        record_run(dataset.name, dataset.version, run.path)
        callbacks = CallbackList(job.callbacks) if rollout_evaluator is None else rollout_evaluator.hooks
        budget = EvaluationBudget(job.evaluation.estimates.max_seconds, job.training.updates)
        scheduler = EvaluationScheduler(run, rollout_evaluator, off_policy_evaluator, budget)
        loop = TrainingLoop(job, learner_spec, run, scheduler, callbacks, check_lock)
        try:
            yield OpenRun(run.path, loop, hardware, loaders, state, needs_ray)
            if job.evaluation.animate and rollout_evaluator is not None and loop.latest_snapshot is not None:
                gif = animation(loop.latest_snapshot.restore(), rollout_evaluator.rollouts)
                write_atomically(run.path / ANIMATION_FILE, gif)
        except BaseException as error:
            loop.outlast_checkpoint()
            check_lock()
            _record_failure(run, loop, error)
            raise
        run.update(
            status="finished",
            updates_per_second=loop.updates / loop.seconds,
            data_wait_fraction=loop.wait_seconds / loop.seconds,
        )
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


def _open_off_policy_evaluator(
    job: Job, setup: TrainingSetup, record: RunRecord, device: torch.device
) -> OffPolicyEvaluator | None:
    settings = job.evaluation.estimates
    if setup.holdout is None:
        if settings != EstimateSettings():
            warn("evaluation.estimates will apply only to `evaluate --dataset`, since the job has no holdout.")
        return None
    policy = Snapshot.take(setup.modules, setup.mapping, 0).restore()
    discount = discount_for(settings, job.algorithm.model_dump().get("discount"))
    memory = memory_bytes(job.resources.memory)
    holdout = exclude_trained_episodes(setup.holdout, policy, training_sets(record), memory)
    holdout = replace(holdout, running=record.terms.measure == "reward_per_step")
    return OffPolicyEvaluator(policy, holdout, settings, discount, memory, device)


def _new_folder(dataset: Dataset, algorithm: str) -> AnyPath:
    name = f"{dataset.name or 'dataset'}-{algorithm}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    return storage_folder() / "runs" / name


def _open_rollout_evaluator(
    job: Job, dataset: Dataset, allow: Collection[str], stack: ExitStack
) -> tuple[RolloutEvaluator | None, list[str]]:
    """The evaluator, if there are rollouts, and warnings for the run's record.

    An environment that the job names must be available. The dataset's is skipped with a warning if it is not.
    """
    settings = job.evaluation
    dataset_env = dataset.manifest.environment
    env_id = settings.env or (dataset_env.id if dataset_env else None)
    if settings.episodes == 0:
        return None, []
    if env_id is None:
        for key in ("env_args", "runners"):
            if getattr(settings, key):
                raise InputError(f"evaluation.{key} are set, but neither the job nor the dataset names an environment.")
        return None, []
    arguments = (dataset_env.args if dataset_env and dataset_env.id == env_id else {}) | settings.env_args
    try:
        if settings.env is None:
            require_permission(env_id, allow, f"The dataset {dataset.reference}")
        rollouts = RolloutSpec(env_id, arguments, settings.envs, settings.max_steps, settings.episodes, settings.seed)
        return stack.enter_context(open_evaluator(rollouts, settings.runners, job.callbacks)), []
    except (EnvironmentUnavailable, PermissionNeeded, NotAllowed) as error:
        if settings.env is not None or (settings.env_args and isinstance(error, WrongArguments)):
            raise
        message = f"Training without rollouts. {error}"
        warn(message)
        return None, [message]


def _initial_record(
    setup: TrainingSetup,
    hardware: Hardware,
    dataset: Dataset,
    rollout_evaluator: RolloutEvaluator | None,
    warnings: list[str],
) -> RunRecord:
    job = setup.resolved_job()
    returns = np.sort(dataset.returns())
    if rollout_evaluator is not None:
        rollouts = rollout_evaluator.rollouts
        job["evaluation"] |= {"env": rollouts.env, "env_args": to_jsonable_python(rollouts.env_args, fallback=repr)}
    if len(returns) > _RETURN_QUANTILES:
        returns = np.quantile(returns, (np.arange(_RETURN_QUANTILES) + 0.5) / _RETURN_QUANTILES)
    modules = {
        name: {
            "agents": module.agents,
            "frozen": name not in setup.trainable_modules,
            "engine": setup.trainable_modules[name].data.engine if name in setup.trainable_modules else None,
            "pipelines": [repr(getattr(module.connectors, pipeline)) for pipeline in DEFAULTS],
        }
        for name, module in setup.modules.items()
    }
    software = {name: version(name) for name in ("offline-rl", "torch", "gymnasium", "numpy")}
    return RunRecord(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        job=hide_in_document(job),
        dataset=dataset.summary(),
        dataset_returns=returns.tolist(),
        episode_ids=ids_digest(dataset),
        terms=VerdictTerms.of(dataset),
        ancestors=ancestors_of(job),
        modules=modules,
        software=software | {"python": platform.python_version(), "device": str(hardware.device)},
        warnings=warnings,
    )


def _record_failure(run: RunWriter, loop: TrainingLoop, error: BaseException) -> None:
    diverged = isinstance(error, TrainingDiverged)
    status = "diverged" if diverged else "failed"
    if isinstance(error, KeyboardInterrupt):
        status = "interrupted"
    cause = str(error) if isinstance(error, OfflineRLError) else "".join(traceback.format_exception_only(error)).strip()
    if status == "interrupted":
        cause = f"Training was stopped. To go on, repeat the command with --out {run.path} --resume."
        error.add_note(cause)
    run.update(status=status, error=cause)
    snapshot = loop.last_good_snapshot if diverged else loop.latest_snapshot
    if snapshot is not None:
        # The weights may be on the GPU whose fault ended the run.
        with suppress(RuntimeError):
            run.save_policy(snapshot)
    refresh_report(run)
