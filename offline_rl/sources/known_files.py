"""Remembers which files a dataset holds, so that appending takes each once."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile

Record = Mapping[str, Any]


def new_files(files: Sequence[SourceFile], known: Sequence[Record]) -> dict[SourceFile, Record]:
    """The files whose content is new, with what to remember of each."""
    contents, places = {(own["sha256"], own["folders"]) for own in known}, {own["place"] for own in known}
    by_name = {own["name"]: own for own in known}
    new: dict[SourceFile, Record] = {}
    for file in files:
        short, size = PurePosixPath(file.short_name), file.path.stat().st_size
        # Hive folders hold columns, so they are part of the content.
        folders = "/".join(part for part in short.parent.parts if "=" in part)
        record = {"name": short.name, "place": file.place, "folders": folders}
        if ((checksum := file.checksum()), folders) in contents:
            continue
        earlier = by_name.get(short.name)
        grew = earlier and earlier["folders"] == folders and file.checksum(earlier["bytes"]) == earlier["sha256"]
        if grew or record["place"] in places:
            raise InputError(
                f"{file.name} has grown or changed since it was imported, so appending it could repeat rows. "
                "Import everything again without --append, or put the new rows in a file with a name of its own."
            )
        new[file] = record | {"bytes": size, "sha256": checksum}
    return new
