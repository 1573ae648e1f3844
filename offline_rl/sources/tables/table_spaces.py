"""The spaces of a table, once all of its values have been seen."""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from offline_rl.cures import cure
from offline_rl.episodes.source_table_naming import PACKED_LEAF, TableNaming, column_key
from offline_rl.episodes.spaces import AgentSpaces, Array, Leaf, Space, category_counts, describe
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import natural_order
from offline_rl.sources.space_inference import DeclaredSpaces, action_leaf, observation_leaf
from offline_rl.sources.tables.column_layout import ColumnLayout
from offline_rl.sources.tables.spill_by_episode import ActionStatistics, TableStatistics
from offline_rl.sources.tables.vocabularies import refuse_too_many, within_limit

_MAX_INTEGER_LEVELS = 100
_MIN_SPAN_PER_LEVEL = 10
"""Integer actions this sparse are values such as prices, not indices."""
_MAX_FLOAT_LEVELS = 12
_MIN_ROWS_PER_LEVEL = 10
_WHOLE_FLOATS_WARNING = (
    "The actions are whole numbers, so they are choices. "
    f"If any number would do, pass {cure(action_space=...)} with box:LOW:HIGH."
)


def table_spaces(
    layout: ColumnLayout,
    task_statistics: Sequence[TableStatistics],
    parent_spaces: AgentSpaces | None,
    declared: DeclaredSpaces,
) -> tuple[AgentSpaces, list[str]]:
    """Returns the spaces, and warnings. When appending, `parent_spaces` decide whether an action is discrete."""
    leaf_spaces: dict[str, Leaf] = {}
    vocabularies = {}
    warnings = []
    for field in layout.of("obs") + layout.of("action"):
        if field.dtype == "category":
            counts: Counter[str] = Counter()
            for statistics in task_statistics:
                counts.update(statistics.categories.get(field.name))
            if field.role == "action":
                refuse_too_many(field.source(), counts)
                categories = set(counts)
            else:
                stored = [] if parent_spaces is None else parent_spaces.naming.vocabularies.get(field.name, [])
                categories, limit_warnings = within_limit(field.source(), counts, stored)
                warnings += limit_warnings
            if not categories:
                raise InputError(f"{field.source()!r} is empty.")
            vocabularies[field.name] = sorted(
                categories, key=float if field.numeric else lambda category: (natural_order(category), category)
            )
            leaf_spaces[field.name] = Discrete(len(categories))
            warnings += _near_duplicate_warnings(field.source(), categories, "categories")
            warnings += _blank_category_warnings(field.source(), categories)
        elif field.role == "obs":
            leaf_spaces[field.name] = observation_leaf(np.dtype(field.dtype), field.shape)
        else:
            actions = [
                statistics.actions[field.name] for statistics in task_statistics if field.name in statistics.actions
            ]
            parent_leaf = None if parent_spaces is None else parent_spaces.columns().get(field.name)
            is_discrete = declared.discrete_actions if parent_leaf is None else not isinstance(parent_leaf, Box)
            if is_discrete is None:
                is_discrete = _are_discrete(actions, layout, sum(statistics.rows for statistics in task_statistics))
                if (
                    is_discrete
                    and layout.array_starts is not None
                    and not all(statistics.integers for statistics in actions)
                ):
                    warnings.append(_WHOLE_FLOATS_WARNING)
            extremes = [row for statistics in actions for row in statistics.extremes] or [[0] * math.prod(field.shape)]
            leaf_spaces[field.name] = action_leaf(np.array(extremes).reshape(-1, *field.shape), is_discrete)

    if "group" in layout.roles:
        groups = {group for statistics in task_statistics for group in statistics.groups}
        warnings += _near_duplicate_warnings(layout.roles["group"][0], groups, "groups")
    _widen_to_masks(layout, leaf_spaces, vocabularies)
    # A single array's name says nothing about its elements, so a policy has no column names to match.
    named = [role for role in ("obs", "action") if layout.array_starts is None or len(layout.roles[role]) > 1]
    numeric = [field.name for field in layout.fields if field.numeric]
    packed = [column_key(name) for field in layout.fields if field.name == PACKED_LEAF for name in field.columns]
    naming = TableNaming({role: layout.roles[role] for role in named}, vocabularies, numeric, packed)
    observation, action = nest(leaf_spaces, "obs", declared.tuples), nest(leaf_spaces, "action", declared.tuples)
    return AgentSpaces(observation, action, naming), warnings


