"""The registry's runs as the service sees them: each with its job, if the service started it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.exceptions import Conflict
from offline_rl_api.jobs import store

_JOB_STATUSES: dict[str, store.Status] = {word: status for status, word in store.RUN_STATUSES.items()}
_JOB_STATUSES |= {"diverged": "failed", "missing": "failed", "unreadable": "failed"}


@dataclass(frozen=True)
class RegisteredRun:
    entry: hosting.RunEntry
    job: store.StoredJob | None

    @property
    def id(self) -> str:
        return self.entry.id

    @property
    def status(self) -> store.Status:
        """A job is still active for a moment before and after its run is."""
        return self.job.status if self.job is not None and self.job.is_active else _JOB_STATUSES[self.entry.status]

    @property
    def is_active(self) -> bool:
        return self.status in store.ACTIVE

    @cached_property
    def trials(self) -> list[str]:
        """The names of a sweep's trials."""
        if self.job is not None:
            return list(self.job.work["trials"])
        trials = hosting.run_entries(sweep=self.id, descending=False) if self.entry.is_sweep else []
        return [trial.path.name for trial in trials]

    def location(self, trial: str | None, whole_sweep: bool = False) -> str:
        """The stored location of the run, or of one trial of a sweep."""
        if trial is None and self.trials and not whole_sweep:
            raise orl.InputError(f"{self.id} is a sweep. Name one of its trials, such as {self.trials[0]!r}.")
        if trial is not None and trial not in self.trials:
            raise orl.NotFound(f"The run {self.id} has no trial {trial!r}.")
        return self.entry.location if trial is None else str(hosting.locate(self.entry.location) / trial)

    def folder(self, trial: str | None, whole_sweep: bool = False) -> Any:
        return hosting.folder_at(self.location(trial, whole_sweep))

    def policy_location(self, trial: str | None) -> str:
        """Like `location`, for a job that needs the policy. That job can wait only for the service's own."""
        location = self.location(trial)
        if self.is_active and self.job is None:
            raise Conflict(f"The run {self.id} is still training. Wait until it ends.")
        if not self.is_active:
            self.require(hosting.folder_at(location) / "policy" / "policy.json", "policy")
        return location

    def require(self, file: Any, description: str) -> None:
        if not file.is_file():
            raise Conflict(f"The run {self.id} has no {description}. Its status is {self.status}.")

    def own_job(self) -> store.StoredJob:
        if self.job is None:
            where = "with its sweep" if self.entry.sweep else "where it was started, which was not in this service"
            raise Conflict(f"The run {self.id} is stopped and resumed {where}.")
        return self.job


def new_location(run_id: str) -> str:
    return hosting.location_of((hosting.storage_folder() / "runs" / run_id).resolve())


def run_statuses(status: store.Status | None) -> list[str] | None:
    """The registry's words for a job's status."""
    return None if status is None else [word for word, job_status in _JOB_STATUSES.items() if job_status == status]


def with_jobs(entries: Sequence[hosting.RunEntry]) -> list[RegisteredRun]:
    jobs = store.find_all([entry.id for entry in entries])
    return [RegisteredRun(entry, jobs.get(entry.id)) for entry in entries]


def find_run(run_id: str) -> RegisteredRun:
    entry = hosting.run_with_id(run_id)
    if entry is None or (entry := hosting.refreshed(entry)) is None:
        if store.find(run_id).kind == "train":
            raise orl.NotFound(f"The run {run_id} has been deleted.")
        raise orl.NotFound(f"{run_id} is a job, but not a run.")
    return with_jobs([entry])[0]


def register_job(job: store.StoredJob) -> None:
    """Lists the job's run before it has a folder."""
    arguments = job.work["arguments"]
    algorithm = arguments.get("algorithm", "auto")
    algorithm = "sweep" if job.work["trials"] else algorithm if isinstance(algorithm, str) else algorithm["name"]
    row = {
        "name": job.work.get("run_name"),
        "status": store.RUN_STATUSES[job.status],
        "scheduled": job.is_active,
        "error": job.outcome.get("error"),
        "dataset": arguments["dataset"],
        "algorithm": algorithm,
        "needs": job.datasets,
        "created": job.created,
    }
    hosting.save_runs([(hosting.folder_at(job.work["folder"]).resolve(), row)])
    # The dispatcher may have started the job before there was a row to tell.
    store.copy_status_to_run(job.id)


def register_stored_jobs() -> None:
    """Lists the runs of an earlier release, and those whose server died as it accepted them."""
    hosting.register_stored_runs()
    for job_id in sorted(store.ids_of("train") - hosting.ids_ever_used()):
        register_job(store.find(job_id))
