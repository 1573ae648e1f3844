"""Response bodies."""

import re
from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Json

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.client_wording import for_clients, messages_for_clients
from offline_rl_api.error_responses import cures_of
from offline_rl_api.jobs.registered_runs import RegisteredRun
from offline_rl_api.jobs.store import Kind, Status, StoredJob
from offline_rl_api.jobs.worker_exchange_files import JobFiles, counts_of
from offline_rl_api.request_models import REFERENCE


class _ResponseModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Version(_ResponseModel):
    name: str
    version: int
    fingerprint: str
    path: str
    episodes: int
    steps: int
    mean_return: float | None
    created: str


class Spread(_ResponseModel):
    mean: float
    std: float
    min: float
    median: float
    max: float


class VersionDetail(Version, extra="allow"):
    """The dataset's summary."""

    returns: Spread | None
    lengths: Spread
    ends: dict[str, int]
    agents: dict[str, dict[str, Any]]
    outcomes: dict[str, str]
    """The stored column of each outcome, by its name."""
    origin: dict[str, Any]
    warnings: list[str]


class Ancestor(_ResponseModel):
    dataset: str
    fingerprint: str
    exists: bool
    """If it has been deleted, or was never registered, nothing more is known of it."""
    format: str | None = None
    source: str | None = None
    parents: list[str] = []


class Trajectory(_ResponseModel):
    """One agent's part of an episode."""

    number: int
    episode_id: str
    agent: str
    length: int
    total_reward: float | None
    end: str
    group: str | None
    start_time: datetime | None
    end_time: datetime | None
    tags: Json[Any] | None


class Deleted(_ResponseModel):
    deleted: list[str]


class Pruned(Deleted):
    spared: dict[str, str]
    """The old versions that stay, each with what needs it."""


class Uploaded(_ResponseModel):
    source: str
    """To give to `POST /v1/datasets`."""
    filename: str
    bytes: int


class Progress(_ResponseModel):
    """In updates, or for a sweep in trials."""

    done: int
    total: int


class JobSummary(_ResponseModel):
    id: str
    kind: Kind
    status: Status
    run: str | None
    """The run that it trains or judges. A run's id is that of its training job."""
    datasets: list[str]
    """The versions that it needs."""
    cancelling: bool
    attempts: int
    progress: Progress | None
    phase: str | None
    """What it is doing, while it runs."""
    seconds_left: float | None
    """Of that phase, if it can be told."""
    error: str | None
    cures: list[dict[str, Any]]
    """Options that would cure the error, each entry an alternative."""
    created: str
    started: str | None
    finished: str | None


class JobDetail(JobSummary):
    request: dict[str, Any]
    result: dict[str, Any] | None
    """What the command prints as JSON."""
    warnings: list[str]
    trials: list[str]
    """The names of a sweep's trials."""


class RunSummary(JobSummary):
    name: str
    dataset: str | None
    """The version that it was trained on. Null if that was named by its folder."""
    algorithm: str | None
    sweep: str | None
    """For a trial, the id of its sweep."""
    seconds: float | None
    mean_return: float | None
    verdict: dict[str, Any] | None
    verdict_text: str | None


class RunDetail(RunSummary, JobDetail):
    pass


def _live_fields(state: hosting.ProgressState | None) -> dict[str, Any]:
    if state is None:
        return {"phase": "starting"}
    return {
        "progress": counts_of(state),
        "phase": state.phase,
        "share": state.share,
        "seconds_left": state.seconds_left,
    }


def _error_fields(error: str | None) -> dict[str, Any]:
    message = None if error is None else for_clients(error)
    return {"error": message, "cures": cures_of(message)}


_NOT_LIVE = {"phase": None, "share": None, "seconds_left": None}


def job_summary(job: StoredJob) -> dict[str, Any]:
    """The fields of `JobSummary`, with the current progress of a running job."""
    fields = vars(job) | _NOT_LIVE | {"progress": job.outcome.get("progress")} | _error_fields(job.outcome.get("error"))
    if job.status == "running":
        fields |= _live_fields(hosting.ProgressState.load(JobFiles(job.id).progress_file))
    return fields | {"trials": job.work.get("trials", [])}


def job_details(job: StoredJob) -> dict[str, Any]:
    return job_summary(job) | _outcome_fields(job)


def _outcome_fields(job: StoredJob) -> dict[str, Any]:
    outcome = {"result": job.outcome.get("result"), "warnings": job.outcome.get("warnings", [])}
    return dict(messages_for_clients(outcome)) | {"request": hosting.hide_in_document(job.request)}


def run_summary(run: RegisteredRun) -> dict[str, Any]:
    """A run that was started elsewhere has the fields of a job all the same."""
    entry = run.entry
    dataset = entry.dataset if re.fullmatch(REFERENCE, entry.dataset or "") else None
    if run.job is not None:
        fields = job_summary(run.job)
    else:
        fields = _NOT_LIVE | {
            "id": entry.id,
            "kind": "train",
            "run": entry.id,
            "datasets": [] if dataset is None else [dataset],
            "cancelling": False,
            "attempts": 1,
            "progress": None,
            "created": entry.created,
            "started": entry.started,
            "finished": None,
        }
        if run.is_active:
            fields |= _live_fields(hosting.ProgressState.load(hosting.progress_file(entry.path)))
    shared = ("name", "algorithm", "sweep", "seconds", "mean_return", "verdict", "verdict_text")
    fields |= {key: getattr(entry, key) for key in shared} | {"status": run.status, "dataset": dataset}
    return fields | _error_fields(entry.error if run.status == "failed" else None)


def run_details(run: RegisteredRun) -> dict[str, Any]:
    if run.job is not None:
        return run_summary(run) | _outcome_fields(run.job)
    details: dict[str, Any] = {"request": {}, "result": None, "warnings": [], "trials": run.trials}
    if run.entry.is_readable:
        stored = orl.Run(run.entry.path)
        details |= {"request": stored.record.job, "warnings": stored.record.warnings}
        details["result"] = stored.summary() if run.status == "succeeded" else None
    return run_summary(run) | dict(messages_for_clients(details))
