"""Merges the spaces of two datasets, and converts blocks to the merged spaces."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from offline_rl.cures import cure
from offline_rl.episodes.block import Column, EpisodeBlock
from offline_rl.episodes.source_table_naming import OTHER, TableNaming, column_key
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
from offline_rl.episodes.validation import first_row, stored_dtype
from offline_rl.episodes.wide_table_packing import packed_like, repacked
from offline_rl.errors import InputError
from offline_rl.formatting import listing


def merged_spaces(first: AgentSpaces, second: AgentSpaces) -> AgentSpaces:
    """Spaces whose bounds, choices and vocabularies cover both. Values stored under `first` keep their meaning."""
    second = aligned_to(first, second)
    first_naming, second_naming = first.naming, second.naming
    if first_naming.packed != second_naming.packed:
        differing = sorted({*first_naming.packed} ^ {*second_naming.packed})
        raise InputError(f"These columns hold numbers in one dataset, and not in the other: {listing(differing)}.")
    if mismatched := first_naming.vocabularies.keys() ^ second_naming.vocabularies.keys():
        name = next(iter(mismatched))
        raise InputError(
            f"{name} is text in one dataset, and not in the other. Import both with {cure(categorical=...)}, or, if "
            f"it holds numbers, with {cure(action_space=...)}."
        )
    vocabularies = {
        name: list(dict.fromkeys([*vocabulary, *second_naming.vocabularies[name]]))
        for name, vocabulary in first_naming.vocabularies.items()
    }

    def widen(role: str, left: Space, right: Space) -> Space:
        left_leaves, right_leaves = leaves(left, role), leaves(right, role)
        compatible = left_leaves.keys() == right_leaves.keys() and all(
            _leaf_signature(leaf) == _leaf_signature(right_leaves[name]) for name, leaf in left_leaves.items()
        )
        if not compatible:
            raise InputError(f"The {role} spaces cannot be combined: {describe(left)} and {describe(right)}.")
        merged_leaves = (
            Discrete(len(vocabularies[name])) if name in vocabularies else covering_leaf(leaf, right_leaves[name])
            for name, leaf in left_leaves.items()
        )
        return map_space(lambda _: next(merged_leaves), left)

    observation = widen("obs", first.observation, second.observation)
    action = widen("action", first.action, second.action)
    naming = replace(first_naming, columns=first_naming.columns or second_naming.columns, vocabularies=vocabularies)
    return AgentSpaces(observation, action, naming)


def aligned_to(reference: AgentSpaces, spaces: AgentSpaces) -> AgentSpaces:
    """`spaces` in the layout of `reference`: its column order, its packing, and its encoding of numeric actions.

    An action with a few numeric levels, such as prices, may be encoded as categories or as plain numbers.
    """
    if "action" in spaces.naming.numeric and "action" not in reference.naming.vocabularies:
        spaces = _with_plain_actions(spaces, isinstance(reference.action, Discrete))
    elif "action" in reference.naming.numeric and _has_plain_scalar_action(spaces):
        vocabularies = {**spaces.naming.vocabularies, "action": reference.naming.vocabularies["action"]}
        spaces = AgentSpaces(
            spaces.observation, reference.action, replace(spaces.naming, vocabularies=vocabularies, numeric=["action"])
        )
    spaces = packed_like(reference, spaces)
    space_by_role = {"obs": spaces.observation, "action": spaces.action}
    columns = dict(spaces.naming.columns)
    for role in columns.keys() & reference.naming.columns.keys():
        order = _column_order(reference.naming, spaces.naming, role)
        columns[role] = [columns[role][position] for position in order]
        leaf = space_by_role[role]
        if _is_reordered(leaf, order):
            if isinstance(leaf, Box):
                space_by_role[role] = Box(leaf.low[order], leaf.high[order], dtype=leaf.low.dtype.type)
            elif isinstance(leaf, MultiDiscrete):
                space_by_role[role] = MultiDiscrete(leaf.nvec[order], start=leaf.start[order])
    return AgentSpaces(space_by_role["obs"], space_by_role["action"], replace(spaces.naming, columns=columns))


def _has_plain_scalar_action(spaces: AgentSpaces) -> bool:
    is_scalar = isinstance(spaces.action, Box | Discrete) and spaces.action.shape in ((), (1,))
    return is_scalar and "action" not in spaces.naming.vocabularies


def _as_choices(column: Column, levels: Sequence[Any]) -> Array:
    """The index in `levels` of each of the column's numbers."""
    values = column.values.ravel()
    matches = values[:, None] == np.array(levels, values.dtype if values.dtype.kind == "f" else float)
    if (row := first_row(~matches.any(axis=1) & column.present)) is not None:
        raise InputError(
            f"The action {values[row]:g} is not one of the choices {listing(list(map(str, levels)))}. If any number "
            f"would do, import the data that has those choices with {cure(action_space=...)} as box:LOW:HIGH."
        )
    return np.asarray(matches.argmax(axis=1))


