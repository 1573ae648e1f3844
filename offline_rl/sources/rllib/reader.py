"""RLlib's recordings, as tables of steps: SampleBatch JSON, Parquet of episodes, and tabular Parquet."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box

from offline_rl.cures import cure
from offline_rl.episodes.spaces import AgentSpaces, Leaf, Space, children, leaves
from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.rllib.cell_decoding import as_cells, is_packed, space_from, unpack_episode
from offline_rl.sources.rllib.sample_batches import batch_columns
from offline_rl.sources.space_inference import DeclaredSpaces
from offline_rl.sources.tables.cells import innermost, is_numeric
from offline_rl.sources.tables.nested_cells import from_numpy, from_python
from offline_rl.sources.tables.reader import Workspace, read_table
from offline_rl.sources.tables.streams import TableStream, parquet_streams
from offline_rl.storage.source_interface import PartContent, Source, SourcePart

_COLUMN_BY_ROLE = {
    "episode": "eps_id",
    "step": "t",
    "agent": "agent_id",
    "obs": "obs",
    "next_obs": "new_obs",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminateds",
    "truncated": "truncateds",
    "done": "dones",
    "action_logp": "action_logp",
    "action_prob": "action_prob",
}
_BOOKKEEPING = ("agent_index", "module_id", "env_id", "unroll_id", "weights_seq_no", "prev_actions", "prev_rewards")


def is_rllib_table(names: Sequence[str]) -> bool:
    return list(names) == ["item"] or {"eps_id", "obs", "actions", "new_obs"} <= set(names)


def read_rllib(files: Sequence[SourceFile], options: ImportOptions, workspace: Workspace) -> Source:
    options.refuse_all_but(["missing", "actions_normalised"], "RLlib's recordings")
    streams = []
    declared = None
    for file in files:
        if not file.head().startswith(b"PAR1"):
            streams.append(
                TableStream(file.name, file.short_name, file.path.stat().st_size, partial(_read_batches, file))
            )
            continue
        for stream in parquet_streams(file):
            if not streams:
                declared = _declared_spaces(stream)
            streams.append(replace(stream, read=partial(_read_parquet, stream.read, stream.name)))
    first_table = next((table for stream in streams for table in stream.read()), None)
    if first_table is None or not {"obs", "actions"} <= set(first_table.column_names):
        raise InputError(f"{workspace.source} holds none of RLlib's steps.")
    columns = {role: [name] if name in first_table.column_names else [] for role, name in _COLUMN_BY_ROLE.items()}
    columns["extra"] = [
        name
        for name in first_table.column_names
        if name not in _COLUMN_BY_ROLE.values() and is_numeric(innermost(first_table[name].combine_chunks()).type)
    ]
    # These values came straight from an environment, so none of them is a placeholder.
    table_options = options.model_copy(update={"columns": columns, "placeholders": "keep"})
    spaces = DeclaredSpaces(tuples=True) if declared is None else DeclaredSpaces(declared.observation, declared.action)
    source = read_table(streams, table_options, workspace, spaces)
    source = replace(source, origin={"format": "rllib"})
    boxes = [
        leaf for spaces in source.spaces.values() for leaf in leaves(spaces.action, "").values() if _is_bounded(leaf)
    ]
    bounds_known = declared is not None or options.env is not None or options.action_space is not None
    if options.actions_normalised is None and boxes and not (bounds_known and all(map(_is_unit_box, boxes))):
        raise InputError(
            "RLlib's files do not say whether their actions are the environment's, or scaled to between -1 and 1. If "
            f"normalize_actions was on, as it is by default, pass {cure(actions_normalised=True)}, or else "
            f"{cure(actions_normalised=False)}."
        )
    if not options.actions_normalised:
        return source
    if not (boxes and bounds_known):
        raise InputError(
            f"{cure(actions_normalised=...)} needs continuous actions and their bounds. Pass {cure(env=...)} or "
            f"{cure(action_space=...)}."
        )
    return replace(source, parts=[partial(_unsquash_actions, part) for part in source.parts])


def _is_bounded(leaf: Leaf) -> TypeGuard[Box]:
    return isinstance(leaf, Box) and leaf.low.dtype.kind == "f" and leaf.is_bounded()


def _is_unit_box(box: Box) -> bool:
    return bool((box.low == -1).all() and (box.high == 1).all())


def _unsquash_actions(part: SourcePart) -> PartContent:
    """Maps normalised actions as RLlib's `unsquash_action` does: scaled to the bounds, and clipped."""
    content = part()
    for block, _ in content.blocks:
        for name, leaf in leaves(block.spaces.action, "action").items():
            if _is_bounded(leaf):
                column = block.columns[name]
                half_range = (leaf.high - leaf.low) / 2
                normalised = column.values[column.present].clip(-1, 1)
                column.values[column.present] = leaf.low + half_range * (normalised + 1)
                if (logp := block.columns.get("action_logp")) is not None:
                    logp.values[logp.present] -= np.log(half_range[half_range > 0]).sum()
    return content


