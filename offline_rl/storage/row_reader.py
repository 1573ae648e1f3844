"""Reads a range of a file's rows, without decoding the whole trajectory."""

from typing import Any

import numpy as np

from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.fs.paths import AnyPath
from offline_rl.storage.manifest import DataFile
from offline_rl.storage.parquet import open_parquet
from offline_rl.storage.reader import decode_categories


def stored_rows(folder: AnyPath, file: DataFile, spaces: AgentSpaces, rows: range) -> list[dict[str, Any]]:
    """The rows as dicts, with categories as their words. `rows` counts from the start of the file."""
    bounds = np.cumsum([0, *file.row_groups])
    first, last = np.searchsorted(bounds, [rows.start, rows.stop - 1], side="right") - 1
    with open_parquet(folder / file.path) as parquet:
        table = parquet.read_row_groups(range(first, last + 1), use_threads=False)
    return list(decode_categories(table.slice(rows.start - bounds[first], len(rows)), spaces).to_pylist())
