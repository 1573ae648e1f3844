"""Copies a source from object storage to the scratch folder, since HDF5, zip and Minari need real files."""

import glob
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from offline_rl.errors import InputError
from offline_rl.fs.remote import RemotePath

_DOWNLOADS_AT_ONCE = 8
_MINARI_FILES = ("metadata.json", "main_data.hdf5")


@dataclass(frozen=True)
class LocalCopy:
    root: RemotePath
    folder: Path
    """The copy of `root`."""
    path: Path
    """What stands for the source: the copy of its file, or the folder."""

    def name_of(self, copy: Path) -> str:
        return str(self.root / copy.relative_to(self.folder).as_posix())


def copy_to_scratch(source: RemotePath, scratch: Path) -> LocalCopy:
    """`source` is a file, a folder or a glob."""
    is_file = source.is_file()
    root, wanted = (source.parent, [source]) if is_file else _matching(source)
    if is_file and source.name in _MINARI_FILES:
        wanted = root.files()
    folder = scratch / "source"
    copies = []
    for file in wanted:
        if ".." in (parts := _parts_below(root, file)):
            raise InputError(f"{file} has '..' in its name, and cannot be copied safely. Rename it.")
        copies.append(folder.joinpath(*parts))
        copies[-1].parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        list(threads.map(RemotePath.download, wanted, copies))
    return LocalCopy(root, folder, folder / source.name if is_file else folder)


def _parts_below(root: RemotePath, file: RemotePath) -> list[str]:
    return file.key.removeprefix(root.key).strip("/").split("/")


def _matching(source: RemotePath) -> tuple[RemotePath, list[RemotePath]]:
    if files := source.files():
        return source, files
    parts = source.key.split("/")
    plain = list(takewhile(lambda part: glob.escape(part) == part, parts))
    if plain == parts:
        raise InputError(f"{source} does not exist, or holds no files.")
    root = RemotePath(source.store, "/".join(plain), source.query, source.options)
    if not (files := [file for file in root.files() if _matches(_parts_below(root, file), parts[len(plain) :])]):
        raise InputError(f"Nothing matches {source}.")
    return root, files


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches the file, or a folder that holds it."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
