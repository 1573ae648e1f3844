"""The `train` verb."""

import platform
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version

import numpy as np
import torch
from pydantic_core import to_jsonable_python

from offline_rl.algorithms.catalogue import name_of
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.credentials import hide_in_document
from offline_rl.episodes.environments import EnvironmentUnavailable, WrongArguments
from offline_rl.errors import InputError, NotAllowed, OfflineRLError, TrainingDiverged, warn
from offline_rl.estimation.assessor import Assessor
from offline_rl.estimation.settings import EstimateSettings
from offline_rl.estimation.verdict import Terms
from offline_rl.evaluation.animation import animation
from offline_rl.evaluation.callbacks import Hooks
from offline_rl.evaluation.evaluator import Evaluator, Rollouts, open_evaluator
from offline_rl.jobs.assembly import Assembly
from offline_rl.jobs.estimate import discount_for
from offline_rl.jobs.group import Hardware, is_remote
from offline_rl.jobs.judging import Judge, choose_measure
from offline_rl.jobs.judging_time import JudgingTime
from offline_rl.jobs.loop import TrainingLoop
from offline_rl.jobs.progress import progress_bar
from offline_rl.jobs.rank import Workload
from offline_rl.jobs.stopping import interruptible
from offline_rl.jobs.upgrades import upgraded_state, with_stored_defaults
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.loading.offline_data import memory_bytes
from offline_rl.policy.rehearsal import rehearse
from offline_rl.policy.saving import Snapshot
from offline_rl.references import PermissionNeeded, require_permission
from offline_rl.registry.datasets import open_pinned
from offline_rl.registry.home import storage_folder
from offline_rl.registry.usage import note_run, using
from offline_rl.reports.report import refresh_report
from offline_rl.runs.claim import claimed
from offline_rl.runs.holdout import ids_digest
from offline_rl.runs.job import Job
from offline_rl.runs.job_file import load_job
from offline_rl.runs.lineage import ancestors_of, training_sets, without_trained
from offline_rl.runs.resuming import carried_on, check_resumable
from offline_rl.runs.run import ANIMATION, Run, RunRecord
from offline_rl.runs.tensorboard import check_tensorboard
from offline_rl.runs.writer import RunWriter
from offline_rl.storage.atomic import write_atomically
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.paths import AnyPath, locate
from offline_rl.storage.ray_session import session_for
from offline_rl.storage.remote import RemotePath

_RETURN_QUANTILES = 2000


