"""Removes what killed imports and deletions left behind."""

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

_REMOVAL_LIST = "unwanted.json"


class ScratchFolder:
    """A folder for temporary files, locked while its process lives. The next writer clears any that is unlocked."""

    def __init__(self, name: str) -> None:
        self.path = home_folder() / "scratch" / name
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.path.with_name(f"{name}.lock"), thread_local=False)
        self._lock.acquire()
        self.path.mkdir()

    def schedule_removal(self, kind: Literal["draft", "deleted"], folders: list[AnyPath]) -> None:
        """The folders are removed on `close`, or by the next writer if this process dies first."""
        # Relative, so that a copy of the home folder never clears the original's.
        locations = list(map(location_of, folders))
        write_atomically(self.path / _REMOVAL_LIST, json.dumps({"kind": kind, "folders": locations}))

    def cancel_removal(self) -> None:
        (self.path / _REMOVAL_LIST).unlink(missing_ok=True)

    def close(self) -> None:
        try:
            _clear(self.path)
        finally:
            self._lock.release()


def clear_leftovers() -> None:
    for lock_file in (home_folder() / "scratch").glob("*.lock"):
        # A lock without its folder may be about to be taken.
        with suppress(Timeout, OfflineRLError, OSError):
            if lock_file.with_suffix("").is_dir():
                with FileLock(lock_file, blocking=False):
                    _clear(lock_file.with_suffix(""))


def _clear(scratch: Path) -> None:
    if (scratch / _REMOVAL_LIST).is_file():
        removal = json.loads((scratch / _REMOVAL_LIST).read_text())
        for folder in map(folder_at, removal["folders"]):
            if removal["kind"] == "draft":
                remove_tree(folder)
            else:
                _remove_version(folder)
    remove_tree(scratch)
    scratch.with_name(f"{scratch.name}.lock").unlink(missing_ok=True)


def _remove_version(folder: AnyPath) -> None:
    """Removes only the files that offline-rl wrote. Another version that shares a file has its own link to it."""
    data_files = [path for path in entries(folder / "data") if fnmatchcase(path.name, "part-*.parquet")]
    appended_indices = [path for path in entries(folder) if fnmatchcase(path.name, "index-[0-9]*.parquet")]
    for path in [folder / MANIFEST, folder / INDEX, *appended_indices, *data_files]:
        path.unlink(missing_ok=True)
    for parent in (folder / "data", folder):
        with suppress(OSError):
            parent.rmdir()
