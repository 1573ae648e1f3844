"""Writes that are seen whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from offline_rl.storage.paths import AnyPath


def _sibling(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{purpose}")


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields where to write a file that takes the place of `path` if the block succeeds."""
    partial = _sibling(path, "partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: AnyPath, content: str | bytes | memoryview) -> None:
    encoded = content.encode() if isinstance(content, str) else content
    with staged_file(path) if isinstance(path, Path) else nullcontext(path) as target:
        target.write_bytes(encoded)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `path` if the block succeeds, and is removed if not."""
    staging, replaced = _sibling(path, "partial"), _sibling(path, "replaced")
    staging.mkdir(parents=True)
    try:
        yield staging
        if path.exists():
            path.rename(replaced)
        staging.rename(path)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_folder(path: AnyPath, files: Mapping[str, str | bytes]) -> None:
    """Object storage cannot rename a folder, so readers must take the last file as the sign that all are there."""
    with staged_folder(path) if isinstance(path, Path) else nullcontext(path) as target:
        target.mkdir(exist_ok=True)
        for name, content in files.items():
            write_atomically(target / name, content)


def remove_leftovers(folder: AnyPath) -> None:
    """Of writes whose process was killed. Nothing may be writing in the folder."""
    if not isinstance(folder, Path):
        return
    for path in [*folder.glob(".*.partial"), *folder.glob(".*.replaced")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
