"""Many trajectories, stored column by column in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.episodes.episode import ENDS
from offline_rl.episodes.spaces import AgentSpaces, Array

TERMINATED, TRUNCATED, UNFINISHED = range(len(ENDS))

LABELS = pa.schema(
    {
        "episode_id": pa.string(),
        "agent": pa.string(),
        "group": pa.string(),
        "start_time": pa.timestamp("us", "UTC"),
        "end_time": pa.timestamp("us", "UTC"),
        "tags": pa.string(),
    }
)


def label_table(**columns: Any) -> pa.Table:
    """One row of labels per trajectory. Columns that are not given are null."""
    count = len(columns["episode_id"])
    arrays = [_label_array(columns.get(field.name), field.type, count) for field in LABELS]
    return pa.Table.from_arrays(arrays, schema=LABELS)


def _label_array(values: Any, arrow_type: pa.DataType, count: int) -> Any:
    # Two fast paths: Arrow's type inference and casting would be most of the cost of storing a short episode.
    if values is None or (isinstance(values, list) and values == [None]):
        return pa.nulls(count, arrow_type)
    if isinstance(values, list) and count == 1 and type(values[0]) is str and arrow_type == pa.string():
        return pa.array(values, arrow_type)
    return (values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)).cast(arrow_type)


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


@dataclass(frozen=True)
class Column:
    """One value per row, and a mask of the rows that have one. Absent values are zero. Object arrays hold JSON text."""

    values: Array
    present: Array

    @classmethod
    def scatter(cls, rows: int, positions: Array | slice, values: Array) -> "Column":
        """A column of `rows` rows that has `values` at `positions`, and is absent elsewhere."""
        column = cls(np.zeros((rows, *values.shape[1:]), values.dtype), np.zeros(rows, bool))
        column.values[positions] = values
        column.present[positions] = True
        return column

    @property
    def kind(self) -> tuple[str, tuple[int, ...]]:
        """The dtype's name, and the shape of one row."""
        return _dtype_name(self.values.dtype), self.values.shape[1:]


@dataclass(frozen=True)
class EpisodeBlock:
    """Trajectories of agents that share their spaces.

    Trajectory i fills rows `offsets[i]` to `offsets[i + 1]`: one row per step, then a closing row for the final
    observation.
    """

    spaces: AgentSpaces
    columns: dict[str, Column]
    offsets: Array
    ends: Array
    """Per trajectory, an index into ENDS."""
    labels: pa.Table

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def rows(self) -> int:
        return int(self.offsets[-1])

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets) - 1

    @property
    def closing_rows(self) -> Array:
        return self.offsets[1:] - 1

    @cached_property
    def trajectory(self) -> Array:
        """The trajectory that each row belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @cached_property
    def step(self) -> Array:
        steps: Array = np.arange(self.rows) - self.offsets[self.trajectory]
        return steps

    @property
    def observed(self) -> Array:
        """Mask of the rows with an observation: all but the closing rows whose final observation is unknown."""
        return self.columns[next(iter(self.spaces.columns()))].present

    @property
    def nbytes(self) -> int:
        return sum(column.values.nbytes for column in self.columns.values())

    def returns(self) -> Array:
        """The undiscounted return of each trajectory, or NaN if it has no rewards."""
        if "reward" not in self.columns:
            return np.full(len(self), np.nan)
        rewards, starts = self.columns["reward"], self.offsets[:-1]
        return np.where(rewards.present[starts], np.add.reduceat(rewards.values, starts), np.nan)

    def slice(self, start: int, stop: int) -> "EpisodeBlock":
        """Trajectories `start` to `stop`, sharing this block's memory."""
        rows = slice(self.offsets[start], self.offsets[stop])
        return EpisodeBlock(
            self.spaces,
            {name: Column(column.values[rows], column.present[rows]) for name, column in self.columns.items()},
            self.offsets[start : stop + 1] - self.offsets[start],
            self.ends[start:stop],
            self.labels.slice(start, stop - start),
        )

    def select(self, keep: Array) -> "EpisodeBlock":
        """The trajectories for which the boolean mask `keep` is true."""
        rows = keep[self.trajectory]
        return EpisodeBlock(
            self.spaces,
            {name: Column(column.values[rows], column.present[rows]) for name, column in self.columns.items()},
            np.concatenate([[0], np.cumsum(np.diff(self.offsets)[keep])]),
            self.ends[keep],
            self.labels.filter(keep),
        )

    @classmethod
    def concatenate(cls, blocks: Sequence["EpisodeBlock"]) -> "EpisodeBlock":
        """Joins blocks with the same spaces. A column that a block lacks is absent in that block's rows."""
        if len(blocks) == 1:
            return blocks[0]
        starts = np.cumsum([0, *(block.rows for block in blocks)])
        columns: dict[str, Column] = {}
        for block, start in zip(blocks, starts, strict=False):
            for name, column in block.columns.items():
                if name not in columns:
                    columns[name] = Column.scatter(int(starts[-1]), slice(0), column.values[:0])
                columns[name].values[start : start + block.rows] = column.values
                columns[name].present[start : start + block.rows] = column.present
        return cls(
            blocks[0].spaces,
            columns,
            np.cumsum(np.concatenate([[0], *(np.diff(block.offsets) for block in blocks)])),
            np.concatenate([block.ends for block in blocks]),
            pa.concat_tables(block.labels for block in blocks).combine_chunks(),
        )


def cut_by_size(offsets: Array, rows: int) -> list[tuple[int, int]]:
    """Splits trajectories into (start, stop) ranges of about `rows` rows. No trajectory is cut."""
    _, first_trajectories = np.unique(offsets[:-1] // max(rows, 1), return_index=True)
    bounds = [*first_trajectories.tolist(), len(offsets) - 1]
    return list(pairwise(bounds))
