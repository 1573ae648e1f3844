"""Maps run ids and trial names to their folders."""

from pathlib import Path
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.exceptions import Conflict
from offline_rl_api.jobs import store


def new_location(run_id: str) -> str:
    """Where a new run is stored. A path inside the home folder is made relative, so that the home can be moved."""
    folder = hosting.storage_folder() / "runs" / run_id
    home = hosting.home_folder()
    return str(folder.relative_to(home) if isinstance(folder, Path) and folder.is_relative_to(home) else folder)


def run_folder(location: str) -> Any:
    return hosting.locate(location) if "://" in location else hosting.home_folder() / location


def find_run(run_id: str) -> store.StoredJob:
    job = store.find(run_id)
    if job.kind != "train":
        raise orl.NotFound(f"{run_id} is a job, but not a run.")
    return job


def location_of(job: store.StoredJob, trial: str | None, whole_sweep: bool = False) -> str:
    """The stored location of a run, or of one trial of a sweep."""
    location = str(job.work["folder"])
    trials = job.work["trials"]
    if trial is None and trials and not whole_sweep:
        raise orl.InputError(f"{job.id} is a sweep. Name one of its trials, such as {trials[0]!r}.")
    if trial is not None and trial not in trials:
        raise orl.NotFound(f"The run {job.id} has no trial {trial!r}.")
    return location if trial is None else str(hosting.locate(location) / trial)


def policy_location(job: store.StoredJob, trial: str | None) -> str:
    """Like `location_of`, but refuses a run that has ended without a policy."""
    location = location_of(job, trial)
    if not job.is_active and not (run_folder(location) / "policy" / "policy.json").is_file():
        raise Conflict(f"The run {job.id} has no policy. Its status is {job.status}.")
    return location


def folder_of(run_id: str, trial: str | None, whole_sweep: bool = False) -> Any:
    return run_folder(location_of(find_run(run_id), trial, whole_sweep))
