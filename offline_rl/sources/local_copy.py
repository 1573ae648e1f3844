"""Copies a source from object storage to the scratch folder, since HDF5, zip and Minari need real files."""

import glob
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from offline_rl.errors import InputError
from offline_rl.fs.remote import RemotePath
from offline_rl.sources.files import VIDEO_SUFFIXES

_PARALLEL_DOWNLOADS = 8
_MINARI_FILES = ("metadata.json", "main_data.hdf5")


@dataclass(frozen=True)
class LocalCopy:
    root: RemotePath
    folder: Path
    """The copy of `root`."""
    path: Path
    """The local path to read: the copied file if the source is one file, otherwise `folder`."""

    def name_of(self, copy: Path) -> str:
        return str(self.root / copy.relative_to(self.folder).as_posix())


def copy_to_scratch(source: RemotePath, scratch: Path, video: bool = True) -> LocalCopy:
    """`source` is a file, a folder or a glob. Without `video`, videos are not downloaded."""
    is_file = source.is_file()
    root, files = (source.parent, [source]) if is_file else _list_files(source)
    if is_file and source.name in _MINARI_FILES:
        files = root.files()
    folder = scratch / "source"
    copies = []
    files = [file for file in files if video or file.suffix not in VIDEO_SUFFIXES]
    for file in files:
        parts = _parts_below(root, file)
        if ".." in parts:
            raise InputError(f"{file} has '..' in its name, and cannot be copied safely. Rename it.")
        copies.append(folder.joinpath(*parts))
        copies[-1].parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as threads:
        list(threads.map(RemotePath.download, files, copies))
    return LocalCopy(root, folder, folder / source.name if is_file else folder)


def _parts_below(root: RemotePath, file: RemotePath) -> list[str]:
    return file.key.removeprefix(root.key).strip("/").split("/")


def _list_files(source: RemotePath) -> tuple[RemotePath, list[RemotePath]]:
    """Returns the folder, or the part of the glob before its first wildcard, and the matching files below it."""
    if files := source.files():
        return source, files
    parts = source.key.split("/")
    literal_parts = list(takewhile(lambda part: glob.escape(part) == part, parts))
    if literal_parts == parts:
        raise InputError(f"{source} does not exist, or holds no files.")
    root = RemotePath(source.store, "/".join(literal_parts), source.query, source.options)
    files = [file for file in root.files() if _matches(_parts_below(root, file), parts[len(literal_parts) :])]
    if not files:
        raise InputError(f"Nothing matches {source}.")
    return root, files


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches the file, or a folder that holds it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
