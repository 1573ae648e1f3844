"""Which versions exist under which names. Light to import, so that listing answers at once."""

import os
import re
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from offline_rl.credentials import hide_in_text
from offline_rl.errors import InputError, InUse, NotFound, suggestion
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.home import folder_at, home_folder, location_of
from offline_rl.registry.schema import registry, versions
from offline_rl.registry.usage_locks import is_in_use

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_MOST_SUGGESTED = 1000
_EXISTS = ~versions.c.deleted
_later = versions.alias("later")
_IS_NEWEST = ~sa.exists().where(
    _later.c.name == versions.c.name, _later.c.version > versions.c.version, ~_later.c.deleted
)


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a dataset. Use up to 100 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit."
        )


def _locations(
    connection: sa.Connection, name: str, *conditions: sa.ColumnElement[bool], most: int | None = 1
) -> dict[int, AnyPath]:
    """Of the newest versions that meet the conditions, oldest first."""
    query = sa.select(versions.c.version, versions.c.location).where(versions.c.name == name, _EXISTS, *conditions)
    rows = connection.execute(query.order_by(versions.c.version.desc()).limit(most)).all()
    return {row.version: folder_at(row.location) for row in reversed(rows)}


def version_folders(name: str, identity: str | None = None) -> dict[int, AnyPath]:
    with registry.reading() as connection:
        conditions = [] if identity is None else [versions.c.identity == identity]
        return _locations(connection, name, *conditions, most=None)


def find_by_fingerprint(name: str, fingerprint: str) -> int | None:
    with registry.reading() as connection:
        return max(_locations(connection, name, versions.c.fingerprint == fingerprint), default=None)


def add_version(
    name: str, folder: AnyPath, after: int | None, identity: str | None, damaged: Collection[int], **facts: Any
) -> tuple[int, AnyPath]:
    """The new version's number and folder, or those of the newest, if that has the same identity and is whole."""
    with registry.writing() as connection:
        last = max(_locations(connection, name), default=None)
        same = {} if identity is None else _locations(connection, name, versions.c.identity == identity)
        if last in same and last not in damaged:
            return max(same.items())
        if after is not None and last != after:
            raise InputError(f"{name}@{after} stopped being the newest version while it was appended to. Try again.")
        newest = connection.scalar(sa.select(sa.func.max(versions.c.version)).where(versions.c.name == name))
        version: int = (newest or 0) + 1
        location = location_of(folder)
        connection.execute(
            versions.insert().values(name=name, version=version, location=location, identity=identity, **facts)
        )
    return version, folder


def has_dataset(name: str) -> bool:
    with registry.reading() as connection:
        return bool(_locations(connection, name))


def _matching(connection: sa.Connection, name: str, version: int | None, most: int | None = 1) -> dict[int, AnyPath]:
    """The given version or the newest ones, of which there is at least one."""
    if found := _locations(connection, name, *[versions.c.version == version] * (version is not None), most=most):
        return found
    if newest := _locations(connection, name):
        raise NotFound(f"Dataset {name!r} has no version {version}. Its newest is {max(newest)}.")
    names = connection.scalars(sa.select(versions.c.name).where(_EXISTS).distinct().limit(_MOST_SUGGESTED)).all()
    hint = suggestion(name, names) if names else "Add one with `offline-rl datasets import` or `record`."
    raise NotFound(f"No dataset is called {name!r} in {home_folder()}. {hint}")


def find_version(name: str, version: int | None) -> tuple[int, AnyPath]:
    """The number and folder of the given version, or of the newest."""
    with registry.reading() as connection:
        return max(_matching(connection, name, version).items())


def remove_versions(name: str, version: int | None, several: bool) -> dict[int, AnyPath]:
    with registry.writing() as connection:
        found = _matching(connection, name, version, most=None)
        if len(found) > 1 and not several:
            raise InputError(f"{name} has {len(found)} versions. Name one, as in {name}@{max(found)}, or pass --all.")
        for used in (own for own in found if is_in_use(name, own)):
            raise InUse(f"A run is using {name}@{used}. Stop it, or wait until it ends.")
        connection.execute(
            versions.update().where(versions.c.name == name, versions.c.version.in_(found)).values(deleted=True)
        )
    return found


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
    shown = [column for column in versions.c if column.name not in ("identity", "deleted")]
    query = sa.select(*shown).where(_EXISTS).order_by(versions.c.name, versions.c.version).limit(limit)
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
            _matching(connection, name, None)
        found = [dict(row) for row in connection.execute(query).mappings()]
    home = home_folder()
    for row in found:
        location = row.pop("location")
        row["path"] = hide_in_text(location) if "://" in location else os.path.join(home, location)  # noqa: PTH118
    return found
