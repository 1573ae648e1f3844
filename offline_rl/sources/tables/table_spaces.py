"""The spaces of a table, once all of its values have been seen."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from offline_rl.episodes.spaces import AgentSpaces, Array, Leaf, Space, category_counts, describe
from offline_rl.episodes.table_naming import PACKED_LEAF, TableNaming, column_key
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import natural_order
from offline_rl.sources.space_inference import Declared, action_leaf, observation_leaf
from offline_rl.sources.tables.column_layout import ColumnLayout
from offline_rl.sources.tables.partitioning import ActionStatistics, TableStatistics, check_vocabulary

_MOST_WHOLE_LEVELS, _SPARSE = 100, 10
_MOST_LEVELS, _ROWS_PER_LEVEL = 12, 10
_WHOLE_FLOATS = (
    "The actions are whole numbers, so they are choices. If any number would do, pass --action-space box:LOW:HIGH."
)


def table_spaces(
    layout: ColumnLayout, surveys: Sequence[TableStatistics], earlier: AgentSpaces | None, declared: Declared
) -> tuple[AgentSpaces, list[str]]:
    """When appending, the `earlier` spaces settle whether an action is a choice."""
    found: dict[str, Leaf] = {}
    vocabularies, warnings = {}, []
    for field in layout.of("obs") + layout.of("action"):
        if field.dtype == "word":
            words = {word for survey in surveys for word in survey.words.get(field.name, ())}
            check_vocabulary(field.source(), words)
            if not words:
                raise InputError(f"{field.source()!r} is empty.")
            vocabularies[field.name] = sorted(
                words, key=float if field.numeric else lambda word: (natural_order(word), word)
            )
            found[field.name] = Discrete(len(words))
            warnings += _about_alike(field.source(), words, "categories") + _about_blanks(field.source(), words)
        elif field.role == "obs":
            found[field.name] = observation_leaf(np.dtype(field.dtype), field.shape)
        else:
            own = [survey.actions[field.name] for survey in surveys if field.name in survey.actions]
            known = None if earlier is None else earlier.columns().get(field.name)
            has_choices = declared.choices if known is None else not isinstance(known, Box)
            if has_choices is None:
                has_choices = _are_choices(own, layout, sum(survey.rows for survey in surveys))
                if has_choices and layout.array_starts is not None and not all(survey.integers for survey in own):
                    warnings.append(_WHOLE_FLOATS)
            extremes = np.array([row for survey in own for row in survey.extremes] or [[0] * math.prod(field.shape)])
            found[field.name] = action_leaf(extremes.reshape(-1, *field.shape), has_choices)

    if "group" in layout.roles:
        groups = {group for survey in surveys for group in survey.groups}
        warnings += _about_alike(layout.roles["group"][0], groups, "groups")
    _widen_to_masks(layout, found, vocabularies)
    # What one array is called says nothing about its elements, so a policy has no name to match.
    named = [role for role in ("obs", "action") if layout.array_starts is None or len(layout.roles[role]) > 1]
    numeric = [field.name for field in layout.fields if field.numeric]
    packed = [column_key(name) for field in layout.fields if field.name == PACKED_LEAF for name in field.columns]
    naming = TableNaming({role: layout.roles[role] for role in named}, vocabularies, numeric, packed)
    return AgentSpaces(_nest(found, "obs", declared.tuples), _nest(found, "action", declared.tuples), naming), warnings


def has_few_levels(layout: ColumnLayout, surveys: Sequence[TableStatistics], earlier: AgentSpaces | None) -> bool:
    """Whether the action is one of a few numbers that do not count from 0, as prices are."""
    if earlier is not None:
        return "action" in earlier.naming.numeric
    options, found = layout.options, [survey.actions["action"] for survey in surveys if "action" in survey.actions]
    by_position = "action_mask" in layout.roles or any(field.shape for field in layout.of("action_prob"))
    if not found or layout.of("action")[0].shape or options.env or options.action_space or by_position:
        return False
    levels, rows = _distinct(found), sum(survey.rows for survey in surveys)
    if all(survey.integers for survey in found):
        return 1 < len(levels) <= _MOST_WHOLE_LEVELS and levels.max() - min(levels.min(), 0) >= _SPARSE * len(levels)
    return 1 < len(levels) <= min(_MOST_LEVELS, rows / _ROWS_PER_LEVEL) and not _count_from_zero(levels)


def _distinct(surveys: Sequence[ActionStatistics]) -> Array:
    return np.array(list({value for survey in surveys for value in survey.distinct}))


def _count_from_zero(values: Array) -> bool:
    """Or from below it with no gap: -1 and 1 alone are more likely a control at its limits."""
    if not len(values) or (values % 1 != 0).any():
        return False
    return bool(np.abs(values).max() < 2 * len(values) and (values.min() >= 0 or np.ptp(values) == len(values) - 1))


def _are_choices(surveys: Sequence[ActionStatistics], layout: ColumnLayout, rows: int) -> bool:
    if "action_mask" in layout.roles or all(survey.integers for survey in surveys):
        return True
    # pandas and NumPy often save integers as floats.
    values = _distinct(surveys)
    repeated = 1 < len(values) < rows and layout.options.env is None
    return _count_from_zero(values) and (repeated or any(survey.blanks for survey in surveys))


def _spellings(words: set[str]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for word in sorted(words):
        spellings.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip(".,;"), []).append(word)
    return spellings


def _about_alike(column: str, words: set[str], kind: str) -> list[str]:
    alike = [" and ".join(map(repr, written)) for written in _spellings(words).values() if len(written) > 1]
    return [f"In {column!r}, these count as different {kind}: {listing(alike, 3)}."] if alike else []


def _about_blanks(column: str, words: set[str]) -> list[str]:
    blanks = [repr(written[0]) for word, written in _spellings(words).items() if word in ("na", "none", "-")]
    return [f"In {column!r}, {listing(blanks)} is a category. Blank the cells if it means missing."] if blanks else []


def _widen_to_masks(layout: ColumnLayout, found: dict[str, Leaf], vocabularies: Mapping[str, list[str]]) -> None:
    """A mask or a list of probabilities has an entry for every choice, also those that were never made."""
    leaf = found.get("action")
    for field in layout.of("action_mask") + layout.of("action_prob"):
        if (field.shape or field.role == "action_mask") and any(name.startswith("action") for name in vocabularies):
            raise InputError(
                f"The actions are text, so nothing says which entry of {field.source()!r} is which action's."
            )
        if isinstance(leaf, Discrete) and field.shape:
            found["action"] = leaf = Discrete(max(int(leaf.n), math.prod(field.shape)), start=int(leaf.start))


def check_mask_width(layout: ColumnLayout, spaces: AgentSpaces) -> None:
    for field in layout.of("action_mask"):
        if (flags := math.prod(field.shape)) != sum(category_counts(spaces.action)):
            raise InputError(f"The action mask has {flags} flags, which does not fit {describe(spaces.action)}.")


def _nest(found: Mapping[str, Leaf], role: str, tuples: bool) -> Space:
    if role in found:
        return found[role]
    keys = dict.fromkeys(
        name.removeprefix(f"{role}.").partition(".")[0] for name in found if name.startswith(f"{role}.")
    )
    parts: dict[str, Any] = {unquote(key): _nest(found, f"{role}.{key}", tuples) for key in keys}
    places = [str(place) for place in range(len(parts))]
    return Tuple([parts[place] for place in places]) if tuples and parts.keys() == set(places) else Dict(parts)
