"""RLlib's recordings, as tables of steps: SampleBatch JSON, Parquet of episodes, and tabular Parquet."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box

from offline_rl.episodes.spaces import AgentSpaces, Leaf, Space, children, leaves
from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.rllib.cell_decoding import as_cells, is_packed, space_from, unpack_episode
from offline_rl.sources.rllib.sample_batches import batch_columns
from offline_rl.sources.space_inference import Declared
from offline_rl.sources.tables.cells import innermost, is_numeric
from offline_rl.sources.tables.nested_cells import from_numpy, from_python
from offline_rl.sources.tables.reader import Workspace, read_table
from offline_rl.sources.tables.streams import TableStream, parquet_streams
from offline_rl.storage.source import PartContent, Source, SourcePart

_ROLES = {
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


def read_rllib(files: Sequence[SourceFile], options: ImportOptions, work: Workspace) -> Source:
    options.refuse_all_but(["missing", "actions_normalised"], "RLlib's recordings")
    sheets, declared = [], None
    for file in files:
        if not file.head().startswith(b"PAR1"):
            sheets.append(
                TableStream(file.name, file.short_name, file.path.stat().st_size, partial(_read_batches, file))
            )
            continue
        for sheet in parquet_streams(file):
            if not sheets:
                declared = _declared_spaces(sheet)
            sheets.append(replace(sheet, read=partial(_read_parquet, sheet.read, sheet.name)))
    first = next((table for sheet in sheets for table in sheet.read()), None)
    if first is None or not {"obs", "actions"} <= set(first.column_names):
        raise InputError(f"{work.source} holds none of RLlib's steps.")
    columns = {role: [name] if name in first.column_names else [] for role, name in _ROLES.items()}
    columns["extra"] = [
        name
        for name in first.column_names
        if name not in _ROLES.values() and is_numeric(innermost(first[name].combine_chunks()).type)
    ]
    # What an environment returned is real, whatever it looks like.
    settings = options.model_copy(update={"columns": columns, "placeholders": "keep"})
    spaces = Declared(tuples=True) if declared is None else Declared(declared.observation, declared.action)
    source = read_table(sheets, settings, work, spaces)
    source = replace(source, origin={"format": "rllib"})
    boxes = [
        leaf for spaces in source.spaces.values() for leaf in leaves(spaces.action, "").values() if _is_bounded(leaf)
    ]
    bounds_known = declared is not None or options.env is not None or options.action_space is not None
    if options.actions_normalised is None and boxes and not (bounds_known and all(map(_is_unit_box, boxes))):
        raise InputError(
            "RLlib's files do not say whether their actions are the environment's, or scaled to between -1 and 1. If "
            "normalize_actions was on, as it is by default, pass --actions-normalised, or else --no-actions-normalised."
        )
    if not options.actions_normalised:
        return source
    if not (boxes and bounds_known):
        raise InputError(
            "--actions-normalised needs continuous actions and their bounds. Pass --env or --action-space."
        )
    return replace(source, parts=[partial(_in_environment_units, part) for part in source.parts])


def _is_bounded(leaf: Leaf) -> TypeGuard[Box]:
    return isinstance(leaf, Box) and leaf.low.dtype.kind == "f" and leaf.is_bounded()


def _is_unit_box(box: Box) -> bool:
    return bool((box.low == -1).all() and (box.high == 1).all())


def _in_environment_units(part: SourcePart) -> PartContent:
    """As RLlib's `unsquash_action`: stretched to the bounds, then clipped."""
    content = part()
    for block, _ in content.blocks:
        for name, leaf in leaves(block.spaces.action, "action").items():
            if _is_bounded(leaf):
                column, half = block.columns[name], (leaf.high - leaf.low) / 2
                column.values[column.present] = leaf.low + half * (column.values[column.present].clip(-1, 1) + 1)
                if (logp := block.columns.get("action_logp")) is not None:
                    logp.values[logp.present] -= np.log(half[half > 0]).sum()
    return content


