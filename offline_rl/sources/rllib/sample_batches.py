"""RLlib's SampleBatch JSON, as columns of steps."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.rllib.cell_decoding import as_cells, is_packed, unpack
from offline_rl.sources.size_limits import MAX_RLLIB_BATCH_BYTES
from offline_rl.sources.tables.json_text import json_lines
from offline_rl.sources.tables.nested_cells import from_numpy
from offline_rl.sources.tables.streams import BATCH_BYTES

_SKIPPED_KEYS = ("type", "infos", "seq_lens", "prev_actions")


def batch_columns(file: SourceFile) -> Iterator[dict[str, pa.Array]]:
    """Short lines are converted together, since a conversion costs about the same whatever its length."""
    pending: dict[str | None, list[dict[str, Any]]] = {}
    pending_bytes = 0
    tuple_columns: set[str] = set()
    for record, line_bytes in json_lines(file, MAX_RLLIB_BATCH_BYTES):
        by_policy = record.get("policy_batches", {None: record})
        if not (isinstance(by_policy, dict) and all(isinstance(batch, dict) for batch in by_policy.values())):
            raise InputError(f"In {file.name}, 'policy_batches' does not hold a batch for each policy.")
        for policy, batch in by_policy.items():
            if batch:
                pending.setdefault(policy, []).append(batch)
        pending_bytes += line_bytes
        if pending_bytes >= BATCH_BYTES:
            yield from _convert_batches(pending, file.name, tuple_columns)
            pending = {}
            pending_bytes = 0
    yield from _convert_batches(pending, file.name, tuple_columns)


def _convert_batches(
    by_policy: Mapping[str | None, list[dict[str, Any]]], file: str, tuple_columns: set[str]
) -> Iterator[dict[str, pa.Array]]:
    """Concatenates each run of batches that have the same policy and columns."""
    for policy, batches in by_policy.items():
        for _, run in groupby(batches, _column_names):
            columns = _concatenate_batches(policy, list(run), file, tuple_columns)
            if len(columns["agent_id"]):
                yield columns


def _column_names(batch: dict[str, Any]) -> list[str]:
    return [name for name in batch if name not in _SKIPPED_KEYS and not name.startswith(("state_in", "state_out"))]


def _concatenate_batches(
    policy: str | None, batches: Sequence[dict[str, Any]], file: str, tuple_columns: set[str]
) -> dict[str, pa.Array]:
    names = _column_names(batches[0])
    length_column = next((name for name in ("rewards", "eps_id", "t", "obs") if name in names), None)
    if length_column is None:
        raise InputError(f"{file} has a batch without observations.")
    counts = [len(_unpacked(batch[length_column], f"The column {length_column!r} of {file}")) for batch in batches]
    columns = {
        name: _concatenate_column(
            [batch[name] for batch in batches], counts, f"The column {name!r} of {file}", tuple_columns
        )
        for name in names
    }
    agents = columns.get("agent_index", pa.repeat(0, sum(counts))).cast(pa.string())
    columns.setdefault("agent_id", pc.binary_join_element_wise(policy or "agent", agents, "_"))
    batch_infos = [batch.get("infos") for batch in batches]
    if any(isinstance(infos, list | str) and any(infos) for infos in batch_infos):
        # Infos are not imported. An empty column gets them listed among those that were left out.
        columns["infos"] = pa.repeat("", sum(counts))
    return columns


def _unpacked(values: Any, where: str) -> Any:
    if is_packed(values):
        return np.atleast_1d(unpack(values, where))
    if not isinstance(values, list | dict):
        raise InputError(f"{where} is not a list of steps.")
    return values


def _concatenate_column(chunks: Sequence[Any], counts: Sequence[int], where: str, tuple_columns: set[str]) -> pa.Array:
    """Concatenates a column's chunks, one per batch. `tuple_columns` remembers those that are lists of columns."""
    chunks = [_unpacked(chunk, where) for chunk in chunks]
    if where in tuple_columns or any(map(_is_list_of_columns, chunks, counts)):
        tuple_columns.add(where)
        chunks = [{str(position): child for position, child in enumerate(chunk)} for chunk in chunks]
    first = chunks[0]
    if isinstance(first, dict) and first:
        if any(not isinstance(chunk, dict) or chunk.keys() != first.keys() for chunk in chunks):
            raise InputError(f"{where} has other parts in some batches than in others.")
        children = [
            _concatenate_column([chunk[key] for chunk in chunks], counts, f"{where}, part {key},", tuple_columns)
            for key in first
        ]
        return pa.StructArray.from_arrays(children, list(first))
    if [*map(len, chunks)] != list(counts):
        raise InputError(f"{where} differs in length from the others of its batch.")
    if all(isinstance(chunk, np.ndarray) and chunk.shape[1:] == first.shape[1:] for chunk in chunks):
        return from_numpy(np.concatenate(chunks))
    return as_cells(
        [*chain.from_iterable(chunk if isinstance(chunk, list) else chunk.tolist() for chunk in chunks)], where
    )


def _is_list_of_columns(values: Any, count: int) -> bool:
    """Whether `values` is a tuple of columns, not rows. If its length equals `count`, only mixed nesting tells."""
    if not (
        isinstance(values, list) and values and all(isinstance(child, list) and len(child) == count for child in values)
    ):
        return False
    return len(values) != count or len({isinstance(child[0], list) for child in values}) > 1
