"""Remembers which files a dataset holds, so that an import or an append takes each row once."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import SourceFile

Record = Mapping[str, Any]

_MIN_PREFIX_BYTES = 1024
"""A shorter file could be a prefix of another by chance."""
_CHUNK_BYTES = 2**20


def new_files(
    files: Sequence[SourceFile], imported: Sequence[Record], keep_copies: bool = False
) -> tuple[dict[SourceFile, Record], list[str]]:
    """Returns the files with new content, each with its record for the manifest, and warnings."""
    contents = {(record["sha256"], record["folders"]) for record in imported}
    places = {record["place"] for record in imported}
    records = {file: _record(file) for file in files}
    unseen = {file: record for file, record in records.items() if (record["sha256"], record["folders"]) not in contents}
    duplicates = {} if keep_copies else _find_duplicates(unseen)
    new = {}
    for file, record in unseen.items():
        if file in duplicates:
            continue
        stored_bytes = max((earlier["bytes"] for earlier in _find_prefixes(file, record, imported)), default=0)
        if not stored_bytes and record["place"] in places:
            raise changed_file_error(file)
        new[replace(file, stored_bytes=stored_bytes)] = record
    names = [f"{file.short_name} (in {other.short_name})" for file, other in duplicates.items()]
    warning = f"Files whose whole content is in another, which were left out: {len(names):,} ({listing(names, 3)})."
    return new, [warning] if names else []


def changed_file_error(file: SourceFile) -> InputError:
    return InputError(
        f"{file.name} has changed since it was imported, so appending it could repeat rows. "
        f"Import everything again without {cure(append=...)}, or put the new rows in a file with a name of its own."
    )


def _record(file: SourceFile) -> Record:
    relative = PurePosixPath(file.short_name)
    # Hive folders hold columns, so they are part of the content.
    folders = "/".join(part for part in relative.parent.parts if "=" in part)
    size = file.path.stat().st_size
    return {"name": relative.name, "place": file.place, "folders": folders, "bytes": size, "sha256": file.checksum()}


def _find_duplicates(records: Mapping[SourceFile, Record]) -> dict[SourceFile, SourceFile]:
    """Maps each file that is a copy or a prefix of another to that other. Of copies, the shortest name is kept."""
    by_head: defaultdict[tuple[str, bytes], list[SourceFile]] = defaultdict(list)
    for file in sorted(records, key=lambda file: (-records[file]["bytes"], len(file.short_name))):
        by_head[records[file]["folders"], file.head(_MIN_PREFIX_BYTES)].append(file)
    duplicates: dict[SourceFile, SourceFile] = {}
    for group in by_head.values():
        for index, file in enumerate(group):
            others = group[index + 1 :]
            if others and file not in duplicates:
                prefixes = _find_prefixes(file, records[file], (records[other] for other in others))
                checksums = {record["sha256"] for record in (records[file], *prefixes)}
                duplicates |= {other: file for other in others if records[other]["sha256"] in checksums}
    return duplicates


def _find_prefixes(file: SourceFile, record: Record, others: Iterable[Record]) -> list[Record]:
    """Returns the `others` that are prefixes of this file and end at a line break, like earlier cumulative exports."""
    shorter = [
        other
        for other in others
        if other["folders"] == record["folders"]
        and other["bytes"] < record["bytes"]
        and (other["bytes"] >= _MIN_PREFIX_BYTES or other["name"] == record["name"])
    ]
    digest = hashlib.sha256()
    prefixes = []
    with file.path.open("rb") as stream:
        for other in sorted(shorter, key=lambda other: other["bytes"]):
            while chunk := stream.read(min(other["bytes"] - stream.tell(), _CHUNK_BYTES)):
                digest.update(chunk)
            if digest.hexdigest() == other["sha256"]:
                stream.seek(max(other["bytes"] - 2, 0))
                around_end = stream.read(3)
                if b"\r" in around_end or b"\n" in around_end:
                    prefixes.append(other)
                stream.seek(other["bytes"])
    return prefixes