def _with_plain_actions(spaces: AgentSpaces, discrete: bool) -> AgentSpaces:
    """Replaces a categorical action, whose categories are numbers, with the range of those numbers."""
    levels = np.array(spaces.naming.values_of("action"))
    low, high = levels.min().item(), levels.max().item()
    vocabularies = dict(spaces.naming.vocabularies)
    del vocabularies["action"]
    action: Leaf = (
        Box(low, high, (1,)) if not discrete or levels.dtype.kind == "f" else Discrete(high - low + 1, start=low)
    )
    return AgentSpaces(spaces.observation, action, replace(spaces.naming, vocabularies=vocabularies, numeric=[]))


def _column_order(target: TableNaming, source: TableNaming, role: str) -> list[int]:
    """For each column of `target`, its position among the columns of `source`."""
    if role not in target.columns or role not in source.columns:
        return []
    target_keys, source_keys = (list(map(column_key, naming.columns[role])) for naming in (target, source))
    if sorted(target_keys) != sorted(source_keys):
        raise InputError(f"The {role} columns differ: {target.columns[role]} and {source.columns[role]}.")
    if target_keys == source_keys:
        return list(range(len(target_keys)))
    return [source_keys.index(name) for name in target_keys]


def _is_reordered(space: Space, order: list[int]) -> bool:
    """Whether `order` permutes the space's elements. Mixed-type columns are a Dict, whose order does not matter."""
    return not isinstance(space, Dict | Tuple) and space.shape == (len(order),) and order != sorted(order)


def _leaf_signature(leaf: Leaf) -> object:
    """What two leaves must have in common to be merged."""
    dtype = stored_dtype(leaf)
    return type(leaf), leaf.shape, "float" if dtype.kind == "f" else dtype


def covering_leaf(left: Leaf, right: Leaf) -> Leaf:
    if isinstance(left, Box) and isinstance(right, Box):
        low, high = np.minimum(left.low, right.low), np.maximum(left.high, right.high)
        return Box(low, high, left.shape, low.dtype.type)
    if not isinstance(left, Discrete | MultiDiscrete):
        return left
    counts, starts = np.stack([categories(left), categories(right)], axis=1)
    start = starts.min(axis=0)
    count = (starts + counts).max(axis=0) - start
    if isinstance(left, Discrete):
        return Discrete(int(count[0]), start=int(start[0]))
    return MultiDiscrete(count.reshape(left.shape), start=start.reshape(left.shape))


def codes_in(words: pa.Array, vocabulary: list[str]) -> pa.Array:
    """Each word's code. An unknown word gets that of `OTHER`, or null if the vocabulary has none."""
    codes = pc.index_in(words, pa.array(vocabulary, pa.string()))
    return codes.fill_null(vocabulary.index(OTHER)) if OTHER in vocabulary else codes


def convert_block(block: EpisodeBlock, spaces: AgentSpaces) -> EpisodeBlock:
    """Re-encodes a block for `spaces`, which must cover the block's spaces, if only by `OTHER`."""
    if "action_mask" in block.columns:
        check_masks_fit(block.spaces, spaces)
    columns = repacked(block, spaces)
    for name, leaf in spaces.columns().items():
        values, present = columns[name].values, columns[name].present
        if name in spaces.naming.columns:
            order = _column_order(spaces.naming, block.spaces.naming, name)
            if _is_reordered(leaf, order):
                values = values[:, order]
        if name in spaces.naming.numeric and name not in block.spaces.naming.vocabularies:
            values = _as_choices(columns[name], spaces.naming.values_of(name))
        elif name in spaces.naming.vocabularies:
            old_vocabulary = pa.array(block.spaces.naming.vocabularies[name])
            values = codes_in(old_vocabulary, spaces.naming.vocabularies[name]).to_numpy()[values] * present
        elif name in block.spaces.naming.numeric:
            numbers = np.array(block.spaces.naming.values_of(name))[values] * present
            values = numbers.reshape(len(numbers), *shape_of(leaf))
        columns[name] = Column(values.astype(stored_dtype(leaf), copy=False), present)
    return replace(block, spaces=spaces, columns=columns)


def check_masks_fit(stored: AgentSpaces, wider: AgentSpaces) -> None:
    """Raises if action masks that were recorded under `stored` would mean something else under `wider`."""
    if _is_reordered(stored.action, _column_order(wider.naming, stored.naming, "action")):
        raise InputError("The action masks do not fit: the action's columns are in another order.")
    for name in leaves(stored.action, "action"):
        if stored.naming.vocabularies.get(name) != wider.naming.vocabularies.get(name):
            raise InputError(f"The action masks do not fit: the values of {name} differ, or are in another order.")
    pairs = zip(leaves(stored.action, "").values(), leaves(wider.action, "").values(), strict=True)
    if any(left != right for left, right in pairs if not isinstance(left, Box)):
        raise InputError(f"Action masks for {describe(stored.action)} do not fit {describe(wider.action)}.")


def with_unused_ids(block: EpisodeBlock, taken_ids: pa.Array, suffix: str) -> tuple[EpisodeBlock, list[str]]:
    """Adds `suffix` to the episode ids that are in `taken_ids`. Also returns the ids that clashed."""
    ids = block.labels["episode_id"]
    clashes = pc.is_in(ids, taken_ids)
    renamed = pc.if_else(clashes, pc.binary_join_element_wise(ids, suffix, ""), ids)
    labels = block.labels.set_column(0, "episode_id", renamed)
    return replace(block, labels=labels), ids.filter(clashes).unique().to_pylist()
