"""Trains a sweep's trials, remembers which have finished, and ranks them in one report."""

import hashlib
import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from offline_rl.config.job import Job
from offline_rl.errors import InputError, OfflineRLError
from offline_rl.evaluation.off_policy.settings import EstimateSettings, discount_for
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath, entries, locate
from offline_rl.fs.versioned_json import versioned_json
from offline_rl.registry.datasets import open_dataset
from offline_rl.registry.home import storage_folder
from offline_rl.reports.comparison import comparison
from offline_rl.reports.run_report import refresh_report
from offline_rl.runs.lock import LOCK, locked
from offline_rl.runs.run import Run
from offline_rl.training.format_upgrades import as_format_1
from offline_rl.training.seed_group_loop import train_together
from offline_rl.training.seed_groups import needs_no_ray, seed_groups
from offline_rl.training.single_run import train_run
from offline_rl.training.stop_signals import interruptible

FORMAT_VERSION = 1
_RECORD = "sweep.json"

Problems = dict[str, str]
"""What went wrong, by the names of trials."""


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
    out: AnyPath | str | None,
    allow: Collection[str],
    progress: bool,
    on_progress: Callable[[int, int], None] | None,
) -> Sweep:
    jobs = _comparable(job.trials())
    digests = {name: _digest(trial.model_dump(mode="json", fallback=repr)) for name, trial in jobs.items()}
    unswept = job.model_copy(update={"sweep": None, "dataset": next(iter(jobs.values())).dataset})
    folder = (
        storage_folder() / "runs" / f"sweep-{_digest(as_format_1(unswept))[:10]}" if out is None else locate(out)
    ).resolve()
    if not (folder / _RECORD).is_file() and (folder.is_file() or any(own.name != LOCK for own in entries(folder))):
        raise InputError(f"{folder} already exists, and is neither empty nor a sweep's. Choose another place.")

    with locked(folder):
        finished, failed = _finished_in(folder), {}
        skipped = [
            name
            for name, trial in jobs.items()
            if finished.get(name) in (digests[name], _digest(as_format_1(trial))) and Run.is_at(folder / name)
        ]
        waiting = {name: own for name, own in jobs.items() if name not in skipped}
        _record(folder, finished)
        tell = on_progress or (lambda *_: None)
        tell(len(skipped), len(jobs))
        for done, (name, problem) in enumerate(_train_all(job, waiting, folder, allow), len(skipped) + 1):
            if problem is None:
                _record(folder, finished := finished | {name: digests[name]})
            else:
                failed[name] = problem
            tell(done, len(jobs))
            if progress:
                print(f"sweep: {done}/{len(jobs)} trials, {name} {problem or 'finished'}", file=sys.stderr)
        runs = [Run(folder / name) for name in jobs if name not in failed]
        if runs:
            notes = [f"The trial {name} {problem}" for name, problem in failed.items()]
            refresh_report(*runs, out=folder / "report.html", notes=notes)
    return Sweep(folder, runs, skipped, failed)


def _comparable(jobs: Mapping[str, Job]) -> dict[str, Job]:
    """Pinned to their datasets' versions. Where algorithms differ in their discount, estimates take the largest."""
    discounts = {discount_for(EstimateSettings(), own.algorithm.model_dump().get("discount")) for own in jobs.values()}
    pinned = {}
    for name, job in jobs.items():
        evaluation = job.evaluation
        if isinstance(evaluation.holdout, str):
            evaluation = evaluation.model_copy(update={"holdout": open_dataset(evaluation.holdout).reference})
        if len(discounts) > 1 and evaluation.holdout is not None and evaluation.estimates.discount is None:
            estimates = evaluation.estimates.model_copy(update={"discount": max(discounts)})
            evaluation = evaluation.model_copy(update={"estimates": estimates})
        pinned[name] = job.model_copy(update={"dataset": open_dataset(job.dataset).reference, "evaluation": evaluation})
    return pinned


def _digest(job: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()


def _finished_in(folder: AnyPath) -> dict[str, str]:
    """The digest of each finished trial's job."""
    if not (folder / _RECORD).is_file():
        return {}
    with versioned_json(folder / _RECORD, FORMAT_VERSION) as document:
        return dict(document["finished"])


def _record(folder: AnyPath, finished: Mapping[str, str]) -> None:
    write_atomically(folder / _RECORD, json.dumps({"format_version": FORMAT_VERSION, "finished": finished}, indent=1))


def _train_all(
    job: Job, waiting: Mapping[str, Job], folder: AnyPath, allow: Collection[str]
) -> Iterator[tuple[str, str | None]]:
    """Each trial's name as it ends, and what went wrong."""
    assert job.sweep is not None
    groups = seed_groups(waiting, job.sweep)
    work = {name: partial(_train_group, group, folder, allow) for name, group in groups.items()}
    ended: Iterator[tuple[str, Callable[[], Problems]]] = iter(work.items())
    if job.sweep.at_once != 1 and work and not needs_no_ray(list(groups.values())):
        from offline_rl.training.parallel_trials import run_in_parallel

        ended = run_in_parallel(work, waiting, job.sweep, folder)
    for name, result in ended:
        try:
            problems = result()
        except Exception as error:
            problems = dict.fromkeys(groups[name], _problem(error))
        yield from ((trial, problems.get(trial)) for trial in groups[name])


def _train_group(jobs: Mapping[str, Job], folder: AnyPath, allow: Collection[str]) -> Problems:
    if len(jobs) > 1:
        return {name: _problem(error) for name, error in train_together(jobs, folder, allow).items()}
    ((name, job),) = jobs.items()
    # In a Ray task, no verb has set up the signal handlers.
    with interruptible():
        train_run(job, folder / name, resume=True, allow=allow)
    return {}


def _problem(error: Exception) -> str:
    return f"failed: {error if isinstance(error, OfflineRLError) else repr(error)}"
