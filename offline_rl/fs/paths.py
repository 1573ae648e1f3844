"""Paths that are local or in object storage, and the operations that differ between the two."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from offline_rl.errors import InputError
from offline_rl.fs.remote import RemotePath

AnyPath = Path | RemotePath

_URI = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_FLATTENED_URI = re.compile(r"(s3|gs|gcs|abfss?|hdfs):/", re.IGNORECASE)


def locate(place: AnyPath | str) -> AnyPath:
    """A Path, or for a URI an object with the part of pathlib that makes sense in object storage."""
    if isinstance(place, RemotePath):
        return place
    is_file_uri = isinstance(place, str) and place.startswith("file://")
    if isinstance(place, str) and _URI.match(place) and not is_file_uri:
        return RemotePath.parse(place)
    if _FLATTENED_URI.match(str(place)):
        raise InputError(f"{place} looks like a URI that has lost a slash, as it does in a Path. Give it as text.")
    try:
        if is_file_uri:
            from urllib.request import url2pathname

            place = url2pathname(urlparse(str(place)).path)
        if "\0" in str(place):
            raise ValueError("it holds a NUL")
        return Path(place).expanduser()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{place!r} is not a path: {error}") from None


def entries(folder: AnyPath) -> list[AnyPath]:
    """A folder's entries, sorted by name. Empty if the folder does not exist."""
    with suppress(FileNotFoundError):
        return sorted(folder.iterdir(), key=lambda path: path.name)
    return []


def open_input(path: AnyPath) -> Any:
    """Opens a seekable Arrow file for reading."""
    import pyarrow as pa

    return path.open_input() if isinstance(path, RemotePath) else pa.OSFile(str(path))


def remove_tree(folder: AnyPath) -> None:
    if isinstance(folder, RemotePath):
        folder.remove_tree()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def share_file(source: AnyPath, target: AnyPath) -> None:
    """Copies an immutable file as cheaply as possible: by a hard link or a server-side copy where there is one."""
    if isinstance(target, RemotePath):
        if isinstance(source, RemotePath) and (source.store, source.query) == (target.store, target.query):
            source.copy_within_store(target)
        else:
            target.write_bytes(source.read_bytes())
    elif isinstance(source, RemotePath):
        source.download(target)
    else:
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)
