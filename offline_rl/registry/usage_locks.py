"""Tracks the versions that runs use. A lock, which ends with its process, keeps one in use from being deleted."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.home import home_folder


def _locks_folder() -> Path:
    return home_folder() / "locks" / "datasets"


@contextmanager
def lock_version(name: str | None, version: int | None) -> Iterator[None]:
    """Keeps a version from being deleted during the block. A dataset without a name needs no lock."""
    with ExitStack() as stack:
        # Nothing can be deleted from a home that cannot be written.
        with suppress(OSError):
            if name is not None:
                _locks_folder().mkdir(parents=True, exist_ok=True)
                lock_file = _locks_folder() / f"{name}@{version}@{uuid.uuid4().hex}"
                lock = FileLock(lock_file).acquire()
                stack.callback(lock_file.unlink, missing_ok=True)
                stack.enter_context(lock)
        yield


def _runs_folder(name: str, version: int | None) -> Path:
    return home_folder() / "used-by" / f"{name}@{version}"


def record_run(name: str | None, version: int | None, run: AnyPath) -> None:
    """Records that a run used this version, so that deleting the version can warn about it."""
    with suppress(OSError):
        if name is not None:
            folder = _runs_folder(name, version)
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / hashlib.sha256(str(run).encode()).hexdigest()[:16], str(run))


def runs_that_used(name: str, version: int) -> list[str]:
    """The runs that were recorded for this version, except those whose local folder is gone."""
    runs = (record.read_text("utf-8") for record in _runs_folder(name, version).glob("[!.]*"))
    return sorted(run for run in runs if "://" in run or Path(run).is_dir())


def is_in_use(name: str, version: int) -> bool:
    for lock_file in _locks_folder().glob(f"{name}@{version}@*"):
        try:
            with FileLock(lock_file, blocking=False):
                lock_file.unlink(missing_ok=True)
        except Timeout:
            return True
    return False
