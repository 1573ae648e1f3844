"""Which versions exist under which names. Light to import, so that listing answers at once."""

import os
import re
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from offline_rl.errors import InputError, suggestion
from offline_rl.registry.database import transaction, versions

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_DATABASE = "registry.db"


def home() -> Path:
    """The folder of the registry, the datasets and the runs."""
    folder = Path(os.environ.get("OFFLINE_RL_HOME") or "~/.offline-rl").expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"OFFLINE_RL_HOME is {folder}, which is not a folder.")
    return folder


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a dataset. Use up to 100 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit."
        )


def add_version(name: str, folder: Path, **facts: Any) -> int:
    with transaction(home() / _DATABASE) as connection:
        newest = connection.scalar(sa.select(sa.func.max(versions.c.version)).where(versions.c.name == name))
        version: int = (newest or 0) + 1
        # Relative, so that the home folder can be moved.
        location = folder.relative_to(home()).as_posix()
        connection.execute(versions.insert().values(name=name, version=version, location=location, **facts))
    return version


def find_version(name: str, version: int | None) -> tuple[int, Path]:
    """The number and folder of the given version, or of the newest."""
    with transaction(home() / _DATABASE) as connection:
        rows = connection.execute(sa.select(versions.c.version, versions.c.location).where(versions.c.name == name))
        locations = {row.version: row.location for row in rows}
        if not locations:
            names = connection.scalars(sa.select(versions.c.name).distinct()).all()
            hint = suggestion(name, names) if names else "Add one with `offline-rl datasets import` or `record`."
            raise InputError(f"No dataset is called {name!r} in {home()}. {hint}")
    version = max(locations) if version is None else version
    if version not in locations:
        raise InputError(f"Dataset {name!r} has no version {version}. Its newest is {max(locations)}.")
    return version, home() / locations[version]


def list_datasets() -> list[dict[str, Any]]:
    """Every version of every dataset, by name and number."""
    with transaction(home() / _DATABASE) as connection:
        rows = connection.execute(sa.select(versions).order_by(versions.c.name, versions.c.version))
        found = [dict(row) for row in rows.mappings()]
    for row in found:
        row["path"] = str(home() / row.pop("location"))
    return found
