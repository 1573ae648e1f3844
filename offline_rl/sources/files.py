"""Finds the files that a path, a folder or a glob stands for, and unpacks them."""

import bz2
import glob
import gzip
import hashlib
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from offline_rl.errors import InputError
from offline_rl.sources.size_limits import check_expansion

VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".avi", ".mov")
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.CompressedInputStream(str(path), "zstd"),
    b"\x04\x22\x4d\x18": lambda path: pa.CompressedInputStream(str(path), "lz4"),
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException)
_JUNK_NAMES = ("thumbs.db", "desktop.ini")
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class SourceFile:
    name: str
    """The name that messages use."""
    path: Path
    """Where its content is: the file itself, or its unpacked copy."""
    short_name: str
    """Its path relative to the source."""
    place: str
    """Its absolute path, through any archive."""
    stored_bytes: int = 0
    """How many of its leading bytes an earlier import already took."""

    def head(self, size: int = 16) -> bytes:
        with self.path.open("rb") as file:
            return file.read(size)

    def checksum(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def natural_order(text: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    return [
        (len(token.lstrip("0")), token.lstrip("0")) if index % 2 else token
        for index, token in enumerate(re.split(r"(\d+)", text))
    ]


def is_junk(relative: str) -> bool:
    """Whether this is one of the files that Spark, macOS, Windows and Office leave beside the data."""
    parts = PurePosixPath(relative).parts
    return any(part.startswith((".", "_", "~$")) for part in parts) or parts[-1].lower() in _JUNK_NAMES


def find_files(
    path: Path, name_of: Callable[[Path], str], scratch: Path, max_expansion: int, check: Callable[[list[Path]], None]
) -> list[SourceFile]:
    """Lists the data files in natural order, unpacked. `check` is called with their paths before any is opened."""
    if path.is_file():
        short_names = {path: path.name}
    elif path.is_dir():
        short_names = _files_in(path)
    else:
        short_names = _files_matching(path)
    check(list(short_names))
    files: list[SourceFile] = []
    for file_path, short_name in sorted(short_names.items(), key=lambda pair: natural_order(pair[1])):
        file = SourceFile(name_of(file_path), file_path.resolve(), short_name, name_of(file_path.absolute()))
        files += _unpack(file, scratch, max_expansion)
    if not files:
        raise InputError(f"{name_of(path)} holds no data files.")
    return files


def _files_in(folder: Path) -> dict[Path, str]:
    return _short_names((path for path in folder.rglob("*") if path.is_file()), folder)


def _files_matching(pattern: Path) -> dict[Path, str]:
    matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
    if not matches:
        is_glob = glob.escape(str(pattern)) != str(pattern)
        raise InputError(f"Nothing matches {pattern}." if is_glob else f"{pattern} does not exist.")
    root = next(parent for parent in pattern.parents if glob.escape(str(parent)) == str(parent))
    paths: set[Path] = set()
    for match in matches:
        paths.update(_files_in(match) if match.is_dir() else [match])
    return _short_names(paths, root)


def _short_names(paths: Iterable[Path], root: Path) -> dict[Path, str]:
    """Maps each path, except those of junk files, to its name relative to `root`."""
    names = {path: path.relative_to(root).as_posix() for path in paths}
    return {path: name for path, name in names.items() if not is_junk(name)}


def _unpack(
    file: SourceFile, scratch: Path, max_expansion: int, outer: SourceFile | None = None
) -> Iterator[SourceFile]:
    """Decompresses or unzips a file. Copies get generated names, so no member can be written outside `scratch`."""
    try:
        head = file.head()
        compressed_bytes = (outer or file).path.stat().st_size
        if magic := next((magic for magic in _DECOMPRESSORS if head.startswith(magic)), None):
            with _DECOMPRESSORS[magic](file.path) as stream:
                yield replace(file, path=_copy(stream, file.name, scratch, compressed_bytes, max_expansion))
        elif head.startswith(b"PK\x03\x04") and not (is_npz(file) or is_workbook(file)):
            if outer is not None:
                raise InputError(f"{file.name} is an archive within an archive. Unpack it first.")
            yield from _unzip(file, scratch, max_expansion)
        else:
            yield file
    except _READ_ERRORS as error:
        raise InputError(f"{file.name} is cut off, damaged or unreadable ({error}). Copy it again.") from None


def is_npz(file: SourceFile) -> bool:
    with zipfile.ZipFile(file.path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def is_workbook(file: SourceFile) -> bool:
    with zipfile.ZipFile(file.path) as archive:
        return "xl/workbook.xml" in archive.namelist()


def _unzip(file: SourceFile, scratch: Path, max_expansion: int) -> Iterator[SourceFile]:
    compressed_bytes = file.path.stat().st_size
    unpacked_bytes = 0
    with zipfile.ZipFile(file.path) as archive:
        if "[Content_Types].xml" in archive.namelist():
            raise InputError(f"{file.name} is an Office document, but no workbook. Save the table as xlsx or CSV.")
        members = [member for member in archive.filelist if not member.is_dir() and not is_junk(member.filename)]
        check_expansion(file.name, compressed_bytes, sum(member.file_size for member in members), max_expansion)
        for member in sorted(members, key=lambda member: natural_order(member.filename)):
            name = f"{member.filename} in {file.name}"
            with archive.open(member) as stream:
                copy = SourceFile(
                    name,
                    _copy(stream, name, scratch, compressed_bytes, max_expansion),
                    member.filename,
                    f"{file.place}/{member.filename}",
                )
            for inner in _unpack(copy, scratch, max_expansion, file):
                unpacked_bytes += inner.path.stat().st_size
                check_expansion(file.name, compressed_bytes, unpacked_bytes, max_expansion)
                yield inner


def _copy(stream: IO[bytes], name: str, scratch: Path, compressed_bytes: int, max_expansion: int) -> Path:
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
        while chunk := stream.read(_CHUNK_BYTES):
            check_expansion(name, compressed_bytes, copy.tell() + len(chunk), max_expansion)
            copy.write(chunk)
    return Path(copy.name)
