"""Spaces that hold the episodes of two datasets, and blocks moved into them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from offline_rl.episodes.block import Column, EpisodeBlock
from offline_rl.episodes.packed_columns import packed_like, repacked
from offline_rl.episodes.spaces import (
    AgentSpaces,
    Array,
    Leaf,
    Space,
    categories,
    describe,
    leaves,
    map_space,
    shape_of,
)
from offline_rl.episodes.table_naming import TableNaming, column_key
from offline_rl.episodes.validation import first_row, stored_dtype
from offline_rl.errors import InputError
from offline_rl.formatting import listing


def widened(first: AgentSpaces, second: AgentSpaces) -> AgentSpaces:
    """Bounds, choices and vocabularies that cover both. What is stored in the first keeps its meaning."""
    second = in_order_of(first, second)
    ours, theirs = first.naming, second.naming
    if ours.packed != theirs.packed:
        differing = sorted({*ours.packed} ^ {*theirs.packed})
        raise InputError(f"These columns hold numbers in one dataset, and not in the other: {listing(differing)}.")
    for name in ours.vocabularies.keys() ^ theirs.vocabularies.keys():
        raise InputError(
            f"{name} is text in one dataset, and not in the other. Import both with --categorical, or, if it holds "
            "numbers, with --action-space."
        )
    words = {name: list(dict.fromkeys([*own, *theirs.vocabularies[name]])) for name, own in ours.vocabularies.items()}

    def widen(role: str, left: Space, right: Space) -> Space:
        own, other = leaves(left, role), leaves(right, role)
        if own.keys() != other.keys() or any(_kind(own[name]) != _kind(other[name]) for name in own):
            raise InputError(f"The {role} spaces cannot be combined: {describe(left)} and {describe(right)}.")
        covers = (Discrete(len(words[name])) if name in words else _cover(own[name], other[name]) for name in own)
        return map_space(lambda _: next(covers), left)

    observation, action = (
        widen("obs", first.observation, second.observation),
        widen("action", first.action, second.action),
    )
    return AgentSpaces(observation, action, replace(ours, columns=ours.columns or theirs.columns, vocabularies=words))


def in_order_of(model: AgentSpaces, spaces: AgentSpaces) -> AgentSpaces:
    """The spaces, with their named columns where the model has them, and a few prices in the form that it has them."""
    if "action" in spaces.naming.numeric and "action" not in model.naming.vocabularies:
        spaces = _with_plain_actions(spaces, isinstance(model.action, Discrete))
    elif "action" in model.naming.numeric and _has_one_plain_action(spaces):
        words = {**spaces.naming.vocabularies, "action": model.naming.vocabularies["action"]}
        spaces = AgentSpaces(
            spaces.observation, model.action, replace(spaces.naming, vocabularies=words, numeric=["action"])
        )
    spaces = packed_like(model, spaces)
    parts, columns = {"obs": spaces.observation, "action": spaces.action}, dict(spaces.naming.columns)
    for role in columns.keys() & model.naming.columns.keys():
        order = _column_order(model.naming, spaces.naming, role)
        columns[role] = [columns[role][at] for at in order]
        if _is_reordered(leaf := parts[role], order):
            if isinstance(leaf, Box):
                parts[role] = Box(leaf.low[order], leaf.high[order], dtype=leaf.low.dtype.type)
            elif isinstance(leaf, MultiDiscrete):
                parts[role] = MultiDiscrete(leaf.nvec[order], start=leaf.start[order])
    return AgentSpaces(parts["obs"], parts["action"], replace(spaces.naming, columns=columns))


def _has_one_plain_action(spaces: AgentSpaces) -> bool:
    is_one = isinstance(spaces.action, Box | Discrete) and spaces.action.shape in ((), (1,))
    return is_one and "action" not in spaces.naming.vocabularies


def _as_choices(column: Column, levels: Sequence[Any]) -> Array:
    values = column.values.ravel()
    matches = values[:, None] == np.array(levels, values.dtype if values.dtype.kind == "f" else float)
    if (row := first_row(~matches.any(axis=1) & column.present)) is not None:
        raise InputError(
            f"The action {values[row]:g} is not one of the choices {listing(list(map(str, levels)))}. If any number "
            "would do, import the data that has those choices with --action-space box:LOW:HIGH."
        )
    return np.asarray(matches.argmax(axis=1))


def _with_plain_actions(spaces: AgentSpaces, whole: bool) -> AgentSpaces:
    numbers, words = np.array(spaces.naming.values_of("action")), dict(spaces.naming.vocabularies)
    low, high = numbers.min().item(), numbers.max().item()
    del words["action"]
    action: Leaf = (
        Box(low, high, (1,)) if not whole or numbers.dtype.kind == "f" else Discrete(high - low + 1, start=low)
    )
    return AgentSpaces(spaces.observation, action, replace(spaces.naming, vocabularies=words, numeric=[]))


def _column_order(wanted: TableNaming, given: TableNaming, role: str) -> list[int]:
    """For each wanted column, its place among the given ones."""
    if role not in wanted.columns or role not in given.columns:
        return []
    ours, theirs = (list(map(column_key, naming.columns[role])) for naming in (wanted, given))
    if sorted(ours) != sorted(theirs):
        raise InputError(f"The {role} columns differ: {wanted.columns[role]} and {given.columns[role]}.")
    return list(range(len(ours))) if ours == theirs else [theirs.index(name) for name in ours]


def _is_reordered(space: Space, order: list[int]) -> bool:
    """Columns of mixed kinds are the keys of a Dict, whose order does not matter."""
    return not isinstance(space, Dict | Tuple) and space.shape == (len(order),) and order != sorted(order)


def _kind(leaf: Leaf) -> object:
    dtype = stored_dtype(leaf)
    return type(leaf), leaf.shape, "float" if dtype.kind == "f" else dtype


def _cover(left: Leaf, right: Leaf) -> Leaf:
    if isinstance(left, Box) and isinstance(right, Box):
        low, high = np.minimum(left.low, right.low), np.maximum(left.high, right.high)
        return Box(low, high, left.shape, low.dtype.type)
    if not isinstance(left, Discrete | MultiDiscrete):
        return left
    counts, starts = np.stack([categories(left), categories(right)], axis=1)
    start, count = starts.min(axis=0), (starts + counts).max(axis=0) - starts.min(axis=0)
    if isinstance(left, Discrete):
        return Discrete(int(count[0]), start=int(start[0]))
    return MultiDiscrete(count.reshape(left.shape), start=start.reshape(left.shape))


def moved_into(block: EpisodeBlock, spaces: AgentSpaces) -> EpisodeBlock:
    """`spaces` must cover the block's own."""
    if "action_mask" in block.columns:
        check_masks_fit(block.spaces, spaces)
    columns = repacked(block, spaces)
    for name, leaf in spaces.columns().items():
        values, present = columns[name].values, columns[name].present
        if name in spaces.naming.columns and _is_reordered(
            leaf, order := _column_order(spaces.naming, block.spaces.naming, name)
        ):
            values = values[:, order]
        if name in spaces.naming.numeric and name not in block.spaces.naming.vocabularies:
            values = _as_choices(columns[name], spaces.naming.values_of(name))
        elif name in spaces.naming.vocabularies:
            own, wider = (pa.array(each.naming.vocabularies[name]) for each in (block.spaces, spaces))
            values = pc.index_in(own, wider).to_numpy()[values] * present
        elif name in block.spaces.naming.numeric:
            numbers = np.array(block.spaces.naming.values_of(name))[values] * present
            values = numbers.reshape(len(numbers), *shape_of(leaf))
        columns[name] = Column(values.astype(stored_dtype(leaf), copy=False), present)
    return replace(block, spaces=spaces, columns=columns)


