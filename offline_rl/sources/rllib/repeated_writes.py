"""Drops the rows that RLlib's recorder wrote more than once.

Without `output_max_rows_per_file`, each of its writes repeats all the rows of the earlier ones.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.imported_files import Record, new_files
from offline_rl.sources.tables.streams import parquet_streams
from offline_rl.sources.untrusted_parquet import open_untrusted_parquet


class _Write:
    """The Parquet files of one write, in order."""

    def __init__(self, files: Sequence[SourceFile]) -> None:
        self.files = files
        self._row_counts: list[int] = []
        for file in files:
            with open_untrusted_parquet(file.path, file.name) as (parquet, _):
                self._row_counts.append(parquet.metadata.num_rows)
        self.rows = sum(self._row_counts)

    def row(self, index: int) -> dict[str, Any]:
        for file, row_count in zip(self.files, self._row_counts, strict=True):
            if index >= row_count:
                index -= row_count
                continue
            for table in (table for stream in parquet_streams(file) for table in stream.read()):
                if index < len(table):
                    return dict(table.slice(index, 1).to_pylist()[0])
                index -= len(table)
        return {}

    @cached_property
    def first_row_hash(self) -> str:
        return hashlib.sha256(repr(self.row(0)).encode()).hexdigest()[:16]

    @property
    def is_cycle(self) -> bool:
        """Whether the rows end where they began. An agent in such a cycle can really fill two files with equal rows."""
        first, last = self.row(0), self.row(self.rows - 1)
        return "obs" in first and (last["eps_id"], last["new_obs"]) == (first["eps_id"], first["obs"])

    def is_repeated_in(self, other: "_Write", is_later: bool) -> bool:
        """Assumes that `other` starts with the same row, and is no shorter."""
        if self.is_cycle and not (is_later and self.rows < other.rows):
            return False
        return repr(self.row(self.rows - 1)) == repr(other.row(self.rows - 1))


def _group_writes(files: Sequence[SourceFile]) -> list[_Write]:
    """Groups files into writes. RLlib gives each write a folder, but users may have gathered them as one file each."""
    folders: dict[PurePosixPath, list[SourceFile]] = {}
    for file in files:
        folders.setdefault(PurePosixPath(file.name).parent, []).append(file)
    writes = []
    for folder, members in folders.items():
        is_flat = len(folders) == 1 and not folder.name.startswith("run-")
        first = _Write(members[:1])
        if is_flat or (
            first.rows
            and not first.is_cycle
            and all(_Write([file]).first_row_hash == first.first_row_hash for file in members)
        ):
            writes += [_Write([file]) for file in members]
        else:
            writes.append(_Write(members))
    return [write for write in writes if write.rows]


def new_writes(files: Sequence[SourceFile], imported: Sequence[Record]) -> tuple[dict[SourceFile, Record], list[str]]:
    """Like `new_files`, but keeps equal files: RLlib writes few rows to a file, often one, so they may be two steps."""
    writes = _group_writes(files)
    repeated = []
    longest: dict[str, int] = {}
    for index, write in sorted(enumerate(writes), key=lambda pair: pair[1].rows):
        shorter = longest.get(write.first_row_hash)
        if shorter is not None and writes[shorter].is_repeated_in(write, is_later=index > shorter):
            repeated.append(writes[shorter])
        longest[write.first_row_hash] = index
    left_out = {file for write in repeated for file in write.files}
    records, _ = new_files([file for file in files if file not in left_out], imported, keep_copies=True)
    imported_places = {record.get("place") for record in imported}
    imported_starts = {record.get("start") for record in imported}
    for write in writes:
        if records.keys().isdisjoint(write.files):
            continue
        first_file = write.files[0]
        if write.first_row_hash in imported_starts or not imported_places.isdisjoint(file.place for file in left_out):
            raise InputError(
                f"{first_file.name} repeats stored rows. Import everything again without {cure(append=...)}."
            )
        if first_file in records:
            records[first_file] = {**records[first_file], "start": write.first_row_hash}
    warning = f"Rows that RLlib wrote again in later files, left out: {sum(write.rows for write in repeated):,}."
    return records, [warning] if repeated else []
