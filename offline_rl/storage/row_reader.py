"""Reads a few of a trajectory's rows, however long it is."""

from typing import Any

import numpy as np

from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.fs.paths import AnyPath
from offline_rl.storage.manifest import DataFile
from offline_rl.storage.parquet import open_parquet
from offline_rl.storage.reader import in_words


def stored_rows(folder: AnyPath, file: DataFile, spaces: AgentSpaces, rows: range) -> list[dict[str, Any]]:
    """`rows` counts within the file. Categories are given as their words."""
    bounds = np.cumsum([0, *file.row_groups])
    first, last = np.searchsorted(bounds, [rows.start, rows.stop - 1], side="right") - 1
    with open_parquet(folder / file.path) as parquet:
        table = parquet.read_row_groups(range(first, last + 1), use_threads=False)
    return list(in_words(table.slice(rows.start - bounds[first], len(rows)), spaces).to_pylist())
