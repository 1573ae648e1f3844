"""Trains a sweep's trials, remembers which have finished, and ranks them in one report."""

import hashlib
import json
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from offline_rl.config.job import Job
from offline_rl.errors import InputError, OfflineRLError
from offline_rl.evaluation.off_policy.settings import EstimateSettings, discount_for
from offline_rl.fs.paths import AnyPath, entries, locate
from offline_rl.progress import ProgressBar
from offline_rl.registry.datasets import open_dataset
from offline_rl.registry.home import storage_folder
from offline_rl.reports.comparison import comparison
from offline_rl.reports.run_report import refresh_report
from offline_rl.runs.lock import LOCK_FILE, locked
from offline_rl.runs.registration import listed_as_running
from offline_rl.runs.run import Run
from offline_rl.runs.sweep_record import SweepRecord
from offline_rl.training.format_upgrades import as_format_1
from offline_rl.training.mixed_datasets import open_mix, with_pinned_mix
from offline_rl.training.seed_group_loop import train_together
from offline_rl.training.seed_groups import SeedGroup, needs_no_ray, seed_groups
from offline_rl.training.stop_signals import interruptible
from offline_rl.training.trainers import trainer_for
from offline_rl.training.warm_start import with_pinned_policies

TrialErrors = dict[str, str]
"""Error messages, by trial name."""


@dataclass(frozen=True)
class Sweep:
    """What came of a sweep's trials."""

    path: AnyPath
    runs: list[Run]
    """The finished trials, in the grid's order."""
    skipped: list[str]
    """The names of those that had finished before."""
    failed: dict[str, str]
    """Why each of the others did not finish."""

    def summary(self) -> dict[str, Any]:
        """What `train --json` prints for a sweep."""
        return {
            "sweep": str(self.path),
            "runs": [run.summary() for run in self.runs],
            "skipped": self.skipped,
            "failed": self.failed,
            "comparison": comparison(self.runs),
            "report": str(self.path / "report.html") if self.runs else None,
        }


def run_sweep(
    job: Job,
    sweep_name: str | None,
    out: AnyPath | str | None,
    allow: Collection[str],
    progress: bool,
    on_progress: Callable[[int, int], None] | None,
) -> Sweep:
    jobs = _made_comparable(job.trials())
    digests = {name: _digest(trial.model_dump(mode="json", fallback=repr)) for name, trial in jobs.items()}
    base_job = with_pinned_policies(job, None).model_copy(
        update={"sweep": None, "dataset": next(iter(jobs.values())).dataset}
    )
    folder = (
        storage_folder() / "runs" / f"sweep-{_digest(as_format_1(base_job))[:10]}" if out is None else locate(out)
    ).resolve()
    is_sweep = SweepRecord.is_at(folder)
    if not is_sweep and (folder.is_file() or any(entry.name != LOCK_FILE for entry in entries(folder))):
        raise InputError(f"{folder} already exists, and is neither empty nor a sweep's. Choose another place.")

    with locked(folder), _recorded(folder, sweep_name, base_job.dataset) as record:
        failed = {}
        skipped = [
            name
            for name, trial in jobs.items()
            if record.finished.get(name) in (digests[name], _digest(as_format_1(trial))) and Run.is_at(folder / name)
        ]
        waiting = {name: trial for name, trial in jobs.items() if name not in skipped}
        with (
            ProgressBar("sweep", False, len(jobs), "trials", len(skipped), on_progress) as bar,
            _trial_outcomes(job, waiting, folder, allow) as outcomes,
        ):
            bar.advance(len(skipped))
            for done, (name, error_text) in enumerate(outcomes, len(skipped) + 1):
                if error_text is None:
                    record.finished[name] = digests[name]
                    record.write(folder)
                else:
                    failed[name] = error_text
                bar.advance(done)
                if progress:
                    print(f"sweep: {done}/{len(jobs)} trials, {name} {error_text or 'finished'}", file=sys.stderr)
        notes = [f"The trial {name} {error_text}" for name, error_text in failed.items()]
        record.error = "\n".join(notes) or None
        runs = [Run(folder / name) for name in jobs if name not in failed]
        if runs:
            refresh_report(*runs, out=folder / "report.html", notes=notes)
    return Sweep(folder, runs, skipped, failed)