def has_few_levels(
    layout: ColumnLayout, task_statistics: Sequence[TableStatistics], parent_spaces: AgentSpaces | None
) -> bool:
    """Whether the action is one of a few numbers that do not count from 0, as prices are."""
    if parent_spaces is not None:
        return "action" in parent_spaces.naming.numeric
    options = layout.options
    actions = [statistics.actions["action"] for statistics in task_statistics if "action" in statistics.actions]
    by_position = "action_mask" in layout.roles or any(field.shape for field in layout.of("action_prob"))
    if not actions or layout.of("action")[0].shape or options.env or options.action_space or by_position:
        return False
    levels = _distinct(actions)
    rows = sum(statistics.rows for statistics in task_statistics)
    if all(statistics.integers for statistics in actions):
        if not 1 < len(levels) <= _MAX_INTEGER_LEVELS:
            return False
        return bool(levels.max() - min(levels.min(), 0) >= _MIN_SPAN_PER_LEVEL * len(levels))
    return 1 < len(levels) <= min(_MAX_FLOAT_LEVELS, rows / _MIN_ROWS_PER_LEVEL) and not _look_like_indices(levels)


def _distinct(actions: Sequence[ActionStatistics]) -> Array:
    return np.array(list({value for statistics in actions for value in statistics.distinct}))


def _look_like_indices(values: Array) -> bool:
    """Whether the values look like indices: small whole numbers, with no gap if any is negative.

    -1 and 1 alone are more likely a continuous control at its limits.
    """
    if not len(values) or (values % 1 != 0).any():
        return False
    return bool(np.abs(values).max() < 2 * len(values) and (values.min() >= 0 or np.ptp(values) == len(values) - 1))


def _are_discrete(actions: Sequence[ActionStatistics], layout: ColumnLayout, rows: int) -> bool:
    if "action_mask" in layout.roles or all(statistics.integers for statistics in actions):
        return True
    # pandas and NumPy often save integers as floats.
    values = _distinct(actions)
    repeated = 1 < len(values) < rows and layout.options.env is None
    return _look_like_indices(values) and (repeated or any(statistics.has_missing for statistics in actions))


def _spelling_variants(categories: set[str]) -> dict[str, list[str]]:
    """Groups the categories that differ only in case, Unicode form or trailing punctuation."""
    variants: dict[str, list[str]] = {}
    for category in sorted(categories):
        variants.setdefault(unicodedata.normalize("NFKC", category).casefold().rstrip(".,;"), []).append(category)
    return variants


def _near_duplicate_warnings(column: str, categories: set[str], kind: str) -> list[str]:
    alike = [
        " and ".join(map(repr, written)) for written in _spelling_variants(categories).values() if len(written) > 1
    ]
    return [f"In {column!r}, these count as different {kind}: {listing(alike, 3)}."] if alike else []


def _blank_category_warnings(column: str, categories: set[str]) -> list[str]:
    blanks = [
        repr(written[0])
        for category, written in _spelling_variants(categories).items()
        if category in ("na", "none", "-")
    ]
    return [f"In {column!r}, {listing(blanks)} is a category. Blank the cells if it means missing."] if blanks else []


def _widen_to_masks(layout: ColumnLayout, leaf_spaces: dict[str, Leaf], vocabularies: Mapping[str, list[str]]) -> None:
    """A mask or a list of probabilities has an entry for every choice, also those that were never made."""
    leaf = leaf_spaces.get("action")
    for field in layout.of("action_mask") + layout.of("action_prob"):
        if (field.shape or field.role == "action_mask") and any(name.startswith("action") for name in vocabularies):
            raise InputError(
                f"The actions are text, so nothing says which entry of {field.source()!r} is which action's."
            )
        if isinstance(leaf, Discrete) and field.shape:
            leaf_spaces["action"] = leaf = Discrete(max(int(leaf.n), math.prod(field.shape)), start=int(leaf.start))


def check_mask_width(layout: ColumnLayout, spaces: AgentSpaces) -> None:
    for field in layout.of("action_mask"):
        if (flags := math.prod(field.shape)) != sum(category_counts(spaces.action)):
            raise InputError(f"The action mask has {flags} flags, which does not fit {describe(spaces.action)}.")


def nest(leaf_spaces: Mapping[str, Leaf], role: str, tuples: bool = False) -> Space:
    """Builds the nested space of `role` from leaves with dotted names."""
    if role in leaf_spaces:
        return leaf_spaces[role]
    keys = dict.fromkeys(
        name.removeprefix(f"{role}.").partition(".")[0] for name in leaf_spaces if name.startswith(f"{role}.")
    )
    subspaces: dict[str, Any] = {unquote(key): nest(leaf_spaces, f"{role}.{key}", tuples) for key in keys}
    positions = [str(position) for position in range(len(subspaces))]
    return (
        Tuple([subspaces[position] for position in positions])
        if tuples and subspaces.keys() == set(positions)
        else Dict(subspaces)
    )
