"""Reads a few of a trajectory's rows, however long it is."""

from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.storage.manifest import DataFile
from offline_rl.storage.parquet import open_parquet
from offline_rl.storage.paths import AnyPath


def stored_rows(folder: AnyPath, file: DataFile, spaces: AgentSpaces, rows: range) -> list[dict[str, Any]]:
    """`rows` counts within the file. Categories are given as their words."""
    bounds = np.cumsum([0, *file.row_groups])
    first, last = np.searchsorted(bounds, [rows.start, rows.stop - 1], side="right") - 1
    with open_parquet(folder / file.path) as parquet:
        table = parquet.read_row_groups(range(first, last + 1), use_threads=False)
    table = table.slice(rows.start - bounds[first], len(rows))
    for name, words in spaces.naming.vocabularies.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(words).take(table[name]))
    return list(table.to_pylist())
