"""Where the registry, the datasets and the runs are kept."""

import os
from functools import lru_cache
from pathlib import Path

from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath, locate


def home_folder() -> Path:
    """The folder of the registry and, by default, of the datasets and the runs."""
    folder = locate(os.environ.get("OFFLINE_RL_HOME") or "~/.offline-rl")
    return _checked_home(folder.absolute() if isinstance(folder, Path) else folder)


@lru_cache(maxsize=1)
def _checked_home(folder: AnyPath) -> Path:
    """Cached, since a list of runs asks for each of its rows."""
    folder = folder.resolve()
    if not isinstance(folder, Path):
        raise InputError(
            f"OFFLINE_RL_HOME is {folder}, but the registry needs a local folder. "
            "To keep datasets and runs in object storage, set OFFLINE_RL_STORAGE."
        )
    if folder.exists() and not folder.is_dir():
        raise InputError(f"OFFLINE_RL_HOME is {folder}, which is not a folder.")
    return folder


def storage_folder() -> AnyPath:
    """Where new datasets and runs go."""
    return locate(os.environ.get("OFFLINE_RL_STORAGE") or home_folder()).resolve()


def location_of(folder: AnyPath) -> str:
    """A folder as the registry stores it: relative if it is in the home folder, so that the home can be moved."""
    if isinstance(folder, Path) and folder.is_relative_to(home_folder()):
        return folder.relative_to(home_folder()).as_posix()
    return str(folder)


def folder_at(location: str) -> AnyPath:
    """The inverse of `location_of`."""
    path = locate(location)
    return home_folder() / path if isinstance(path, Path) else path
