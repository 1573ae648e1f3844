"""The table of jobs. Whatever the service acknowledges is committed here first."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sa

import offline_rl as orl
from offline_rl import hosting

Kind = Literal["import", "preview", "train", "evaluate", "estimate", "compare", "promote"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ACTIVE = ("queued", "running")
RUN_STATUSES: dict[Status, Any] = {
    "queued": "queued",
    "running": "running",
    "succeeded": "finished",
    "failed": "failed",
    "cancelled": "interrupted",
}
"""The registry's word for the status of a training job's run."""

tables = hosting.Tables("offline_rl_api.jobs:migrations", revision="0001", version_table="service_version")
metadata = sa.MetaData()
jobs = sa.Table(
    "service_jobs",
    metadata,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.String(32), nullable=False, unique=True),
    sa.Column("kind", sa.String(16), nullable=False),
    sa.Column("status", sa.String(16), nullable=False, index=True),
    sa.Column("run", sa.String(32), index=True),
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("work", sa.JSON, nullable=False),
    sa.Column("datasets", sa.JSON, nullable=False),
    sa.Column("idempotency_key", sa.String(200), unique=True),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("deaths", sa.Integer, nullable=False, default=0),
    sa.Column("cancelling", sa.Boolean, nullable=False, default=False),
    sa.Column("outcome", sa.JSON, nullable=False, default={}),
    sa.Column("created", sa.String(32), nullable=False),
    sa.Column("started", sa.String(32)),
    sa.Column("finished", sa.String(32)),
)


@dataclass(frozen=True)
class StoredJob:
    number: int
    id: str
    kind: Kind
    status: Status
    run: str | None
    """The id of the run whose folder it works in."""
    request: dict[str, Any]
    """The request body, as the client sent it."""
    work: dict[str, Any]
    """The worker's arguments: the request with every name pinned, so that it means the same after a restart."""
    datasets: list[str]
    """The datasets that it needs, which cannot be deleted while it is active."""
    idempotency_key: str | None
    attempts: int
    deaths: int
    """How many of its workers exited unasked, without storing an outcome."""
    cancelling: bool
    outcome: dict[str, Any]
    """`result`, `error`, `warnings` and `progress`."""
    created: str
    started: str | None
    finished: str | None

    @property
    def is_active(self) -> bool:
        return self.status in ACTIVE


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _select(query: "sa.Select[Any]") -> list[StoredJob]:
    with tables.reading() as connection:
        return [StoredJob(**row) for row in connection.execute(query).mappings()]


def find(job_id: str) -> StoredJob:
    matches = _select(jobs.select().where(jobs.c.id == job_id)) if job_id.isalnum() else []
    if not matches:
        raise orl.NotFound(f"There is no job or run with the id {job_id!r}.")
    return matches[0]


def find_all(job_ids: Sequence[str]) -> dict[str, StoredJob]:
    return {job.id: job for job in _select(jobs.select().where(jobs.c.id.in_(job_ids)))}


def ids_of(kind: Kind) -> set[str]:
    with tables.reading() as connection:
        return set(connection.scalars(sa.select(jobs.c.id).where(jobs.c.kind == kind)))


def find_by_idempotency_key(key: str) -> StoredJob | None:
    matches = _select(jobs.select().where(jobs.c.idempotency_key == key))
    return matches[0] if matches else None


def active() -> list[StoredJob]:
    """The queued and running jobs, oldest first."""
    return _select(jobs.select().where(jobs.c.status.in_(ACTIVE)).order_by(jobs.c.number))


def newest(limit: int, before: int | None = None, **filters: str | None) -> list[StoredJob]:
    query = jobs.select().filter_by(**{name: value for name, value in filters.items() if value is not None})
    if before is not None:
        query = query.where(jobs.c.number < before)
    return _select(query.order_by(jobs.c.number.desc()).limit(limit))


def count_by_kind_and_status() -> list[tuple[str, str, int]]:
    query = sa.select(jobs.c.kind, jobs.c.status, sa.func.count()).group_by(jobs.c.kind, jobs.c.status)
    with tables.reading() as connection:
        return [(kind, status, count) for kind, status, count in connection.execute(query)]


def add(job_id: str, **fields: Any) -> StoredJob:
    with tables.writing() as connection:
        connection.execute(jobs.insert().values(id=job_id, status="queued", created=now(), **fields))
    return find(job_id)


def copy_status_to_run(job_id: str) -> None:
    with tables.writing() as connection:
        job = connection.execute(jobs.select().where(jobs.c.id == job_id)).one()
        hosting.set_run_status(connection, job_id, RUN_STATUSES[job.status], job.outcome.get("error"))


def update_if(job_id: str, statuses: Sequence[Status], **fields: Any) -> bool:
    """Updates the job only if its status is among `statuses`, and returns whether it did.

    The comparison and the update are atomic, so two processes cannot both act on a job.
    """
    if fields.get("status", "queued") not in ACTIVE:
        fields |= {"finished": now(), "cancelling": False}
    with tables.writing() as connection:
        result = connection.execute(
            jobs.update().where(jobs.c.id == job_id, jobs.c.status.in_(statuses)).values(fields)
        )
        if result.rowcount and "status" in fields:
            # Only a training job has a run of its own id.
            error = fields.get("outcome", {}).get("error")
            hosting.set_run_status(connection, job_id, RUN_STATUSES[fields["status"]], error)
        return result.rowcount == 1
