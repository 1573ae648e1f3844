"""Without `output_max_rows_per_file`, each write of RLlib's recorder repeats all the rows of those before it."""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import Any

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.foreign_parquet import open_foreign
from offline_rl.sources.tables.sheets import parquet_sheets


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
            for table in (table for sheet in parquet_sheets(file) for table in sheet.read()):
                if number < len(table):
                    return dict(table.slice(number, 1).to_pylist()[0])
                number -= len(table)
        return {}

    def is_repeated_in(self, later: "_Write") -> bool:
        """Given that the two start with the same row."""
        first, last = self.row(0), self.row(self.rows - 1)
        # An agent that goes round in a circle can fill two files with the same rows.
        goes_round = "obs" in first and (last["eps_id"], last["new_obs"]) == (first["eps_id"], first["obs"])
        return self.rows + goes_round <= later.rows and repr(last) == repr(later.row(self.rows - 1))


def without_repeated_writes(files: list[SourceFile], stored: Collection[str]) -> tuple[list[SourceFile], list[str]]:
    """With warnings. `stored` are the places of the files that were imported before."""
    folders: dict[PurePosixPath, list[SourceFile]] = {}
    for file in files:
        folders.setdefault(PurePosixPath(file.short_name).parent, []).append(file)
    is_one_write = len(folders) == 1 and PurePosixPath(files[0].name).parent.name.startswith("run-")
    groups = folders.values() if len(folders) > 1 or is_one_write else [[file] for file in files]
    longest: dict[str, _Write] = {}
    repeated = []
    for write in (write for write in map(_Write, groups) if write.rows):
        start = repr(write.row(0))
        if start in longest and longest[start].is_repeated_in(write):
            repeated.append(longest[start])
        longest[start] = write
    left_out = {file for write in repeated for file in write.files}
    if clash := next((file for file in files if file in left_out and file.place in stored), None):
        raise InputError(f"Newer files repeat the rows of {clash.name}. Import everything again without --append.")
    warning = f"Rows that RLlib wrote again in later files, left out: {sum(write.rows for write in repeated):,}."
    return [file for file in files if file not in left_out], [warning] if repeated else []
