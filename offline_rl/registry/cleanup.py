"""Clears what killed imports and deletions left behind."""

import json
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from offline_rl.errors import OfflineRLError
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath, entries, remove_tree
from offline_rl.registry.home import folder_at, home_folder, location_of
from offline_rl.storage.manifest import INDEX, MANIFEST

_NOTE = "unwanted.json"


class Scratch:
    """A folder for temporary files, locked while its process lives. The next writer clears one that is not locked."""

    def __init__(self, name: str) -> None:
        self.path = home_folder() / "scratch" / name
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.path.with_name(f"{name}.lock"), thread_local=False)
        self._lock.acquire()
        self.path.mkdir()

    def mark(self, kind: Literal["draft", "deleted"], folders: list[AnyPath]) -> None:
        """They will be removed when this is closed, or else after its process has died."""
        # Relative, so that a copy of the home folder never clears the original's.
        write_atomically(self.path / _NOTE, json.dumps({"kind": kind, "folders": list(map(location_of, folders))}))

    def unmark(self) -> None:
        (self.path / _NOTE).unlink(missing_ok=True)

    def close(self) -> None:
        try:
            _clear(self.path)
        finally:
            self._lock.release()


def clear_leftovers() -> None:
    for lock in (home_folder() / "scratch").glob("*.lock"):
        # A lock without its folder may be about to be taken.
        with suppress(Timeout, OfflineRLError, OSError):
            if lock.with_suffix("").is_dir():
                with FileLock(lock, blocking=False):
                    _clear(lock.with_suffix(""))


def _clear(scratch: Path) -> None:
    if (scratch / _NOTE).is_file():
        note = json.loads((scratch / _NOTE).read_text())
        for folder in map(folder_at, note["folders"]):
            if note["kind"] == "draft":
                remove_tree(folder)
            else:
                _remove_version(folder)
    remove_tree(scratch)
    scratch.with_name(f"{scratch.name}.lock").unlink(missing_ok=True)


def _remove_version(folder: AnyPath) -> None:
    """Only what was written here goes. Another version that shares a file has its own link to it."""
    parts = [path for path in entries(folder / "data") if fnmatchcase(path.name, "part-*.parquet")]
    appended = [path for path in entries(folder) if fnmatchcase(path.name, "index-[0-9]*.parquet")]
    for path in [folder / MANIFEST, folder / INDEX, *appended, *parts]:
        path.unlink(missing_ok=True)
    for emptied in (folder / "data", folder):
        with suppress(OSError):
            emptied.rmdir()
