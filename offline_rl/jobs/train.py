"""The `train` verb."""

import platform
import traceback
import uuid
from collections.abc import Collection
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from pydantic_core import to_jsonable_python

from offline_rl.algorithms.catalogue import name_of
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.episodes.environments import EnvironmentUnavailable
from offline_rl.errors import InputError, OfflineRLError, TrainingDiverged, warn
from offline_rl.evaluation.runner import EnvRunner
from offline_rl.jobs.assembly import Assembly
from offline_rl.jobs.loop import TrainingLoop
from offline_rl.jobs.progress import progress_bar
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.policy.rehearsal import check_saved_form, rehearse
from offline_rl.policy.saving import Snapshot, load_fitted_state
from offline_rl.references import PermissionNeeded, require_permission
from offline_rl.registry.catalogue import home
from offline_rl.registry.datasets import open_dataset
from offline_rl.reports.report import report
from offline_rl.runs.job import Job
from offline_rl.runs.job_file import load_job
from offline_rl.runs.resuming import check_resumable
from offline_rl.runs.run import Run, RunRecord, claimed
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.ray_session import session_for

_RETURN_QUANTILES = 2000


def train(
    job: Job | Path | str,
    *,
    out: Path | str | None = None,
    resume: bool = False,
    allow: Collection[str] = (),
    progress: bool = True,
) -> Run:
    """Trains a policy and writes the run's folder: `out`, or a new one under the home folder.

    With `resume`, a run in `out` goes on from its newest checkpoint; if there is none yet, it starts. `allow` lists the
    modules that the dataset's environment and any `init` policy may import.
    """
    if resume and out is None:
        raise InputError("To resume, name the run's folder with --out.")
    job = job if isinstance(job, Job) else load_job(job)
    dataset = open_dataset(job.dataset)
    if job.fingerprint not in (None, dataset.fingerprint):
        raise InputError(
            f"The job is pinned to the fingerprint {job.fingerprint}, but {dataset.reference} has "
            f"{dataset.fingerprint}. Name the version that it was made for, or remove `fingerprint`."
        )
    title = name_of(job.algorithm).rpartition(":")[2].rpartition(".")[2]
    folder = _new_folder(dataset, title) if out is None else Path(out).expanduser()

    with ExitStack() as stack:
        earlier = None
        if resume and Run.is_at(folder):
            stack.enter_context(claimed(folder))
            earlier = Run(folder)
        else:
            Run.check_free(folder, resume)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.manual_seed(job.training.seed)
        assembly = Assembly(job, dataset, allow)
        untrained = Snapshot.take(assembly.modules, assembly.mapping, 0).restore()
        rehearse(untrained)
        runner, warnings = _open_runner(job, dataset, allow)
        if runner is not None:
            untrained.check_spaces(stack.enter_context(runner).spaces)

        record = _first_record(assembly, dataset, runner, warnings)
        checkpoint = None if earlier is None else earlier.newest_checkpoint()
        state = None if checkpoint is None else TrainingState.load(checkpoint)
        done = 0 if state is None else state.progress.updates
        if earlier is not None:
            check_resumable(earlier.record, record, done)
        _prepare(assembly, stack, checkpoint, state)

        if earlier is None:
            stack.enter_context(claimed(folder))
            Run.check_free(folder, resume)
        else:
            earlier.rewind(done)
            record = record.model_copy(update={"started": earlier.record.started})
        run = Run.create(folder, record)
        loop = TrainingLoop(job, assembly, run, runner, state)
        try:
            with progress_bar(title, job.training.updates, "updates", progress, done) as advance:
                loop.train(advance)
        except BaseException as error:
            _close_stopped(run, loop, error)
            raise
        rates = {"updates_per_second": loop.updates / loop.seconds, "data_wait_fraction": loop.waited / loop.seconds}
        run.update(status="finished", **rates)
        report(run)
    return run


def _prepare(assembly: Assembly, stack: ExitStack, checkpoint: Path | None, state: TrainingState | None) -> None:
    """Loads the data and fits the pieces. Ray stays up only for data that is streamed."""
    with session_for("ray" if any(own.data.engine == "ray" for own in assembly.trainees.values()) else "local"):
        for name, own in assembly.trainees.items():
            if checkpoint is None or state is None:
                own.prepare()
            else:
                load_fitted_state(assembly.modules[name], name, checkpoint)
                own.data.prepare(own.data.connectors, state.part(name, "targets"))
            if not own.data.resident:
                stack.enter_context(session_for(own.data.engine))
    check_saved_form(assembly.modules, assembly.mapping)


def _new_folder(dataset: Dataset, algorithm: str) -> Path:
    return (
        home()
        / "runs"
        / f"{dataset.name or 'dataset'}-{algorithm}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    )


def _open_runner(job: Job, dataset: Dataset, allow: Collection[str]) -> tuple[EnvRunner | None, list[str]]:
    """The job's own environment must be there. The dataset's is used if it can be."""
    settings, stored = job.evaluation, dataset.manifest.environment
    name = settings.env or (stored.id if stored else None)
    if settings.episodes == 0:
        return None, []
    if name is None:
        if settings.env_args:
            raise InputError("evaluation.env_args are set, but neither the job nor the dataset names an environment.")
        return None, []
    arguments = (stored.args if stored and stored.id == name else {}) | settings.env_args
    try:
        if settings.env is None:
            require_permission(name, allow, f"The dataset {dataset.reference}")
        return EnvRunner(name, arguments, envs=settings.envs, max_steps=settings.max_steps, callbacks=job.callbacks), []
    except (EnvironmentUnavailable, PermissionNeeded) as error:
        if settings.env is not None:
            raise
        warn(message := f"Training without rollouts. {error}")
        return None, [message]


def _first_record(assembly: Assembly, dataset: Dataset, runner: EnvRunner | None, warnings: list[str]) -> RunRecord:
    job, returns = assembly.resolved_job(), np.sort(dataset.returns())
    if runner is not None:
        job["evaluation"] |= {"env": runner.env, "env_args": to_jsonable_python(runner.env_args, fallback=repr)}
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
        job=job,
        dataset=dataset.summary(),
        dataset_returns=returns.tolist(),
        modules=modules,
        software=software | {"python": platform.python_version(), "device": str(assembly.device)},
        warnings=warnings,
    )


def _close_stopped(run: Run, loop: TrainingLoop, error: BaseException) -> None:
    diverged = isinstance(error, TrainingDiverged)
    status = "diverged" if diverged else "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
    run.save_policy(loop.last_good if diverged else loop.newest)
    cause = str(error) if isinstance(error, OfflineRLError) else "".join(traceback.format_exception_only(error)).strip()
    if status == "interrupted":
        cause = f"Training was stopped. To go on, repeat the command with --out {run.path} --resume."
        error.add_note(cause)
    run.update(status=status, error=cause)
    report(run)
