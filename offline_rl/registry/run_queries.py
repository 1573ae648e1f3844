"""Queries and updates the table of runs. A row only indexes what the run's own folder holds."""

import json
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any, Literal, get_args

import sqlalchemy as sa

from offline_rl.errors import InputError, NotFound, suggestion
from offline_rl.formatting import listing
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.home import folder_at, location_of
from offline_rl.registry.schema import runs, training_registry
from offline_rl.secret_redaction import hide_in_document

RunStatus = Literal["queued", "running", "finished", "interrupted", "diverged", "failed", "missing", "unreadable"]
RunOrder = Literal["created", "name", "status", "dataset", "algorithm", "seconds", "decision", "gain", "mean_return"]
SWEEP = "sweep"
"""What a sweep has in place of an algorithm."""

KILLED = "Its process ended without warning."

_INTERNAL_FIELDS = ("number", "location", "scheduled", "needs", "record_changed")
_MAX_NAME_LENGTH = 100
_MAX_SEARCHED_LENGTH = 200
"""PostgreSQL limits the size of an index's rows."""
_ID = re.compile(r"[0-9a-f]{12}")
_MAX_SUGGESTION_CANDIDATES = 1000
_columns = runs.c
_existing = runs.select().where(_columns.location.is_not(None))


@dataclass(frozen=True)
class RunEntry:
    """A run or a sweep, as the registry knows it."""

    number: int
    id: str
    name: str
    location: str
    status: RunStatus
    scheduled: bool
    """Whether a scheduler has it queued or running, and so knows its status better than its folder does."""
    error: str | None
    dataset: str | None
    algorithm: str | None
    sweep: str | None
    """For a trial, the id of its sweep."""
    needs: list[str]
    """The dataset versions that it trains or is judged on, its ancestors' too, and where its `init` policies lie."""
    created: str
    started: str | None
    """None until it has a folder."""
    record_changed: int | None
    """When its local record was last written, in nanoseconds, as of this row."""
    seconds: float | None
    updates: int | None
    mean_return: float | None
    verdict: dict[str, Any] | None
    verdict_text: str | None

    @property
    def path(self) -> AnyPath:
        return folder_at(self.location)

    @property
    def is_sweep(self) -> bool:
        return self.algorithm == SWEEP

    @property
    def is_active(self) -> bool:
        return self.status in ("queued", "running")

    @property
    def is_readable(self) -> bool:
        """Whether its folder opens as a `Run`."""
        return self.started is not None and not self.is_sweep and self.status not in ("missing", "unreadable")

    def summary(self) -> dict[str, Any]:
        shown = {key: value for key, value in vars(self).items() if key not in _INTERNAL_FIELDS}
        return dict(hide_in_document(shown | {"path": str(self.path)}))


def check_run_name(name: str) -> None:
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise InputError(
            f"{name!r} cannot name a run. Use one line of up to {_MAX_NAME_LENGTH} characters, with no space around it."
        )


def _entries(connection: sa.Connection, query: "sa.Select[Any]") -> list[RunEntry]:
    entries, names = [], [field.name for field in fields(RunEntry)]
    for row in connection.execute(query).mappings().all():
        values = {name: row[name] for name in names}
        if row["status"] == "running" and row["started"] is not None:
            values["seconds"] = (row["seconds"] or 0) + time.time() - row["updated"]
        entries.append(RunEntry(**values))
    return entries


def _read(query: "sa.Select[Any]") -> list[RunEntry]:
    with training_registry.reading() as connection:
        return _entries(connection, query)


def select_runs(
    *,
    dataset: str | None = None,
    search: str = "",
    statuses: Iterable[str] | None = None,
    sweep: str | None = None,
    order: RunOrder = "created",
    descending: bool = True,
    before: int | None = None,
    offset: int = 0,
    limit: int | None = None,
) -> list[RunEntry]:
    """`dataset` is a name or a version. `before` is the `number` of a run, and leaves those that were made earlier."""
    if order not in get_args(RunOrder):
        raise InputError(f"Runs cannot be sorted by {order!r}. {suggestion(order, get_args(RunOrder))}")
    query = _existing
    if dataset is not None:
        query = query.where((_columns.dataset == dataset) | (_columns.dataset_name == dataset))
    if search:
        query = query.where(_columns.search_text.contains(search.casefold(), autoescape=True))
    if statuses is not None:
        query = query.where(_columns.status.in_(statuses))
    if sweep is not None:
        query = query.where(_columns.sweep == sweep)
    if before is not None:
        last = runs.alias("last")
        created = sa.select(last.c.created).where(last.c.number == before).scalar_subquery()
        query = query.where(sa.tuple_(_columns.created, _columns.number) < sa.tuple_(created, sa.literal(before)))
    keys: list[Any] = [_columns[order], _columns.number]
    if order == "decision":
        keys[:1] = [sa.case({"better": 2, "unclear": 1, "worse": 0}, value=_columns.decision), _columns.gain]
    keys = [key.desc() if descending else key.asc() for key in keys]
    if order != "created":
        keys = [key.nulls_last() for key in keys]
    return _read(query.order_by(*keys).offset(offset).limit(limit))


def run_with_id(run_id: str) -> RunEntry | None:
    return next(iter(_read(_existing.where(_columns.id == run_id))), None) if _ID.fullmatch(run_id) else None


