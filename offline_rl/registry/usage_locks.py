"""Marks the versions that are being trained on, so that they are not deleted. A mark dies with its process."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.home import home_folder


def _marks() -> Path:
    return home_folder() / "locks" / "datasets"


@contextmanager
def using(name: str | None, version: int | None) -> Iterator[None]:
    with ExitStack() as stack:
        # Nothing can be deleted from a home that cannot be written.
        with suppress(OSError):
            if name is not None:
                _marks().mkdir(parents=True, exist_ok=True)
                lock = FileLock(mark := _marks() / f"{name}@{version}@{uuid.uuid4().hex}").acquire()
                stack.callback(mark.unlink, missing_ok=True)
                stack.enter_context(lock)
        yield


def _notes(name: str, version: int | None) -> Path:
    return home_folder() / "used-by" / f"{name}@{version}"


def note_run(name: str | None, version: int | None, run: AnyPath) -> None:
    with suppress(OSError):
        if name is not None:
            _notes(name, version).mkdir(parents=True, exist_ok=True)
            write_atomically(_notes(name, version) / hashlib.sha256(str(run).encode()).hexdigest()[:16], str(run))


def runs_that_used(name: str, version: int) -> list[str]:
    """Without those whose local folder is gone."""
    runs = (note.read_text("utf-8") for note in _notes(name, version).glob("[!.]*"))
    return sorted(run for run in runs if "://" in run or Path(run).is_dir())


def is_in_use(name: str, version: int) -> bool:
    for mark in _marks().glob(f"{name}@{version}@*"):
        try:
            with FileLock(mark, blocking=False):
                mark.unlink(missing_ok=True)
        except Timeout:
            return True
    return False