def _tidy(columns: Mapping[str, pa.Array]) -> pa.Table:
    skipped = {*_BOOKKEEPING, *["action_prob"] * ("action_logp" in columns)}
    table = pa.table({name: own for name, own in columns.items() if name not in skipped})
    return table.select([field.name for field in table.schema if field.type != pa.null()])


def _read_batches(file: SourceFile) -> Iterator[pa.Table]:
    yield from map(_tidy, batch_columns(file))


def _read_parquet(read: Callable[[], Iterator[pa.Table]], name: str) -> Iterator[pa.Table]:
    for table in read():
        if table.column_names == ["item"]:
            for item in table["item"].to_pylist():
                yield from _episode_steps(unpack_episode(item, f"The column 'item' of {name}"), name)
        else:
            yield _tidy(
                {
                    column: as_cells(own.to_pylist(), f"The column {column!r} of {name}")
                    if is_packed(own[0].as_py())
                    else own
                    for column, own in zip(table.column_names, table.columns, strict=True)
                }
            )


def _state_spaces(state: Mapping[str, Any], name: str) -> list[Space | None]:
    try:
        described = [
            state.get(f"_{role}_space") or state[f"{role}s"].get("space") for role in ("observation", "action")
        ]
        return [space_from(own) if own else None for own in described]
    except (KeyError, TypeError, ValueError, zlib.error, RecursionError) as error:
        raise InputError(f"The spaces of an episode in {name} cannot be read: {error}") from None


def _declared_spaces(sheet: TableStream) -> AgentSpaces | None:
    for table in sheet.read():
        if table.column_names == ["item"]:
            state = unpack_episode(table["item"][0].as_py(), f"The column 'item' of {sheet.name}")
            observation, action = _state_spaces(state, sheet.name)
            return None if observation is None or action is None else AgentSpaces(observation, action)
        break
    return None


def _buffer(state: Mapping[str, Any], space: Space | None, where: str) -> pa.Array:
    """One cell per step, less those that the chunk only looks back on."""
    data = state["data"]
    if state.get("finalized"):
        return _batch_of(_keyed(data, space))[state["lookback"] :]
    return from_python([_keyed(own, space) for own in data[state["lookback"] :]], where)


def _keyed(value: Any, space: Space | None) -> Any:
    """msgpack has no tuples, and a table's cells have none either."""
    parts = None if space is None else children(space)
    if parts is None:
        return value
    return {str(key): _keyed(value[key], part) for key, part in parts.items()}


def _batch_of(data: Any) -> pa.Array:
    if isinstance(data, dict):
        return pa.StructArray.from_arrays([_batch_of(own) for own in data.values()], list(data))
    return from_numpy(np.asarray(data))


def _episode_steps(state: Mapping[str, Any], name: str) -> Iterator[pa.Table]:
    where, (observation_space, action_space) = f"An episode in {name}", _state_spaces(state, name)
    try:
        observations, actions = (
            _buffer(state["observations"], observation_space, where),
            _buffer(state["actions"], action_space, where),
        )
        steps = np.arange(len(actions))
        columns = {
            "eps_id": pa.repeat(state.get("multi_agent_episode_id") or state["id_"], len(steps)),
            "agent_id": pa.array([state.get("agent_id")] * len(steps)),
            "t": steps + int(state["t_started"]),
            "obs": observations[:-1],
            "new_obs": observations[1:],
            "actions": actions,
            "rewards": _buffer(state["rewards"], None, where),
            "terminateds": (steps == len(steps) - 1) & bool(state["is_terminated"]),
            "truncateds": (steps == len(steps) - 1) & bool(state["is_truncated"]),
        }
        for key, buffer in (state.get("extra_model_outputs") or {}).items():
            if buffer and len(outputs := _buffer(buffer, None, where)) == len(steps):
                columns[key] = outputs
        if isinstance(infos := state["infos"]["data"], list) and any(infos):
            columns["infos"] = pa.repeat("", len(steps))
        if len(steps):
            yield _tidy(columns)
    except (KeyError, TypeError, IndexError, pa.ArrowException) as error:
        raise InputError(f"{where} is damaged: {error!r}.") from None
