"""Response bodies."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Json

from offline_rl_api.jobs.store import Kind, Status, StoredJob
from offline_rl_api.jobs.worker_exchange_files import JobFiles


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
    """The fields of `datasets show --json`."""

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
    error: str | None
    created: str
    started: str | None
    finished: str | None


class JobDetail(JobSummary):
    request: dict[str, Any]
    result: dict[str, Any] | None
    """What the command prints with `--json`."""
    warnings: list[str]
    trials: list[str]
    """The names of a sweep's trials."""


def job_details(job: StoredJob) -> dict[str, Any]:
    """The fields of `JobDetail`, with the current progress of a running job."""
    live_progress = {"progress": JobFiles(job.id).progress()} if job.status == "running" else {}
    empty_outcome: dict[str, Any] = {"progress": None, "error": None, "result": None, "warnings": []}
    return vars(job) | empty_outcome | job.outcome | live_progress | {"trials": job.work.get("trials", [])}
