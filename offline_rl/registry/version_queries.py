"""Queries and updates the table of dataset versions. It imports little, so that listing datasets is fast."""

import os
import re
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from offline_rl.cures import cure
from offline_rl.errors import InputError, InUse, NotFound, suggestion
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.home import folder_at, home_folder, location_of
from offline_rl.registry.schema import registry, versions
from offline_rl.registry.usage_locks import is_in_use
from offline_rl.secret_redaction import hide_in_text

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_MAX_SUGGESTION_CANDIDATES = 1000
_NOT_DELETED = ~versions.c.deleted
_later = versions.alias("later")
_IS_NEWEST = ~sa.exists().where(
    _later.c.name == versions.c.name, _later.c.version > versions.c.version, ~_later.c.deleted
)


def check_name(name: str, kind: str = "dataset") -> None:
    if not NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a {kind}. Use up to 100 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit."
        )


def _newest_folders(
    connection: sa.Connection, name: str, *conditions: sa.ColumnElement[bool], max_versions: int | None = 1
) -> dict[int, AnyPath]:
    """Maps the newest versions that meet the conditions to their folders, oldest first."""
    query = sa.select(versions.c.version, versions.c.location).where(versions.c.name == name, _NOT_DELETED, *conditions)
    rows = connection.execute(query.order_by(versions.c.version.desc()).limit(max_versions)).all()
    return {row.version: folder_at(row.location) for row in reversed(rows)}


def version_folders(name: str, identity: str | None = None) -> dict[int, AnyPath]:
    with registry.reading() as connection:
        conditions = [] if identity is None else [versions.c.identity == identity]
        return _newest_folders(connection, name, *conditions, max_versions=None)


def find_by_fingerprint(name: str, fingerprint: str) -> int | None:
    with registry.reading() as connection:
        return max(_newest_folders(connection, name, versions.c.fingerprint == fingerprint), default=None)


def add_version(
    name: str, folder: AnyPath, after: int | None, identity: str | None, damaged: Collection[int], **columns: Any
) -> tuple[int, AnyPath]:
    """Registers a version, and returns its number and folder.

    If the newest version has the same identity and is not damaged, that one is returned instead. `after` is the version
    that must still be the newest.
    """
    with registry.writing() as connection:
        newest = max(_newest_folders(connection, name), default=None)
        same_identity = {} if identity is None else _newest_folders(connection, name, versions.c.identity == identity)
        if newest in same_identity and newest not in damaged:
            return max(same_identity.items())
        if after is not None and newest != after:
            raise InputError(f"{name}@{after} stopped being the newest version while it was appended to. Try again.")
        highest_ever = connection.scalar(sa.select(sa.func.max(versions.c.version)).where(versions.c.name == name))
        version: int = (highest_ever or 0) + 1
        location = location_of(folder)
        connection.execute(
            versions.insert().values(name=name, version=version, location=location, identity=identity, **columns)
        )
    return version, folder


def has_dataset(name: str) -> bool:
    with registry.reading() as connection:
        return bool(_newest_folders(connection, name))


def _require_versions(
    connection: sa.Connection, name: str, version: int | None, max_versions: int | None = 1
) -> dict[int, AnyPath]:
    """The given version, or else the newest ones. Raises NotFound if there is none."""
    conditions = [] if version is None else [versions.c.version == version]
    if folders := _newest_folders(connection, name, *conditions, max_versions=max_versions):
        return folders
    if newest := _newest_folders(connection, name):
        raise NotFound(f"Dataset {name!r} has no version {version}. Its newest is {max(newest)}.")
    query = sa.select(versions.c.name).where(_NOT_DELETED).distinct().limit(_MAX_SUGGESTION_CANDIDATES)
    names = connection.scalars(query).all()
    hint = suggestion(name, names) if names else "None has been imported or recorded yet."
    raise NotFound(f"No dataset is called {name!r} in {home_folder()}. {hint}")


def find_version(name: str, version: int | None) -> tuple[int, AnyPath]:
    """The number and folder of the given version, or of the newest."""
    with registry.reading() as connection:
        return max(_require_versions(connection, name, version).items())


def remove_versions(name: str, version: int | None, all_versions: bool) -> dict[int, AnyPath]:
    with registry.writing() as connection:
        folders = _require_versions(connection, name, version, max_versions=None)
        if len(folders) > 1 and not all_versions:
            raise InputError(
                f"{name} has {len(folders)} versions. Name one, as in {name}@{max(folders)}, or pass "
                f"{cure(all_versions=True)}."
            )
        for number in folders:
            if is_in_use(name, number):
                raise InUse(f"A run is using {name}@{number}. Stop it, or wait until it ends.")
        connection.execute(
            versions.update().where(versions.c.name == name, versions.c.version.in_(folders)).values(deleted=True)
        )
    return folders


def list_datasets(
    *,
    name: str | None = None,
    search: str = "",
    newest: bool = False,
    after: tuple[str, int] | None = None,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """Every version of every dataset, by name and number.

    `search` is a part of the name, in any case. `newest` leaves out older versions. For the next page, give the last
    one's name and version as `after`.
    """
    columns = [column for column in versions.c if column.name not in ("identity", "deleted")]
    query = sa.select(*columns).where(_NOT_DELETED).order_by(versions.c.name, versions.c.version).limit(limit)
    if name is not None:
        query = query.where(versions.c.name == name)
    if search:
        query = query.where(versions.c.name.icontains(search, autoescape=True))
    if after is not None:
        query = query.where(sa.tuple_(versions.c.name, versions.c.version) > after)
    if newest:
        query = query.where(_IS_NEWEST)
    with registry.reading() as connection:
        if name is not None:
            _require_versions(connection, name, None)
        rows = [dict(row) for row in connection.execute(query).mappings()]
    home = home_folder()
    for row in rows:
        location = row.pop("location")
        row["path"] = hide_in_text(location) if "://" in location else os.path.join(home, location)  # noqa: PTH118
    return rows