def train(
    job: Job | AnyPath | str,
    *,
    out: AnyPath | str | None = None,
    resume: bool = False,
    allow: Collection[str] = (),
    progress: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Run:
    """Trains a policy and writes the run's folder: `out`, or a new one under the home folder.

    With `resume`, a run in `out` goes on from its newest checkpoint; if there is none yet, it starts. `allow` lists the
    modules that the dataset's environment and any `init` policy may import. `on_progress` is often given the updates
    done and the updates in all.
    """
    if resume and out is None:
        raise InputError("To resume, name the run's folder with --out.")
    job = job if isinstance(job, Job) else load_job(job)
    if job.sweep is not None:
        raise InputError("This job has a `sweep`, so it is many runs. Use offline_rl.sweep.")
    with interruptible(), opened_run(job, out, resume, allow) as opened:
        show = partial(progress_bar, _title(job), job.training.updates, "updates", progress, tell=on_progress)
        opened.loop.train(opened.hardware, opened.state, show)
    return Run(opened.path)


@dataclass(frozen=True)
class OpenRun:
    path: AnyPath
    loop: TrainingLoop
    hardware: Hardware
    state: TrainingState | None
    """What it goes on from."""


def _title(job: Job) -> str:
    return name_of(job.algorithm).rpartition(":")[2].rpartition(".")[2]


@contextmanager
def opened_run(job: Job, out: AnyPath | str | None, resume: bool, allow: Collection[str]) -> Iterator[OpenRun]:
    """A run that is ready to be trained in the block. Its record and report then say how the block ended."""
    dataset = open_pinned(job.dataset, job.fingerprint)
    if job.fingerprint not in (None, dataset.fingerprint):
        raise InputError(
            f"The job is pinned to the fingerprint {job.fingerprint}, but {dataset.reference} has "
            f"{dataset.fingerprint}. Name the version that it was made for, or remove `fingerprint`."
        )
    folder = _new_folder(dataset, _title(job)) if out is None else locate(out)
    if isinstance(folder, RemotePath) and not folder.replaces_atomically:
        raise InputError(f"A run cannot be kept in {folder.store}, where a stop could empty its files. Pass --out.")
    if job.training.tensorboard:
        check_tensorboard(folder)

    with ExitStack() as stack:
        stack.enter_context(using(dataset.name, dataset.version))
        earlier = None
        if resume and Run.is_at(folder):
            check_claim = stack.enter_context(claimed(folder))
            earlier = RunWriter(folder)
            job, earlier.record.job = with_stored_defaults(job, earlier.record.job)
        else:
            RunWriter.check_free(folder, resume)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(job.training.seed)
        stack.enter_context(session_for("ray" if is_remote(job.resources) else "local"))
        hardware = Hardware.find(job.resources)
        checkpoint = None if earlier is None else earlier.newest_checkpoint()
        assembly = Assembly(job, dataset, allow, hardware, checkpoint)
        untrained = Snapshot.take(assembly.modules, assembly.mapping, 0).restore()
        rehearse(untrained)
        evaluator, warnings = _open_evaluator(job, dataset, allow, stack)
        if evaluator is not None:
            untrained.check_spaces(evaluator.spaces)
        if job.evaluation.animate:
            if evaluator is None:
                raise InputError("evaluation.animate needs rollouts, and this job has none.")
            animation(untrained, evaluator.rollouts, steps=1)

        record = _first_record(assembly, hardware, dataset, evaluator, warnings)
        state = None if checkpoint is None else TrainingState.load(checkpoint)
        if earlier is not None:
            check_resumable(earlier.record, record, 0 if state is None else state.progress.updates)
        if state is not None:
            state = upgraded_state(state, assembly.trainees)
        work = _prepared(assembly, hardware, stack, checkpoint, state)
        if assembly.holdout is not None:
            stack.enter_context(using(assembly.holdout.dataset.name, assembly.holdout.dataset.version))
        assessor = _open_assessor(job, assembly, record)
        record.ranked_by = choose_measure(job.evaluation.rank_by, evaluator, assessor)

        if earlier is None:
            check_claim = stack.enter_context(claimed(folder))
            RunWriter.check_free(folder, resume)
        else:
            record = carried_on(earlier.record, record)
        run = RunWriter.create(folder, record)
        note_run(dataset.name, dataset.version, run.path)
        hooks = Hooks(job.callbacks) if evaluator is None else evaluator.hooks
        time = JudgingTime(job.evaluation.estimates.max_seconds, job.training.updates)
        loop = TrainingLoop(job, work, run, Judge(run, evaluator, assessor, time), hooks, check_claim)
        try:
            yield OpenRun(run.path, loop, hardware, state)
            if job.evaluation.animate and evaluator is not None and loop.newest is not None:
                write_atomically(run.path / ANIMATION, animation(loop.newest.restore(), evaluator.rollouts))
        except BaseException as error:
            check_claim()
            _close_stopped(run, loop, error)
            raise
        rates = {"updates_per_second": loop.updates / loop.seconds, "data_wait_fraction": loop.waited / loop.seconds}
        run.update(status="finished", **rates)
        refresh_report(run)


def _prepared(
    assembly: Assembly, hardware: Hardware, stack: ExitStack, checkpoint: AnyPath | None, state: TrainingState | None
) -> Workload:
    """For a learner in this process, Ray stays up only if its data is streamed."""
    data = [trainee.data for trainee in assembly.trainees.values()]
    with session_for("ray" if any(own.engine == "ray" for own in data) else "local"):
        work = assembly.workload(checkpoint, state)
        for own in () if hardware.remote else data:
            own.prepare()
            stack.enter_context(session_for("local" if own.resident else own.engine))
    return work


def _open_assessor(job: Job, assembly: Assembly, record: RunRecord) -> Assessor | None:
    settings = job.evaluation.estimates
    if assembly.holdout is None:
        if settings != EstimateSettings():
            warn("evaluation.estimates will apply only to `evaluate --dataset`, since the job has no holdout.")
        return None
    policy = Snapshot.take(assembly.modules, assembly.mapping, 0).restore()
    discount = discount_for(settings, job.algorithm.model_dump().get("discount"))
    memory = memory_bytes(job.resources.memory)
    evidence = without_trained(assembly.holdout, policy, training_sets(record), memory)
    evidence = replace(evidence, running=record.terms.measure == "reward_per_step")
    return Assessor(policy, evidence, settings, discount, memory)


def _new_folder(dataset: Dataset, algorithm: str) -> AnyPath:
    return (
        storage_folder()
        / "runs"
        / f"{dataset.name or 'dataset'}-{algorithm}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    )


def _open_evaluator(
    job: Job, dataset: Dataset, allow: Collection[str], stack: ExitStack
) -> tuple[Evaluator | None, list[str]]:
    """The job's own environment must be there. The dataset's is used if it can be."""
    settings, stored = job.evaluation, dataset.manifest.environment
    name = settings.env or (stored.id if stored else None)
    if settings.episodes == 0:
        return None, []
    if name is None:
        for key in (key for key in ("env_args", "runners") if getattr(settings, key)):
            raise InputError(f"evaluation.{key} are set, but neither the job nor the dataset names an environment.")
        return None, []
    arguments = (stored.args if stored and stored.id == name else {}) | settings.env_args
    try:
        if settings.env is None:
            require_permission(name, allow, f"The dataset {dataset.reference}")
        rollouts = Rollouts(name, arguments, settings.envs, settings.max_steps, settings.episodes, settings.seed)
        return stack.enter_context(open_evaluator(rollouts, settings.runners, job.callbacks)), []
    except (EnvironmentUnavailable, PermissionNeeded, NotAllowed) as error:
        if settings.env is not None or (settings.env_args and isinstance(error, WrongArguments)):
            raise
        warn(message := f"Training without rollouts. {error}")
        return None, [message]


def _first_record(
    assembly: Assembly, hardware: Hardware, dataset: Dataset, evaluator: Evaluator | None, warnings: list[str]
) -> RunRecord:
    job, returns = assembly.resolved_job(), np.sort(dataset.returns())
    if evaluator is not None:
        rollouts = evaluator.rollouts
        job["evaluation"] |= {"env": rollouts.env, "env_args": to_jsonable_python(rollouts.env_args, fallback=repr)}
    if len(returns) > _RETURN_QUANTILES:
        returns = np.quantile(returns, (np.arange(_RETURN_QUANTILES) + 0.5) / _RETURN_QUANTILES)
    modules = {
        name: {
            "agents": module.agents,
            "frozen": name not in assembly.trainees,
            "engine": assembly.trainees[name].data.engine if name in assembly.trainees else None,
            "pipelines": [repr(getattr(module.connectors, pipeline)) for pipeline in DEFAULTS],
        }
        for name, module in assembly.modules.items()
    }
    software = {name: version(name) for name in ("offline-rl", "torch", "gymnasium", "numpy")}
    return RunRecord(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        job=hide_in_document(job),
        dataset=dataset.summary(),
        dataset_returns=returns.tolist(),
        episode_ids=ids_digest(dataset),
        terms=Terms.of(dataset),
        ancestors=ancestors_of(job),
        modules=modules,
        software=software | {"python": platform.python_version(), "device": str(hardware.device)},
        warnings=warnings,
    )


def _close_stopped(run: RunWriter, loop: TrainingLoop, error: BaseException) -> None:
    diverged = isinstance(error, TrainingDiverged)
    status = "diverged" if diverged else "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    if (snapshot := loop.last_good if diverged else loop.newest) is not None:
        run.save_policy(snapshot)
    cause = str(error) if isinstance(error, OfflineRLError) else "".join(traceback.format_exception_only(error)).strip()
    if status == "interrupted":
        cause = f"Training was stopped. To go on, repeat the command with --out {run.path} --resume."
        error.add_note(cause)
    run.update(status=status, error=cause)
    refresh_report(run)