def run_at(folder: AnyPath) -> RunEntry | None:
    return next(iter(_read(_existing.where(_columns.location == location_of(folder)))), None)


def run_called(reference: str) -> RunEntry | None:
    """The run with this id or name. A name that several runs share is refused."""
    if not reference.isprintable():
        return None
    if (entry := run_with_id(reference)) is not None:
        return entry
    entries = _read(_existing.where(_columns.name == reference).order_by(_columns.number.desc()))
    if len(entries) > 1:
        choices = [f"{entry.id} ({entry.created[:16].replace('T', ' ')})" for entry in entries]
        raise InputError(f"{len(entries)} runs are called {reference!r}. Give the id of one: {listing(choices, 5)}.")
    return entries[0] if entries else None


def no_such_run(reference: str) -> NotFound:
    query = _existing.with_only_columns(_columns.name).order_by(_columns.number.desc())
    with training_registry.reading() as connection:
        names = set(connection.scalars(query.limit(_MAX_SUGGESTION_CANDIDATES)))
    advice = f" {suggestion(reference, names)}" if names else ""
    return NotFound(f"{reference} is not a run's folder, name or id.{advice}")


def runs_that_need(reference: str) -> list[RunEntry]:
    """Those that need this dataset version, or a policy in the folder at this location."""
    mentioned = sa.cast(_columns.needs, sa.Text).contains(json.dumps(reference)[:-1], autoescape=True)
    return [
        entry
        for entry in _read(_existing.where(mentioned).order_by(_columns.number))
        if any(f"{needed}/".startswith(f"{reference}/") for needed in entry.needs)
    ]


def datasets_of_runs(newest: int) -> set[str]:
    """The names of the registered datasets that this many of the newest runs were trained on."""
    query = _existing.with_only_columns(_columns.dataset_name).order_by(_columns.created.desc()).limit(newest)
    with training_registry.reading() as connection:
        return set(filter(None, connection.scalars(query)))


def registered_locations() -> set[str]:
    with training_registry.reading() as connection:
        return set(connection.scalars(_existing.with_only_columns(_columns.location)))


def ids_ever_used() -> set[str]:
    with training_registry.reading() as connection:
        return set(connection.scalars(sa.select(_columns.id)))


def save_runs(described: Iterable[tuple[AnyPath, Mapping[str, Any]]]) -> None:
    """Adds or updates the row of each folder. A sweep must come before its trials."""
    with training_registry.writing() as connection:
        for folder, values in described:
            _save(connection, folder, dict(values))


def _save(connection: sa.Connection, folder: AnyPath, values: dict[str, Any]) -> None:
    def row_at(path: AnyPath) -> Any:
        return connection.execute(runs.select().where(_columns.location == location_of(path))).first()

    row, parent = row_at(folder), row_at(folder.parent)
    values["updated"] = time.time()
    if "verdict" in values:
        verdict = values["verdict"] or {}
        values |= {"decision": verdict.get("decision"), "gain": (verdict.get("gain") or {}).get("value")}
    name = values.pop("name", None)
    if parent is not None and parent.algorithm == SWEEP:
        name, values["sweep"] = name or f"{parent.name}/{folder.name}", parent.id
    if row is not None and row.identity is not None and values.get("identity") not in (None, row.identity):
        # The folder was emptied, and holds another run now.
        connection.execute(runs.update().where(_columns.id == row.id).values(location=None))
        row = None
    if row is not None:
        # A killed process records nothing, but its scheduler may have.
        if row.scheduled or (row.status == "failed" and values.get("error") == KILLED):
            values |= {"status": row.status, "error": row.error}
        values["name"] = name or row.name
        derived = _derived_columns(row._asdict() | values)
        connection.execute(runs.update().where(_columns.id == row.id).values(values | derived))
        return
    # The service names a run's folder after its job, whose id the run keeps.
    is_taken = connection.scalar(sa.select(_columns.id).where(_columns.id == folder.name)) is not None
    defaults: dict[str, Any] = {
        "id": folder.name if _ID.fullmatch(folder.name) and not is_taken else uuid.uuid4().hex[:12],
        "created": values.get("started") or datetime.now(UTC).isoformat(timespec="seconds"),
        "needs": [],
    }
    values = defaults | values | {"name": name or folder.name, "location": location_of(folder)}
    connection.execute(runs.insert().values(values | _derived_columns(values)))


def _derived_columns(row: Mapping[str, Any]) -> dict[str, str | None]:
    dataset = row.get("dataset") or ""
    searched = [row["name"], row["id"], dataset, row.get("algorithm") or ""]
    return {
        "dataset_name": dataset.partition("@")[0] if dataset and "/" not in dataset else None,
        "search_text": "\n".join(text[-_MAX_SEARCHED_LENGTH:] for text in searched).casefold(),
    }


def set_run_status(connection: sa.Connection, run_id: str, status: RunStatus, error: str | None) -> None:
    """For a scheduler, which knows of a run before and after its folder does. It is part of its transaction."""
    values = {"status": status, "scheduled": status in ("queued", "running"), "error": error, "updated": time.time()}
    connection.execute(runs.update().where(_columns.id == run_id).values(values))


def forget_run(run_id: str) -> None:
    """The row stays, so that its id never comes to mean another run."""
    with training_registry.writing() as connection:
        connection.execute(runs.update().where(_columns.id == run_id).values(location=None))
