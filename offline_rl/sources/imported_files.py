"""Remembers which files a dataset holds, so that an import or an append takes each row once."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import SourceFile

Record = Mapping[str, Any]

_FEWEST_BYTES = 1024
"""A shorter file could be the start of another by chance."""
_CHUNK_BYTES = 2**20


def new_files(
    files: Sequence[SourceFile], known: Sequence[Record], keep_copies: bool = False
) -> tuple[dict[SourceFile, Record], list[str]]:
    """The files with new content, each with what to remember of it, and warnings."""
    contents, places = (
        {(record["sha256"], record["folders"]) for record in known},
        {record["place"] for record in known},
    )
    records = {file: _record(file) for file in files}
    fresh = {file: record for file, record in records.items() if (record["sha256"], record["folders"]) not in contents}
    repeats = {} if keep_copies else _repeats(fresh)
    new = {}
    for file, record in fresh.items():
        if file in repeats:
            continue
        start = max((earlier["bytes"] for earlier in _starts_of(file, record, known)), default=0)
        if not start and record["place"] in places:
            raise changed(file)
        new[replace(file, stored_bytes=start)] = record
    names = [f"{file.short_name} (in {other.short_name})" for file, other in repeats.items()]
    warning = f"Files whose whole content is in another, which were left out: {len(names):,} ({listing(names, 3)})."
    return new, [warning] if names else []


def changed(file: SourceFile) -> InputError:
    return InputError(
        f"{file.name} has changed since it was imported, so appending it could repeat rows. "
        "Import everything again without --append, or put the new rows in a file with a name of its own."
    )


def _record(file: SourceFile) -> Record:
    short = PurePosixPath(file.short_name)
    # Hive folders hold columns, so they are part of the content.
    folders = "/".join(part for part in short.parent.parts if "=" in part)
    size = file.path.stat().st_size
    return {"name": short.name, "place": file.place, "folders": folders, "bytes": size, "sha256": file.checksum()}


def _repeats(records: Mapping[SourceFile, Record]) -> dict[SourceFile, SourceFile]:
    """Each file that is a copy or the start of another, with that one. Of copies, the shortest name is kept."""
    alike: defaultdict[tuple[str, bytes], list[SourceFile]] = defaultdict(list)
    for file in sorted(records, key=lambda file: (-records[file]["bytes"], len(file.short_name))):
        alike[records[file]["folders"], file.head(_FEWEST_BYTES)].append(file)
    repeats: dict[SourceFile, SourceFile] = {}
    for group in alike.values():
        for number, file in enumerate(group):
            if file not in repeats and (others := group[number + 1 :]):
                starts = _starts_of(file, records[file], (records[other] for other in others))
                checksums = {record["sha256"] for record in (records[file], *starts)}
                repeats |= {other: file for other in others if records[other]["sha256"] in checksums}
    return repeats


def _starts_of(file: SourceFile, record: Record, others: Iterable[Record]) -> list[Record]:
    """Those of the other files that this one goes on from at the end of a line, as a cumulative export does."""
    shorter = [
        other
        for other in others
        if other["folders"] == record["folders"]
        and other["bytes"] < record["bytes"]
        and (other["bytes"] >= _FEWEST_BYTES or other["name"] == record["name"])
    ]
    digest, found = hashlib.sha256(), []
    with file.path.open("rb") as stream:
        for other in sorted(shorter, key=lambda other: other["bytes"]):
            while chunk := stream.read(min(other["bytes"] - stream.tell(), _CHUNK_BYTES)):
                digest.update(chunk)
            if digest.hexdigest() == other["sha256"]:
                stream.seek(max(other["bytes"] - 2, 0))
                found += [other] if {*stream.read(4)[:3]} & {*b"\r\n"} else []
                stream.seek(other["bytes"])
    return found
