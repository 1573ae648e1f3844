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
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from offline_rl.errors import InputError
from offline_rl.sources.size_limits import check_expansion

_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.CompressedInputStream(str(path), "zstd"),
    b"\x04\x22\x4d\x18": lambda path: pa.CompressedInputStream(str(path), "lz4"),
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_BROKEN = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, pa.ArrowException)
_LITTER = ("thumbs.db", "desktop.ini")
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class SourceFile:
    name: str
    """What messages call it."""
    path: Path
    """Where its content is: the file itself, or its unpacked copy."""
    short_name: str
    """Its place within the source."""
    place: str
    """Its absolute path, through any archive."""
    stored_bytes: int = 0
    """How much of its start was imported before."""

    def head(self, size: int = 16) -> bytes:
        with self.path.open("rb") as file:
            return file.read(size)

    def checksum(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def natural_order(text: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if at % 2 else part
        for at, part in enumerate(re.split(r"(\d+)", text))
    ]


def _is_litter(relative: str) -> bool:
    """What Spark, macOS, Windows and Office leave beside the data."""
    parts = PurePosixPath(relative).parts
    return any(part.startswith((".", "_", "~$")) for part in parts) or parts[-1].lower() in _LITTER


def find_files(
    path: Path, name_of: Callable[[Path], str], scratch: Path, max_expansion: int, check: Callable[[list[Path]], None]
) -> list[SourceFile]:
    """`check` sees the files before any is opened."""
    if path.is_file():
        found = [(path, path.name)]
    elif path.is_dir():
        found = _files_in(path)
    else:
        matches = [Path(own) for own in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        if not matches:
            raise InputError(
                f"{path} does not exist." if glob.escape(str(path)) == str(path) else f"Nothing matches {path}."
            )
        root = next(parent for parent in path.parents if glob.escape(str(parent)) == str(parent))
        inside = {
            own for match in matches for own in ([own for own, _ in _files_in(match)] if match.is_dir() else [match])
        }
        found = [(own, own.relative_to(root).as_posix()) for own in inside]
        found = [(own, short) for own, short in found if not _is_litter(short)]
    check([own for own, _ in found])
    files = [
        unpacked
        for own, short in sorted(found, key=lambda pair: natural_order(pair[1]))
        for unpacked in _unpack(
            SourceFile(name_of(own), own.resolve(), short, name_of(own.absolute())), scratch, max_expansion
        )
    ]
    if not files:
        raise InputError(f"{name_of(path)} holds no data files.")
    return files


def _files_in(folder: Path) -> list[tuple[Path, str]]:
    named = ((own, own.relative_to(folder).as_posix()) for own in folder.rglob("*") if own.is_file())
    return [(own, short) for own, short in named if not _is_litter(short)]


def _unpack(
    file: SourceFile, scratch: Path, max_expansion: int, outer: SourceFile | None = None
) -> Iterator[SourceFile]:
    """Copies get names of our own, so no member can be written outside the scratch folder."""
    try:
        head, stored = file.head(), (outer or file).path.stat().st_size
        if opener := next((own for magic, own in _DECOMPRESSORS.items() if head.startswith(magic)), None):
            with opener(file.path) as stream:
                yield replace(file, path=_copy(stream, file.name, scratch, stored, max_expansion))
        elif head.startswith(b"PK\x03\x04") and not (is_npz(file) or is_workbook(file)):
            if outer is not None:
                raise InputError(f"{file.name} is an archive within an archive. Unpack it first.")
            yield from _unzip(file, scratch, max_expansion)
        else:
            yield file
    except _BROKEN as error:
        raise InputError(f"{file.name} is cut off, damaged or unreadable ({error}). Copy it again.") from None


def is_npz(file: SourceFile) -> bool:
    with zipfile.ZipFile(file.path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def is_workbook(file: SourceFile) -> bool:
    with zipfile.ZipFile(file.path) as archive:
        return "xl/workbook.xml" in archive.namelist()


def _unzip(file: SourceFile, scratch: Path, max_expansion: int) -> Iterator[SourceFile]:
    stored, unpacked = file.path.stat().st_size, 0
    with zipfile.ZipFile(file.path) as archive:
        if "[Content_Types].xml" in archive.namelist():
            raise InputError(f"{file.name} is an Office document, but no workbook. Save the table as xlsx or CSV.")
        members = [own for own in archive.filelist if not own.is_dir() and not _is_litter(own.filename)]
        check_expansion(file.name, stored, sum(own.file_size for own in members), max_expansion)
        for member in sorted(members, key=lambda own: natural_order(own.filename)):
            name = f"{member.filename} in {file.name}"
            with archive.open(member) as stream:
                copy = SourceFile(
                    name,
                    _copy(stream, name, scratch, stored, max_expansion),
                    member.filename,
                    f"{file.place}/{member.filename}",
                )
            for inner in _unpack(copy, scratch, max_expansion, file):
                check_expansion(file.name, stored, unpacked := unpacked + inner.path.stat().st_size, max_expansion)
                yield inner


def _copy(stream: IO[bytes], name: str, scratch: Path, stored: int, max_expansion: int) -> Path:
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
        while chunk := stream.read(_CHUNK_BYTES):
            check_expansion(name, stored, copy.tell() + len(chunk), max_expansion)
            copy.write(chunk)
    return Path(copy.name)
