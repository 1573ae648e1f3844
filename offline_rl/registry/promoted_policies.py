"""Names and versions of promoted policies. A name means its newest version that has not been rolled back."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from offline_rl.errors import InputError, NotFound, suggestion
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.registry.home import folder_at, location_of, storage_folder
from offline_rl.registry.run_queries import run_called
from offline_rl.registry.schema import policy_versions, training_registry
from offline_rl.registry.version_queries import NAME, check_name

_REFERENCE = re.compile(rf"({NAME.pattern})(?:@([0-9]{{1,9}}))?")
_columns = policy_versions.c
_newest_first = policy_versions.select().order_by(_columns.version.desc())


@dataclass(frozen=True)
class PromotedPolicy:
    """One version of a named policy."""

    name: str
    version: int
    path: AnyPath
    provenance: dict[str, Any]
    """Its run, dataset, fingerprint and verdict, as in its `policy.json`."""
    rolled_back: bool

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.version}"

    def summary(self) -> dict[str, Any]:
        """What `policies show --json` prints."""
        return self.provenance | {"path": str(self.path), "rolled_back": self.rolled_back}


def _from_row(row: sa.Row[Any]) -> PromotedPolicy:
    return PromotedPolicy(row.name, row.version, folder_at(row.location), row.provenance, row.rolled_back)


def _not_found(connection: sa.Connection, name: str) -> NotFound:
    names = connection.scalars(sa.select(_columns.name).distinct()).all()
    advice = suggestion(name, names) if names else "None has been promoted yet."
    return NotFound(f"There is no promoted policy {name!r}. {advice}")


def _current_and_earlier(connection: sa.Connection, name: str, count: int) -> list[PromotedPolicy]:
    rows = connection.execute(_newest_first.where(_columns.name == name, ~_columns.rolled_back).limit(count)).all()
    if not rows:
        raise _not_found(connection, name)
    return [_from_row(row) for row in rows]


def find_policy(reference: str) -> PromotedPolicy:
    """The version that `NAME` or `NAME@2` means."""
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise NotFound(f"A promoted policy is NAME or NAME@VERSION, unlike {reference!r}.")
    with training_registry.reading() as connection:
        if match[2] is not None:
            row = connection.execute(
                _newest_first.where(_columns.name == match[1], _columns.version == int(match[2]))
            ).first()
            if row is not None:
                return _from_row(row)
        (current,) = _current_and_earlier(connection, match[1], 1)
    if match[2] is not None:
        raise NotFound(f"There is no {reference}. The current version is {current.reference}.")
    return current


def _is_stored_at(place: AnyPath | str) -> bool:
    return any((locate(place) / name).is_file() for name in ("policy.json", "run.json", "policy/policy.json"))


def promoted_unless_path(place: AnyPath | str) -> PromotedPolicy | None:
    """The promoted policy of that name, if there is one. A run's or a policy's folder of that name comes first."""
    if _is_stored_at(place) or not _REFERENCE.fullmatch(str(place)):
        return None
    try:
        return find_policy(str(place))
    except NotFound:
        if "@" in str(place):
            raise
        return None


def folder_named_by(place: AnyPath | str) -> AnyPath | None:
    """The folder of the promoted policy, or else of the run, that has this name. None if `place` is itself one."""
    if (promoted := promoted_unless_path(place)) is not None:
        return promoted.path
    run = run_called(place) if isinstance(place, str) and not _is_stored_at(place) else None
    return None if run is None else run.path


def list_policies(name: str | None = None) -> list[PromotedPolicy]:
    """The current version of every promoted policy, or with `name` all of its versions, newest first."""
    with training_registry.reading() as connection:
        if name is None:
            rows = connection.execute(policy_versions.select().where(~_columns.rolled_back).order_by(_columns.version))
            current = {row.name: row for row in rows}
            return [_from_row(current[key]) for key in sorted(current)]
        versions = connection.execute(_newest_first.where(_columns.name == name)).all() if NAME.fullmatch(name) else []
        if not versions:
            raise _not_found(connection, name)
        return [_from_row(row) for row in versions]


def all_policy_versions() -> list[PromotedPolicy]:
    with training_registry.reading() as connection:
        rows = connection.execute(policy_versions.select().order_by(_columns.name, _columns.version))
        return [_from_row(row) for row in rows]


def add_policy_version(
    name: str, provenance: dict[str, Any], write_files: Callable[[AnyPath, dict[str, Any]], None]
) -> PromotedPolicy:
    """`write_files` gets the new folder and the provenance with its version. The name moves only once it has ended."""
    check_name(name, "policy")
    folder = storage_folder() / "policies" / f"{name}-{uuid.uuid4().hex[:12]}"
    with training_registry.writing() as connection:
        newest = connection.scalar(sa.select(sa.func.max(_columns.version)).where(_columns.name == name))
        version = (newest or 0) + 1
        provenance = {"name": name, "version": version} | provenance
        write_files(folder, provenance)
        row = {"name": name, "version": version, "location": location_of(folder), "provenance": provenance}
        connection.execute(policy_versions.insert().values(row))
    return PromotedPolicy(name, version, folder, provenance, rolled_back=False)


def rollback(name: str) -> PromotedPolicy:
    """Undoes the last promotion under `name`, and returns the version that the name means again."""
    check_name(name, "policy")
    with training_registry.writing() as connection:
        current, *earlier = _current_and_earlier(connection, name, 2)
        if not earlier:
            raise InputError(f"{current.reference} has no earlier version to go back to. Promote another run.")
        is_current = (_columns.name == name) & (_columns.version == current.version)
        connection.execute(policy_versions.update().where(is_current).values(rolled_back=True))
    return earlier[0]