def _step_table(columns: Mapping[str, pa.Array]) -> pa.Table:
    """Builds a table without the bookkeeping, redundant and all-null columns."""
    skipped = set(_BOOKKEEPING)
    if "action_logp" in columns:
        skipped.add("action_prob")
    table = pa.table({name: values for name, values in columns.items() if name not in skipped})
    return table.select([field.name for field in table.schema if field.type != pa.null()])


def _read_batches(file: SourceFile) -> Iterator[pa.Table]:
    yield from map(_step_table, batch_columns(file))


def _read_parquet(read: Callable[[], Iterator[pa.Table]], name: str) -> Iterator[pa.Table]:
    for table in read():
        if table.column_names == ["item"]:
            for packed_episode in table["item"].to_pylist():
                yield from _episode_steps(unpack_episode(packed_episode, f"The column 'item' of {name}"), name)
        else:
            yield _step_table(
                {
                    column: as_cells(values.to_pylist(), f"The column {column!r} of {name}")
                    if is_packed(values[0].as_py())
                    else values
                    for column, values in zip(table.column_names, table.columns, strict=True)
                }
            )


def _state_spaces(state: Mapping[str, Any], name: str) -> list[Space | None]:
    try:
        serialised = [
            state.get(f"_{role}_space") or state[f"{role}s"].get("space") for role in ("observation", "action")
        ]
        return [space_from(space) if space else None for space in serialised]
    except (KeyError, TypeError, ValueError, zlib.error, RecursionError) as error:
        raise InputError(f"The spaces of an episode in {name} cannot be read: {error}") from None


def _declared_spaces(stream: TableStream) -> AgentSpaces | None:
    table = next(stream.read(), None)
    if table is None or table.column_names != ["item"]:
        return None
    state = unpack_episode(table["item"][0].as_py(), f"The column 'item' of {stream.name}")
    observation, action = _state_spaces(state, stream.name)
    return None if observation is None or action is None else AgentSpaces(observation, action)


def _buffer_cells(state: Mapping[str, Any], space: Space | None, where: str) -> pa.Array:
    """Converts one of RLlib's lookback buffers to one cell per step, without the lookback steps."""
    data = state["data"]
    if state.get("finalized"):
        return _arrays_as_cells(_tuples_as_dicts(data, space))[state["lookback"] :]
    return from_python([_tuples_as_dicts(step, space) for step in data[state["lookback"] :]], where)


def _tuples_as_dicts(value: Any, space: Space | None) -> Any:
    """Turns tuples into dicts keyed by position, since neither msgpack nor a table's cells have tuples."""
    subspaces = None if space is None else children(space)
    if subspaces is None:
        return value
    return {str(key): _tuples_as_dicts(value[key], subspace) for key, subspace in subspaces.items()}


def _arrays_as_cells(data: Any) -> pa.Array:
    if isinstance(data, dict):
        return pa.StructArray.from_arrays([_arrays_as_cells(child) for child in data.values()], list(data))
    return from_numpy(np.asarray(data))


def _episode_steps(state: Mapping[str, Any], name: str) -> Iterator[pa.Table]:
    where = f"An episode in {name}"
    observation_space, action_space = _state_spaces(state, name)
    try:
        observations = _buffer_cells(state["observations"], observation_space, where)
        actions = _buffer_cells(state["actions"], action_space, where)
        steps = np.arange(len(actions))
        columns = {
            "eps_id": pa.repeat(state.get("multi_agent_episode_id") or state["id_"], len(steps)),
            "agent_id": pa.array([state.get("agent_id")] * len(steps)),
            "t": steps + int(state["t_started"]),
            "obs": observations[:-1],
            "new_obs": observations[1:],
            "actions": actions,
            "rewards": _buffer_cells(state["rewards"], None, where),
            "terminateds": (steps == len(steps) - 1) & bool(state["is_terminated"]),
            "truncateds": (steps == len(steps) - 1) & bool(state["is_truncated"]),
        }
        for key, buffer in (state.get("extra_model_outputs") or {}).items():
            if not buffer:
                continue
            outputs = _buffer_cells(buffer, None, where)
            if len(outputs) == len(steps):
                columns[key] = outputs
        infos = state["infos"]["data"]
        if isinstance(infos, list) and any(infos):
            # Infos are not imported. An empty column gets them listed among those that were left out.
            columns["infos"] = pa.repeat("", len(steps))
        if len(steps):
            yield _step_table(columns)
    except (KeyError, TypeError, IndexError, pa.ArrowException) as error:
        raise InputError(f"{where} is damaged: {error!r}.") from None