def check_masks_fit(own: AgentSpaces, wider: AgentSpaces) -> None:
    if _is_reordered(own.action, _column_order(wider.naming, own.naming, "action")):
        raise InputError("The action masks do not fit: the action's columns are in another order.")
    for name in leaves(own.action, "action"):
        if own.naming.vocabularies.get(name) != wider.naming.vocabularies.get(name):
            raise InputError(f"The action masks do not fit: the values of {name} differ, or are in another order.")
    pairs = zip(leaves(own.action, "").values(), leaves(wider.action, "").values(), strict=True)
    if any(left != right for left, right in pairs if not isinstance(left, Box)):
        raise InputError(f"Action masks for {describe(own.action)} do not fit {describe(wider.action)}.")


def with_unused_ids(block: EpisodeBlock, taken: pa.Array, suffix: str) -> tuple[EpisodeBlock, list[str]]:
    """Adds the suffix to the ids that are taken, and lists those."""
    ids = block.labels["episode_id"]
    clashes = pc.is_in(ids, taken)
    renamed = pc.if_else(clashes, pc.binary_join_element_wise(ids, suffix, ""), ids)
    labels = block.labels.set_column(0, "episode_id", renamed)
    return replace(block, labels=labels), ids.filter(clashes).unique().to_pylist()
