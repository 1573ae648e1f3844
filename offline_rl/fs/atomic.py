"""Atomic writes: readers see the old file or folder, or the complete new one."""

import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from offline_rl.fs.paths import AnyPath, share_file


def _temporary_sibling(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{purpose}")


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces `path` if the block succeeds."""
    partial = _temporary_sibling(path, "partial")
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
    """Yields an empty folder, which replaces `path` if the block succeeds and is removed if not."""
    staging, replaced = _temporary_sibling(path, "partial"), _temporary_sibling(path, "replaced")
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
    """Writes `files` into a folder, and keeps the other files that are there.

    Object storage cannot rename a folder, so readers must take the last file as the sign that all are there.
    """
    with staged_folder(path) if isinstance(path, Path) else nullcontext(path) as target:
        target.mkdir(exist_ok=True)
        if isinstance(path, Path) and isinstance(target, Path) and path.is_dir():
            _link_other_files(path, target, files)
        for name, content in files.items():
            write_atomically(target / name, content)


def _link_other_files(folder: Path, staging: Path, replaced_names: Collection[str]) -> None:
    shutil.copytree(
        folder,
        staging,
        symlinks=True,
        ignore=lambda parent, _: replaced_names if Path(parent) == folder else (),
        copy_function=lambda source, target: share_file(Path(source), Path(target)),
        dirs_exist_ok=True,
    )


def remove_leftovers(folder: AnyPath) -> None:
    """Cleans up after atomic writes whose process was killed. Nothing may be writing in the folder."""
    if not isinstance(folder, Path):
        return
    for path in [*folder.glob(".*.partial"), *folder.glob(".*.replaced")]:
        original = folder / path.name[1:].rsplit(".", 2)[0]
        # A kill between the two renames of `staged_folder` leaves the old folder as the only copy.
        if path.suffix == ".replaced" and not original.exists():
            path.rename(original)
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
