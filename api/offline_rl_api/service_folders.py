"""The service's own files, in the home folder."""

import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from offline_rl import hosting

_DAY_SECONDS = 24 * 3600


def service_folder(*parts: str) -> Path:
    return hosting.home_folder().joinpath("service", *parts)


def remove_stale(folder: Path, keep: Collection[str] = (), seconds: float = _DAY_SECONDS) -> None:
    """Removes the subfolders that are older than `seconds`, except those named in `keep`."""
    for entry in folder.glob("*"):
        with suppress(FileNotFoundError):
            if entry.name not in keep and time.time() - entry.stat().st_mtime > seconds:
                shutil.rmtree(entry, ignore_errors=True)
