"""RLlib's SampleBatch JSON, as columns of steps."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.rllib.cell_decoding import as_cells, is_packed, unpack
from offline_rl.sources.size_limits import BATCH_BYTES as LINE_BYTES
from offline_rl.sources.tables.json_text import json_lines
from offline_rl.sources.tables.nested_cells import from_numpy
from offline_rl.sources.tables.streams import BATCH_BYTES

_UNREAD = ("type", "infos", "seq_lens", "prev_actions")


def batch_columns(file: SourceFile) -> Iterator[dict[str, pa.Array]]:
    """Short lines are converted together, since a conversion costs about the same whatever its length."""
    waiting: dict[str | None, list[dict[str, Any]]] = {}
    size, tuples = 0, set[str]()
    for record, length in chain(json_lines(file, LINE_BYTES), [({}, BATCH_BYTES)]):
        by_policy = record.get("policy_batches", {None: record})
        if not (isinstance(by_policy, dict) and all(isinstance(batch, dict) for batch in by_policy.values())):
            raise InputError(f"In {file.name}, 'policy_batches' does not hold a batch for each policy.")
        for policy in filter(by_policy.get, by_policy):
            waiting.setdefault(policy, []).append(by_policy[policy])
        if (size := size + length) >= BATCH_BYTES:
            for policy, batches in waiting.items():
                joined = (_joined(policy, [*run], file.name, tuples) for _, run in groupby(batches, _column_names))
                yield from (columns for columns in joined if len(columns["agent_id"]))
            waiting, size = {}, 0


def _column_names(batch: dict[str, Any]) -> list[str]:
    return [name for name in batch if name not in _UNREAD and not name.startswith(("state_in", "state_out"))]


def _joined(policy: str | None, batches: Sequence[dict[str, Any]], file: str, tuples: set[str]) -> dict[str, pa.Array]:
    names = _column_names(batches[0])
    counted = next((name for name in ("rewards", "eps_id", "t", "obs") if name in names), None)
    if counted is None:
        raise InputError(f"{file} has a batch without observations.")
    counts = [len(_unpacked(batch[counted], f"The column {counted!r} of {file}")) for batch in batches]
    columns = {
        name: _column([batch[name] for batch in batches], counts, f"The column {name!r} of {file}", tuples)
        for name in names
    }
    agents = columns.get("agent_index", pa.repeat(0, sum(counts))).cast(pa.string())
    columns.setdefault("agent_id", pc.binary_join_element_wise(policy or "agent", agents, "_"))
    if any(isinstance(infos := batch.get("infos"), list | str) and any(infos) for batch in batches):
        # Shown among the columns that were left out.
        columns["infos"] = pa.repeat("", sum(counts))
    return columns


def _unpacked(values: Any, where: str) -> Any:
    if is_packed(values):
        return np.atleast_1d(unpack(values, where))
    if not isinstance(values, list | dict):
        raise InputError(f"{where} is not a list of steps.")
    return values


def _column(chunks: Sequence[Any], counts: Sequence[int], where: str, tuples: set[str]) -> pa.Array:
    """From each batch's values. `tuples` remembers the columns that were seen to be lists of columns."""
    chunks = [_unpacked(chunk, where) for chunk in chunks]
    if where in tuples or any(map(_is_list_of_columns, chunks, counts)):
        tuples.add(where)
        chunks = [{str(place): part for place, part in enumerate(chunk)} for chunk in chunks]
    if isinstance(first := chunks[0], dict) and first:
        if any(not isinstance(chunk, dict) or chunk.keys() != first.keys() for chunk in chunks):
            raise InputError(f"{where} has other parts in some batches than in others.")
        parts = [_column([chunk[key] for chunk in chunks], counts, f"{where}, part {key},", tuples) for key in first]
        return pa.StructArray.from_arrays(parts, list(first))
    if [*map(len, chunks)] != list(counts):
        raise InputError(f"{where} differs in length from the others of its batch.")
    if all(isinstance(chunk, np.ndarray) and chunk.shape[1:] == first.shape[1:] for chunk in chunks):
        return from_numpy(np.concatenate(chunks))
    return as_cells(
        [*chain.from_iterable(chunk if isinstance(chunk, list) else chunk.tolist() for chunk in chunks)], where
    )


def _is_list_of_columns(values: Any, count: int) -> bool:
    """With as many parts as steps, only parts of different shapes tell a tuple from rows."""
    if not (
        isinstance(values, list) and values and all(isinstance(part, list) and len(part) == count for part in values)
    ):
        return False
    return len(values) != count or len({isinstance(part[0], list) for part in values}) > 1
