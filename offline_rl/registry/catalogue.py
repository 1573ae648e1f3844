"""Which versions exist under which names. Light to import, so that listing answers at once."""

import os
import re
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from offline_rl.errors import InputError, suggestion
from offline_rl.registry.database import transaction, versions
from offline_rl.storage.paths import AnyPath, locate

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_DATABASE = "registry.db"
_EXISTS = ~versions.c.deleted


def home() -> Path:
    """The folder of the registry and, by default, of the datasets and the runs."""
    folder = locate(os.environ.get("OFFLINE_RL_HOME") or "~/.offline-rl").resolve()
    if not isinstance(folder, Path):
        raise InputError(
            f"OFFLINE_RL_HOME is {folder}, but the registry needs a local folder. "
            "To keep datasets and runs in object storage, set OFFLINE_RL_STORAGE."
        )
    if folder.exists() and not folder.is_dir():
        raise InputError(f"OFFLINE_RL_HOME is {folder}, which is not a folder.")
    return folder


def storage() -> AnyPath:
    """Where new datasets and runs go."""
    return locate(os.environ.get("OFFLINE_RL_STORAGE") or home()).resolve()


def _folder(location: str) -> AnyPath:
    return home() / place if isinstance(place := locate(location), Path) else place


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a dataset. Use up to 100 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit."
        )


def _locations(connection: sa.Connection, name: str, *conditions: sa.ColumnElement[bool]) -> dict[int, AnyPath]:
    query = sa.select(versions.c.version, versions.c.location).where(versions.c.name == name, _EXISTS, *conditions)
    return {row.version: _folder(row.location) for row in connection.execute(query.order_by(versions.c.version))}


def add_version(
    name: str, folder: AnyPath, after: int | None, identity: str | None, **facts: Any
) -> tuple[int, AnyPath]:
    """The new version's number and folder, or those of the version that has the same identity."""
    with transaction(home() / _DATABASE) as connection:
        if identity is not None and (same := _locations(connection, name, versions.c.identity == identity)):
            return max(same.items())
        if after is not None and max(_locations(connection, name), default=None) != after:
            raise InputError(f"{name}@{after} stopped being the newest version while it was appended to. Try again.")
        newest = connection.scalar(sa.select(sa.func.max(versions.c.version)).where(versions.c.name == name))
        version: int = (newest or 0) + 1
        # Relative, so that the home folder can be moved.
        at_home = isinstance(folder, Path) and folder.is_relative_to(home())
        location = Path(str(folder)).relative_to(home()).as_posix() if at_home else str(folder)
        connection.execute(
            versions.insert().values(name=name, version=version, location=location, identity=identity, **facts)
        )
    return version, folder


def has_dataset(name: str) -> bool:
    with transaction(home() / _DATABASE) as connection:
        return bool(_locations(connection, name))


def _matching(connection: sa.Connection, name: str, version: int | None) -> dict[int, AnyPath]:
    """The given version or all, of which there is at least one."""
    if not (locations := _locations(connection, name)):
        names = connection.scalars(sa.select(versions.c.name).where(_EXISTS).distinct()).all()
        hint = suggestion(name, names) if names else "Add one with `offline-rl datasets import` or `record`."
        raise InputError(f"No dataset is called {name!r} in {home()}. {hint}")
    if version is not None and version not in locations:
        raise InputError(f"Dataset {name!r} has no version {version}. Its newest is {max(locations)}.")
    return locations if version is None else {version: locations[version]}


def find_version(name: str, version: int | None) -> tuple[int, AnyPath]:
    """The number and folder of the given version, or of the newest."""
    with transaction(home() / _DATABASE) as connection:
        return max(_matching(connection, name, version).items())


def remove_versions(name: str, version: int | None, several: bool) -> dict[int, AnyPath]:
    with transaction(home() / _DATABASE) as connection:
        found = _matching(connection, name, version)
        if len(found) > 1 and not several:
            raise InputError(f"{name} has {len(found)} versions. Name one, as in {name}@{max(found)}, or pass --all.")
        connection.execute(
            versions.update().where(versions.c.name == name, versions.c.version.in_(found)).values(deleted=True)
        )
    return found


def list_datasets() -> list[dict[str, Any]]:
    """Every version of every dataset, by name and number."""
    shown = [column for column in versions.c if column.name not in ("identity", "deleted")]
    with transaction(home() / _DATABASE) as connection:
        rows = connection.execute(sa.select(*shown).where(_EXISTS).order_by(versions.c.name, versions.c.version))
        found = [dict(row) for row in rows.mappings()]
    for row in found:
        row["path"] = str(_folder(row.pop("location")))
    return found
