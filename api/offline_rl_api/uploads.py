"""Files that clients have sent. Each is kept for a day or, once it is imported, for a week."""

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
_VERSIONS = ".versions"
"""In an imported upload's folder: the dataset versions that were made from it."""
_IMPORTED_SECONDS = 7 * 24 * 3600
_BYTES_BETWEEN_CHECKS = 8 * 2**20


def is_upload(source: str) -> bool:
    return source.startswith(SCHEME)


def _folder(source: str) -> Path:
    return service_folder("uploads", source.removeprefix(SCHEME))


def file_of(source: str) -> Path:
    if re.fullmatch(rf"{SCHEME}[0-9a-f]{{32}}", source):
        for place in ("uploads", "imported"):
            for file in service_folder(place, source.removeprefix(SCHEME)).glob("[!.]*"):
                return file
    raise orl.NotFound(f"There is no {source}. An upload is kept for a day, or a week once imported. Send it again.")


def source_of(path: str) -> str | None:
    """The upload at this path, as a dataset's origin names it, if it is still there."""
    source = SCHEME + Path(path).parent.name
    with suppress(orl.NotFound):
        file_of(source)
        return source
    return None


def remove(source: str) -> None:
    shutil.rmtree(file_of(source).parent, ignore_errors=True)


def set_aside(source: str, version: str) -> None:
    """Keeps an upload that has been imported, in case the options turn out to be wrong."""
    folder = service_folder("imported", source.removeprefix(SCHEME))
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        _folder(source).rename(folder)
    with (folder / _VERSIONS).open("a") as versions:
        print(version, file=versions)
    os.utime(folder)


def remove_orphaned() -> None:
    """Removes the imported uploads whose dataset versions have all been deleted."""
    for file in service_folder("imported").glob(f"*/{_VERSIONS}"):
        versions = file.read_text().split()
        if versions and not any(map(_exists, versions)):
            shutil.rmtree(file.parent, ignore_errors=True)


def _exists(version: str) -> bool:
    name, _, number = version.partition("@")
    with suppress(orl.NotFound):
        return any(row["version"] == int(number) for row in orl.list_datasets(name=name))
    return False


def remove_unused(sources_in_use: Iterable[str]) -> None:
    in_use = {source.removeprefix(SCHEME) for source in sources_in_use}
    remove_stale(service_folder("uploads"), in_use)
    remove_stale(service_folder("imported"), in_use, _IMPORTED_SECONDS)
    remove_orphaned()


def remove_partial() -> None:
    """Removes the unfinished uploads that a killed server left behind."""
    for file in service_folder("uploads").glob(f"*/{_PARTIAL}"):
        shutil.rmtree(file.parent, ignore_errors=True)


def list_finished() -> list[dict[str, str | int]]:
    uploads: list[dict[str, str | int]] = []
    for file in sorted(service_folder("uploads").glob("*/[!.]*")):
        with suppress(FileNotFoundError):
            uploads.append({"source": SCHEME + file.parent.name, "filename": file.name, "bytes": file.stat().st_size})
    return uploads


def _total_bytes() -> int:
    total = 0
    for file in service_folder("uploads").glob("*/*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


class Upload:
    """A file being received. It becomes visible at `finish`, and is removed if the `with` block raises."""

    def __init__(self, filename: str, room: int) -> None:
        if not re.fullmatch(r"[^./\\][^/\\]*", filename) or not filename.isprintable() or len(filename.encode()) > 200:
            raise orl.InputError(f"{filename!r} cannot name an upload. Give a file's name, without any folder.")
        self.source = SCHEME + uuid.uuid4().hex
        self.filename = filename
        self.bytes = 0
        self._room = room
        self._bytes_at_last_check = 0
        self._folder = _folder(self.source)

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True)
        self._file = (self._folder / _PARTIAL).open("wb")
        return self

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        if error_type is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._file.close()

    def write(self, chunk: bytes) -> None:
        self.bytes += self._file.write(chunk)
        if self.bytes - self._bytes_at_last_check > _BYTES_BETWEEN_CHECKS:
            self._check_room()

    def finish(self) -> None:
        if not self.bytes:
            raise orl.InputError(f"{self.filename} is empty.")
        self._check_room()
        os.fsync(self._file.fileno())
        (self._folder / _PARTIAL).rename(self._folder / self.filename)

    def _check_room(self) -> None:
        self._file.flush()
        self._bytes_at_last_check = self.bytes
        if _total_bytes() > self._room:
            raise Busy(f"The {self._room:,} bytes for uploads are taken. Import or delete some.")
