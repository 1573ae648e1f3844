"""Marks the versions that are being trained on, so that they are not deleted. A mark dies with its process."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from offline_rl.registry.home import home_folder


def _marks() -> Path:
    return home_folder() / "locks" / "datasets"


@contextmanager
def using(name: str | None, version: int | None) -> Iterator[None]:
    if name is None:
        yield
        return
    _marks().mkdir(parents=True, exist_ok=True)
    mark = _marks() / f"{name}@{version}@{uuid.uuid4().hex}"
    try:
        with FileLock(mark):
            yield
    finally:
        mark.unlink(missing_ok=True)


def is_in_use(name: str, version: int) -> bool:
    for mark in _marks().glob(f"{name}@{version}@*"):
        try:
            with FileLock(mark, blocking=False):
                mark.unlink(missing_ok=True)
        except Timeout:
            return True
    return False