@contextmanager
def _recorded(folder: AnyPath, name: str | None, dataset: str) -> Iterator[SweepRecord]:
    """Yields the sweep's record, and afterwards notes how the block ended."""
    record = SweepRecord.read(folder) if SweepRecord.is_at(folder) else SweepRecord()
    record.name, record.dataset, record.status, record.error = name or record.name, dataset, "running", None
    record.started = record.started or datetime.now(UTC).isoformat(timespec="seconds")
    record.write(folder)
    started = time.monotonic()
    with listed_as_running(folder):
        try:
            yield record
            record.status = "failed" if record.error else "finished"
        except KeyboardInterrupt:
            record.status = "interrupted"
            raise
        except Exception as error:
            record.status, record.error = "failed", f"The sweep {_describe_error(error)}"
            raise
        finally:
            record.seconds = (record.seconds or 0) + time.monotonic() - started
            record.write(folder)


def _made_comparable(jobs: Mapping[str, Job]) -> dict[str, Job]:
    """Pins each trial's dataset and policy versions. If their discounts differ, all estimates use the largest."""
    discounts = {discount_for(EstimateSettings(), job.algorithm.model_dump().get("discount")) for job in jobs.values()}
    pinned = {}
    for name, job in jobs.items():
        evaluation = job.evaluation
        if isinstance(evaluation.holdout, str):
            evaluation = evaluation.model_copy(update={"holdout": open_dataset(evaluation.holdout).reference})
        if len(discounts) > 1 and evaluation.holdout is not None and evaluation.estimates.discount is None:
            estimates = evaluation.estimates.model_copy(update={"discount": max(discounts)})
            evaluation = evaluation.model_copy(update={"estimates": estimates})
        dataset = open_dataset(job.dataset)
        pinned[name] = with_pinned_policies(with_pinned_mix(job, open_mix(job, dataset)), None).model_copy(
            update={"dataset": dataset.reference, "evaluation": evaluation}
        )
    return pinned


def _digest(job: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()


@contextmanager
def _trial_outcomes(
    job: Job, waiting: Mapping[str, Job], folder: AnyPath, allow: Collection[str]
) -> Iterator[Iterator[tuple[str, str | None]]]:
    """Each trial's name as it ends, with its error message or None. Leaving the block stops those under way."""
    assert job.sweep is not None
    groups = seed_groups(waiting, job.sweep)
    trainers = {name: partial(_train_group, group, folder, allow) for name, group in groups.items()}
    if job.sweep.at_once != 1 and trainers and not needs_no_ray(list(groups.values())):
        from offline_rl.training.parallel_trials import run_in_parallel

        with closing(run_in_parallel(trainers, waiting, job.sweep, folder)) as results:
            yield _by_trial(results, groups)
    else:
        yield _by_trial(trainers.items(), groups)


def _by_trial(
    results: Iterable[tuple[str, Callable[[], TrialErrors]]], groups: Mapping[str, SeedGroup]
) -> Iterator[tuple[str, str | None]]:
    for name, get_result in results:
        try:
            errors = get_result()
        except Exception as error:
            errors = dict.fromkeys(groups[name], _describe_error(error))
        yield from ((trial, errors.get(trial)) for trial in groups[name])


def _train_group(jobs: Mapping[str, Job], folder: AnyPath, allow: Collection[str]) -> TrialErrors:
    if len(jobs) > 1:
        return {name: _describe_error(error) for name, error in train_together(jobs, folder, allow).items()}
    ((name, job),) = jobs.items()
    # In a Ray task, no verb has set up the signal handlers.
    with interruptible():
        trainer_for(job)(job, folder / name, resume=True, allow=allow)
    return {}


def _describe_error(error: Exception) -> str:
    return f"failed: {error if isinstance(error, OfflineRLError) else repr(error)}"
