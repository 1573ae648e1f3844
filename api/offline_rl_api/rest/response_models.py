"""What the routes answer with."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Json

from offline_rl_api.jobs.job_files import JobFiles
from offline_rl_api.jobs.store import Kind, Status, StoredJob


class Shape(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Version(Shape):
    name: str
    version: int
    fingerprint: str
    path: str
    episodes: int
    steps: int
    mean_return: float | None
    created: str


class Spread(Shape):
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
    origin: dict[str, Any]
    warnings: list[str]


class Ancestor(Shape):
    dataset: str
    fingerprint: str
    exists: bool
    """If it has been deleted, or was never registered, nothing more is known of it."""
    format: str | None = None
    source: str | None = None
    parents: list[str] = []


class Trajectory(Shape):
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


class Deleted(Shape):
    deleted: list[str]


class Uploaded(Shape):
    source: str
    """To give to `POST /v1/datasets`."""
    filename: str
    bytes: int


class Progress(Shape):
    """In updates, or for a sweep in trials."""

    done: int
    total: int


class JobSummary(Shape):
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
    """A sweep's."""


def described(job: StoredJob) -> dict[str, Any]:
    live = {"progress": JobFiles(job.id).progress()} if job.status == "running" else {}
    nothing_yet: dict[str, Any] = {"progress": None, "error": None, "result": None, "warnings": []}
    return vars(job) | nothing_yet | job.outcome | live | {"trials": job.work.get("trials", [])}
