"""Decodes stored trajectories into the columns of a pool. This runs on Ray workers, so it imports no torch."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.block import TERMINATED, EpisodeBlock
from offline_rl.episodes.infos import from_json_cell
from offline_rl.episodes.space_merging import convert_block
from offline_rl.episodes.spaces import AgentSpaces, Array, category_counts, shape_of
from offline_rl.episodes.validation import any_in_row, finite_numbers, tensor_dtype
from offline_rl.errors import InputError, suggestion
from offline_rl.fs.remote import RemotePath
from offline_rl.loading.episode_selection import TRAJECTORY_NUMBER, EpisodeSelection
from offline_rl.loading.shards import Shard
from offline_rl.storage.columns import to_binary
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.reader import ReadUnit

_MAX_CONCURRENT_REQUESTS = 8
_BOOKKEEPING_COLUMNS = {
    "mask": np.bool_,
    "acted": np.bool_,
    "terminated": np.bool_,
    "has_target": np.bool_,
    "step": np.int32,
    "remaining": np.int32,
    "agent": np.int32,
}


@dataclass(frozen=True)
class RowFormat:
    """Which agents' rows a pool holds, and the type and shape of each of its columns."""

    agents: tuple[str, ...]
    columns: dict[str, tuple[np.dtype[np.generic], tuple[int, ...]]]
    spaces: AgentSpaces

    @property
    def row_bytes(self) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.columns.values())

    def agent_numbers(self, unit: ReadUnit) -> Array:
        """Each trajectory's index in `agents`, or -1 if it is another agent's or is not selected."""
        numbers: Array = pc.index_in(unit.trajectories["agent"], pa.array(self.agents)).fill_null(-1).to_numpy()
        return np.where(unit.trajectories[TRAJECTORY_NUMBER].to_numpy() < 0, -1, numbers)

    def lengths_in(self, unit: ReadUnit) -> Array:
        return np.asarray(unit.trajectories["length"].to_numpy()[self.agent_numbers(unit) >= 0])


def row_format(dataset: Dataset, agents: Sequence[str], reads: Sequence[str], selection: EpisodeSelection) -> RowFormat:
    spaces = selection.spaces or dataset.spaces[agents[0]]
    files = [file for file in dataset.manifest.files if file.spaces == dataset.manifest.agents[agents[0]]]
    stored = {name for file in files for name in file.columns}
    columns = {name: (tensor_dtype(leaf), shape_of(leaf)) for name, leaf in spaces.columns().items()}
    columns |= {name: (np.dtype(dtype), ()) for name, dtype in _BOOKKEEPING_COLUMNS.items()}
    if selection.numbered:
        columns["trajectory"] = (np.dtype(np.int32), ())
    if "reward" in stored:
        columns["reward"] = (np.dtype(np.float32), ())
    if all("action_logp" in file.columns for file in files):
        columns["action_logp"] = (np.dtype(np.float32), ())
    if "action_mask" in stored:
        columns["action_mask"] = (np.dtype(bool), (sum(category_counts(spaces.action)),))
    for name in reads:
        column_types = [file.columns[name] for file in files if name in file.columns]
        if not column_types or name in columns:
            hint = suggestion(name, (column for column in stored if column.startswith(("info.", "extra."))))
            raise InputError(
                f"A connector piece reads {name!r}, which is no info or extra column of the dataset. {hint}"
            )
        # A key that is 0 at a reset and 0.5 later is stored as JSON, with no shape.
        shapes = {column_type.shape for column_type in column_types if column_type.dtype != "object"} or {()}
        if len(shapes) > 1:
            raise InputError(f"A connector piece reads {name!r}, but its values differ in shape: {sorted(shapes)}.")
        columns[name] = (np.dtype(np.float32), shapes.pop())
    return RowFormat(tuple(agents), columns, spaces)


def common_format(formats: Sequence[RowFormat]) -> RowFormat:
    """For datasets that share batches. A missing reward or mask has a meaning, but a missing probability has none."""
    columns = {name: column for one_format in formats for name, column in one_format.columns.items()}
    if not all("action_logp" in one_format.columns for one_format in formats):
        columns.pop("action_logp", None)
    return replace(formats[0], columns=columns)


def decode(shards: Sequence[Shard], pool_format: RowFormat) -> pa.Table:
    """Returns one cell of raw bytes per row and column, so that the receiver only has to copy them."""
    reads = [
        (shard.unit, rows if shard.is_segment else None)
        for shard in shards
        for rows in (shard.loaded, shard.tail)
        if rows
    ]
    if not isinstance(shards[0].unit.path, RemotePath):
        return pa.concat_tables(_decode_rows(*read, pool_format) for read in reads)
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as threads:
        return pa.concat_tables(threads.map(lambda read: _decode_rows(read[0], read[1], pool_format), reads))


def _float_column(block: EpisodeBlock, name: str, shape: tuple[int, ...], steps: Array) -> Array:
    """The values of an info or extra column that a piece reads, checked to be finite numbers."""
    column = block.columns[name]
    as_json = column.values.dtype == object
    values = np.zeros((block.rows, *shape), np.float32) if as_json else column.values
    unchecked = column.present if as_json else any_in_row(~np.isfinite(values))
    for row in np.flatnonzero(unchecked).tolist():
        value = from_json_cell(column.values[row]) if as_json else values[row].tolist()
        episode = block.labels["episode_id"][int(block.trajectory[row])]
        values[row] = finite_numbers(value, shape, f"At step {steps[row]} of episode {episode}, {name}")
    return values


def _decode_rows(unit: ReadUnit, rows: range | None, pool_format: RowFormat) -> pa.Table:
    block = unit.read({*pool_format.columns, *unit.spaces.columns()}, rows)
    if block.spaces != pool_format.spaces:
        block = convert_block(block, pool_format.spaces)
    steps = block.step if rows is None else block.step + rows.start
    values = {name: column.values for name, column in block.columns.items()}
    for name in values:
        if name.startswith(("info.", "extra.")):
            values[name] = _float_column(block, name, pool_format.columns[name][1], steps)
    remaining = unit.trajectories["length"].to_numpy()[block.trajectory] - steps
    terminated = (remaining == 1) & (block.ends == TERMINATED)[block.trajectory]
    has_target = (remaining > 0) & (terminated | np.roll(block.observed, -1))
    if "reward" in pool_format.columns:
        has_target &= block.columns["reward"].present if "reward" in values else False
    if "action_mask" in pool_format.columns:
        masks = values.get("action_mask", np.zeros((block.rows, *pool_format.columns["action_mask"][1]), bool))
        values["action_mask"] = masks | ~masks.any(axis=1, keepdims=True)
    if "action_logp" in pool_format.columns:
        unknown = (remaining > 0) & ~block.columns["action_logp"].present
        values["action_logp"] = np.where(unknown, np.nan, values["action_logp"])
    values |= {
        "mask": block.observed,
        "acted": remaining > 0,
        "terminated": terminated,
        "has_target": has_target,
        "step": steps,
        "remaining": remaining,
        "trajectory": unit.trajectories[TRAJECTORY_NUMBER].to_numpy()[block.trajectory],
        "agent": pool_format.agent_numbers(unit)[block.trajectory],
    }
    # A slice avoids a copy in the usual case that every row is selected.
    selected = slice(None) if (values["agent"] >= 0).all() else values["agent"] >= 0
    cells = {}
    for name, (dtype, shape) in pool_format.columns.items():
        array = values[name] if name in values else np.zeros((block.rows, *shape))
        cells[name] = to_binary(array[selected].astype(dtype, copy=False))
    return pa.table(cells)
