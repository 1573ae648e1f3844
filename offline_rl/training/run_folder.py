"""Finds, checks and locks the folder of a run that is to be trained, and begins and ends its record."""

import platform
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, Self

import numpy as np
from pydantic_core import to_jsonable_python

from offline_rl.algorithms.catalogue import name_of
from offline_rl.config.job import Job
from offline_rl.cures import cure
from offline_rl.errors import InputError, OfflineRLError, TrainingDiverged
from offline_rl.evaluation.limits import check_limits
from offline_rl.evaluation.off_policy.holdout import ids_digest
from offline_rl.evaluation.rollouts.evaluator import RolloutEvaluator
from offline_rl.evaluation.verdict import VerdictTerms
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.fs.remote import RemotePath
from offline_rl.learning.hardware import Hardware
from offline_rl.registry.datasets import open_pinned
from offline_rl.registry.home import storage_folder
from offline_rl.registry.usage_locks import lock_version
from offline_rl.runs.lineage import ancestors_of, own_training_set
from offline_rl.runs.lock import locked
from offline_rl.runs.registration import listed_as_running
from offline_rl.runs.resuming import resumed_record
from offline_rl.runs.run import Run
from offline_rl.runs.run_record import RunRecord
from offline_rl.runs.tensorboard import check_tensorboard
from offline_rl.runs.writer import RunWriter
from offline_rl.secret_redaction import hide_in_document
from offline_rl.storage.dataset import Dataset
from offline_rl.training.format_upgrades import with_stored_defaults
from offline_rl.training.mixed_datasets import mixed_training_sets, open_mix, with_pinned_mix
from offline_rl.training.warm_start import with_pinned_policies

_RETURN_QUANTILES = 2000
_STOPPED = "Training was stopped."


def algorithm_title(job: Job) -> str:
    return name_of(job.algorithm).rpartition(":")[2].rpartition(".")[2]


def _new_folder(dataset: Dataset, algorithm: str) -> AnyPath:
    name = f"{dataset.name or 'dataset'}-{algorithm}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    return storage_folder() / "runs" / name


class RunFolder:
    """Nothing is written until `create_run`, so a job that is refused leaves no trace."""

    check_lock: Callable[[], None]

    def __init__(
        self, job: Job, out: AnyPath | str | None, resume: bool, name: str | None, listed: bool = True
    ) -> None:
        """A run that is not `listed`, as a candidate of `auto` is not, stays out of the registry."""
        self._resume, self._name, self._listed = resume, name, listed
        self._opened_at = time.monotonic()
        self.dataset = dataset = open_pinned(job.dataset, job.fingerprint)
        if job.fingerprint not in (None, dataset.fingerprint):
            raise InputError(
                f"The job is pinned to the fingerprint {job.fingerprint}, but {dataset.reference} has "
                f"{dataset.fingerprint}. Name the version that it was made for, or remove `fingerprint`."
            )
        check_limits(job.limits, dataset.outcomes, dataset.reference)
        self._mixed = open_mix(job, dataset)
        self.job = with_pinned_mix(job, self._mixed)
        self.path = path = _new_folder(dataset, algorithm_title(job)) if out is None else locate(out)
        if isinstance(path, RemotePath) and not path.replaces_atomically:
            raise InputError(
                f"A run cannot be kept in {path.store}, where a stop could empty its files. Pass {cure(out=...)}."
            )
        if job.training.tensorboard:
            check_tensorboard(path)
        self.existing: RunWriter | None = None
        """The run that is resumed."""
        self.stack = ExitStack()

    @contextmanager
    def opened(self) -> Iterator[Self]:
        """Holds the locks. `job` gains what it leaves to a resumed run, and its promoted policies are pinned."""
        with self.stack:
            for dataset in (self.dataset, *(other.dataset for other in self._mixed)):
                self.stack.enter_context(lock_version(dataset.name, dataset.version))
            stored_job = None
            if self._resume and Run.is_at(self.path):
                self.check_lock = self.stack.enter_context(locked(self.path))
                self.existing = RunWriter(self.path)
                self.job, stored_job = with_stored_defaults(self.job, self.existing.record.job)
                self.existing.record.job = stored_job
            else:
                RunWriter.check_free(self.path, self._resume)
            self.job = with_pinned_policies(self.job, stored_job)
            yield self

    def create_run(self, record: RunRecord) -> RunWriter:
        record = record.model_copy(update={"name": self._name, "seconds": time.monotonic() - self._opened_at})
        if self.existing is not None:
            record = resumed_record(self.existing.record, record)
        else:
            self.check_lock = self.stack.enter_context(locked(self.path))
            RunWriter.check_free(self.path, self._resume)
        run = RunWriter.create(self.path, record)
        if self._listed:
            self.stack.enter_context(listed_as_running(run.path))
        return run


def initial_record(
    job: dict[str, Any],
    hardware: Hardware,
    dataset: Dataset,
    rollout_evaluator: RolloutEvaluator | None,
    warnings: list[str],
) -> RunRecord:
    """`job` is the resolved job, as JSON. The record has no modules yet."""
    returns = np.sort(dataset.returns())
    if rollout_evaluator is not None:
        rollouts = rollout_evaluator.rollouts
        job["evaluation"] |= {"env": rollouts.env, "env_args": to_jsonable_python(rollouts.env_args, fallback=repr)}
    if len(returns) > _RETURN_QUANTILES:
        returns = np.quantile(returns, (np.arange(_RETURN_QUANTILES) + 0.5) / _RETURN_QUANTILES)
    software = {name: version(name) for name in ("offline-rl", "torch", "gymnasium", "numpy")}
    episode_ids = ids_digest(dataset)
    return RunRecord(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        nonce=uuid.uuid4().hex[:8],
        job=hide_in_document(job),
        dataset=dataset.summary(),
        dataset_returns=returns.tolist(),
        episode_ids=episode_ids,
        terms=VerdictTerms.of(dataset),
        ancestors=[*mixed_training_sets(job["mix"], own_training_set(job, episode_ids)), *ancestors_of(job)],
        modules={},
        software=software | {"python": platform.python_version(), "device": str(hardware.device)},
        warnings=warnings,
    )


def record_failure(run: RunWriter, error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        # A candidate's run may have left its own advice.
        error.__notes__ = [f"{_STOPPED} To go on, repeat it with {cure(out=str(run.path), resume=True)}."]
        run.update(status="interrupted", error=_STOPPED)
        return
    cause = str(error) if isinstance(error, OfflineRLError) else "".join(traceback.format_exception_only(error)).strip()
    run.update(status="diverged" if isinstance(error, TrainingDiverged) else "failed", error=cause)
