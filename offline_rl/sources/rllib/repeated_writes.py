"""Without `output_max_rows_per_file`, each write of RLlib's recorder repeats all the rows of those before it."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.imported_files import Record, new_files
from offline_rl.sources.tables.streams import parquet_streams
from offline_rl.sources.untrusted_parquet import open_foreign


class _Write:
    """The Parquet files of one write, in order."""

    def __init__(self, files: Sequence[SourceFile]) -> None:
        self.files, self._sizes = files, []
        for file in files:
            with open_foreign(file.path, file.name) as (parquet, _):
                self._sizes.append(parquet.metadata.num_rows)
        self.rows = sum(self._sizes)

    def row(self, number: int) -> dict[str, Any]:
        for file, size in zip(self.files, self._sizes, strict=True):
            if number >= size:
                number -= size
                continue
            for table in (table for sheet in parquet_streams(file) for table in sheet.read()):
                if number < len(table):
                    return dict(table.slice(number, 1).to_pylist()[0])
                number -= len(table)
        return {}

    @cached_property
    def start(self) -> str:
        return hashlib.sha256(repr(self.row(0)).encode()).hexdigest()[:16]

    @property
    def goes_round(self) -> bool:
        """An agent that goes round in a circle can fill two files with the same rows."""
        first, last = self.row(0), self.row(self.rows - 1)
        return "obs" in first and (last["eps_id"], last["new_obs"]) == (first["eps_id"], first["obs"])

    def is_repeated_in(self, other: "_Write", is_later: bool) -> bool:
        """Given that the other starts with the same row, and is no shorter."""
        if self.goes_round and not (is_later and self.rows < other.rows):
            return False
        return repr(self.row(self.rows - 1)) == repr(other.row(self.rows - 1))


def _writes(files: Sequence[SourceFile]) -> list[_Write]:
    """RLlib gives each a folder. Users may have put them together, as a file each."""
    folders: dict[PurePosixPath, list[SourceFile]] = {}
    for file in files:
        folders.setdefault(PurePosixPath(file.name).parent, []).append(file)
    writes = []
    for folder, members in folders.items():
        is_flat = len(folders) == 1 and not folder.name.startswith("run-")
        singles, first = (_Write([file]) for file in members), _Write(members[:1])
        if is_flat or (first.rows and not first.goes_round and all(write.start == first.start for write in singles)):
            writes += [_Write([file]) for file in members]
        else:
            writes.append(_Write(members))
    return [write for write in writes if write.rows]


def new_writes(files: Sequence[SourceFile], known: Sequence[Record]) -> tuple[dict[SourceFile, Record], list[str]]:
    """As `new_files`. RLlib writes few rows to a file, often one, so two equal files may well be two steps."""
    writes, repeated = _writes(files), []
    longest: dict[str, int] = {}
    for number, write in sorted(enumerate(writes), key=lambda pair: pair[1].rows):
        if write.start in longest and (before := writes[longest[write.start]]).is_repeated_in(
            write, number > longest[write.start]
        ):
            repeated.append(before)
        longest[write.start] = number
    left_out = {file for write in repeated for file in write.files}
    fresh = new_files([file for file in files if file not in left_out], known, keep_copies=True)[0]
    places, starts = ({record.get(key) for record in known} for key in ("place", "start"))
    for write in (write for write in writes if not fresh.keys().isdisjoint(write.files)):
        if write.start in starts or not places.isdisjoint(file.place for file in left_out):
            raise InputError(f"{write.files[0].name} repeats stored rows. Import everything again without --append.")
        if write.files[0] in fresh:
            fresh[write.files[0]] = {**fresh[write.files[0]], "start": write.start}
    warning = f"Rows that RLlib wrote again in later files, left out: {sum(write.rows for write in repeated):,}."
    return fresh, [warning] if repeated else []
