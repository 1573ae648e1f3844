"""Reads a version's data files, in units of whole trajectories."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.block import LABELS, EpisodeBlock
from offline_rl.episodes.episode import ENDS
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.fs.paths import AnyPath
from offline_rl.storage.columns import block_to_table, column_from_arrow
from offline_rl.storage.manifest import ColumnType, DataFile
from offline_rl.storage.parquet import open_parquet


@dataclass(frozen=True)
class ReadUnit:
    """The smallest unit that can be read: one row group, or all the row groups of one long trajectory."""

    path: AnyPath
    row_groups: range
    group_rows: tuple[int, ...]
    spaces: AgentSpaces
    columns: dict[str, ColumnType]
    trajectories: pa.Table
    """The index rows of the trajectories in this unit."""

    def read(self, columns: Collection[str] | None = None, rows: range | None = None) -> EpisodeBlock:
        """Reads those of `columns` that the file has, or all. `rows` selects rows of a unit with one trajectory."""
        column_types = {
            name: column_type for name, column_type in self.columns.items() if columns is None or name in columns
        }
        offsets = np.concatenate([[0], np.cumsum(self.trajectories["length"].to_numpy() + 1)])
        groups = self.row_groups
        bounds = np.cumsum([0, *self.group_rows])
        if rows is not None:
            first, last = np.searchsorted(bounds, [rows.start, rows.stop - 1], side="right") - 1
            groups = groups[first : last + 1]
            offsets = np.array([0, len(rows)])
        with open_parquet(self.path) as parquet:
            table = parquet.read_row_groups(list(groups), columns=list(column_types), use_threads=False)
            if rows is not None:
                table = table.slice(rows.start - bounds[first], len(rows))
            if len(table) != offsets[-1]:
                raise ValueError(f"it has {len(table)} rows where the index says {offsets[-1]}")
            decoded = {name: column_from_arrow(table[name], column_type) for name, column_type in column_types.items()}
        ends = pc.index_in(self.trajectories["end"], pa.array(ENDS)).to_numpy()
        return EpisodeBlock(self.spaces, decoded, offsets, ends, self.trajectories.select(LABELS.names))


def read_together(units: Sequence[ReadUnit]) -> EpisodeBlock:
    """Reads consecutive units of one file as one block, in one read."""
    row_groups = range(units[0].row_groups.start, units[-1].row_groups.stop)
    trajectories = pa.concat_tables(unit.trajectories for unit in units).combine_chunks()
    group_rows = tuple(rows for unit in units for rows in unit.group_rows)
    return replace(units[0], row_groups=row_groups, group_rows=group_rows, trajectories=trajectories).read()


def readable_table(units: Sequence[ReadUnit]) -> pa.Table:
    block = read_together(units)
    return decode_categories(block_to_table(block), block.spaces)


def decode_categories(table: pa.Table, spaces: AgentSpaces) -> pa.Table:
    """Replaces the codes in each categorical column with their words."""
    for name in spaces.naming.vocabularies:
        words = spaces.naming.values_of(name)
        table = table.set_column(table.column_names.index(name), name, pa.array(words).take(table[name]))
    return table


def read_units(folder: AnyPath, file: DataFile, spaces: AgentSpaces, index: pa.Table) -> list[ReadUnit]:
    """Divides a file into read units. `index` holds only that file's rows."""
    starts = index["row"].to_numpy()
    group_starts = np.cumsum([0, *file.row_groups[:-1]])
    first_groups = np.flatnonzero(np.isin(group_starts, starts))
    group_bounds = [*first_groups.tolist(), len(file.row_groups)]
    trajectory_bounds = [*np.searchsorted(starts, group_starts[first_groups]).tolist(), len(index)]
    # take() copies, so that pickling a unit for a worker does not pickle the whole index.
    return [
        ReadUnit(
            folder / file.path,
            range(group_bounds[unit], group_bounds[unit + 1]),
            tuple(file.row_groups[group_bounds[unit] : group_bounds[unit + 1]]),
            spaces,
            file.columns,
            index.take(np.arange(trajectory_bounds[unit], trajectory_bounds[unit + 1])),
        )
        for unit in range(len(first_groups))
    ]
