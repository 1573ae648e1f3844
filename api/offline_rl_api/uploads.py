"""Files that clients have sent. Each is kept until it is imported, or for a day."""

import os
import re
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

import offline_rl as orl
from offline_rl_api.exceptions import Busy
from offline_rl_api.service_folders import remove_stale, service_folder

SCHEME = "upload://"
_PARTIAL = ".partial"
_BYTES_BETWEEN_CHECKS = 8 * 2**20


def is_upload(source: str) -> bool:
    return source.startswith(SCHEME)


def _folder(source: str) -> Path:
    return service_folder("uploads", source.removeprefix(SCHEME))


def file_of(source: str) -> Path:
    if re.fullmatch(rf"{SCHEME}[0-9a-f]{{32}}", source):
        for file in _folder(source).glob("*"):
            if file.name != _PARTIAL:
                return file
    raise orl.NotFound(f"There is no {source}. An upload is kept until it is imported, or for a day. Send it again.")


def remove(source: str) -> None:
    shutil.rmtree(file_of(source).parent, ignore_errors=True)


def remove_unused(sources_in_use: Iterable[str]) -> None:
    remove_stale(service_folder("uploads"), {own.removeprefix(SCHEME) for own in sources_in_use})


def remove_partial() -> None:
    """What a killed server was receiving."""
    for file in service_folder("uploads").glob(f"*/{_PARTIAL}"):
        shutil.rmtree(file.parent, ignore_errors=True)


def kept() -> list[dict[str, str | int]]:
    found: list[dict[str, str | int]] = []
    for file in sorted(service_folder("uploads").glob("*/[!.]*")):
        with suppress(FileNotFoundError):
            found.append({"source": SCHEME + file.parent.name, "filename": file.name, "bytes": file.stat().st_size})
    return found


def _bytes_held() -> int:
    total = 0
    for file in service_folder("uploads").glob("*/*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


class Upload:
    """Is there for others only after `finish`, and is removed if its block fails."""

    def __init__(self, filename: str, room: int) -> None:
        if not re.fullmatch(r"[^./\\][^/\\]*", filename) or not filename.isprintable() or len(filename.encode()) > 200:
            raise orl.InputError(f"{filename!r} cannot name an upload. Give a file's name, without any folder.")
        self.source, self.filename, self.bytes = SCHEME + uuid.uuid4().hex, filename, 0
        self._room, self._checked, self._folder = room, 0, _folder(self.source)

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True)
        self._file = (self._folder / _PARTIAL).open("wb")
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._file.close()

    def write(self, chunk: bytes) -> None:
        self.bytes += self._file.write(chunk)
        if self.bytes - self._checked > _BYTES_BETWEEN_CHECKS:
            self._check_room()

    def finish(self) -> None:
        if not self.bytes:
            raise orl.InputError(f"{self.filename} is empty.")
        self._check_room()
        os.fsync(self._file.fileno())
        (self._folder / _PARTIAL).rename(self._folder / self.filename)

    def _check_room(self) -> None:
        self._file.flush()
        self._checked = self.bytes
        if _bytes_held() > self._room:
            raise Busy(f"The {self._room:,} bytes for uploads are taken (serve --upload-room). Import or delete some.")
