"""A lock, which ends with its process, keeps a dataset version that is in use from being deleted."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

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


def is_in_use(name: str, version: int) -> bool:
    for lock_file in _locks_folder().glob(f"{name}@{version}@*"):
        try:
            with FileLock(lock_file, blocking=False):
                lock_file.unlink(missing_ok=True)
        except Timeout:
            return True
    return False
