"""Where a job's run lies."""

from pathlib import Path
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.exceptions import Conflict
from offline_rl_api.jobs import store


def new_location(run_id: str) -> str:
    """Relative within the home folder, so that it can be moved."""
    folder, home = hosting.storage_folder() / "runs" / run_id, hosting.home_folder()
    return str(folder.relative_to(home) if isinstance(folder, Path) and folder.is_relative_to(home) else folder)


def run_folder(location: str) -> Any:
    return hosting.locate(location) if "://" in location else hosting.home_folder() / location


def find_run(run_id: str) -> store.StoredJob:
    if (job := store.find(run_id)).kind != "train":
        raise orl.NotFound(f"{run_id} is a job, but not a run.")
    return job


def location_of(job: store.StoredJob, trial: str | None, whole_sweep: bool = False) -> str:
    """Of a run, or of one trial of a sweep."""
    location, trials = str(job.work["folder"]), job.work["trials"]
    if trial is None and trials and not whole_sweep:
        raise orl.InputError(f"{job.id} is a sweep. Name one of its trials, such as {trials[0]!r}.")
    if trial is not None and trial not in trials:
        raise orl.NotFound(f"The run {job.id} has no trial {trial!r}.")
    return location if trial is None else str(hosting.locate(location) / trial)


def policy_location(job: store.StoredJob, trial: str | None) -> str:
    """Of a run that has a policy, or may yet get one."""
    location = location_of(job, trial)
    if not job.is_active and not (run_folder(location) / "policy" / "policy.json").is_file():
        raise Conflict(f"The run {job.id} has no policy. Its status is {job.status}.")
    return location


def folder_of(run_id: str, trial: str | None, whole_sweep: bool = False) -> Any:
    return run_folder(location_of(find_run(run_id), trial, whole_sweep))
