"""The spaces of a table, once all of its values have been seen."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from offline_rl.episodes.naming import Naming
from offline_rl.episodes.spaces import AgentSpaces, Leaf, Space, category_counts, describe
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import natural_order
from offline_rl.sources.spaces import action_leaf, observation_leaf
from offline_rl.sources.tables.layout import Field, Layout
from offline_rl.sources.tables.scatter import ActionSurvey, Survey, check_vocabulary


def table_spaces(
    layout: Layout, surveys: Sequence[Survey], earlier: AgentSpaces | None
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
            vocabularies[field.name] = sorted(words, key=lambda word: (natural_order(word), word))
            found[field.name] = Discrete(len(words))
            warnings += _about_spellings(field, words)
        elif field.role == "obs":
            found[field.name] = observation_leaf(np.dtype(field.dtype), field.shape)
        else:
            own = [survey.actions[field.name] for survey in surveys if field.name in survey.actions]
            known = None if earlier is None else earlier.columns().get(field.name)
            has_choices = (
                _are_choices(own, "action_mask" in layout.roles) if known is None else not isinstance(known, Box)
            )
            extremes = np.array([row for survey in own for row in survey.extremes] or [[0] * math.prod(field.shape)])
            found[field.name] = action_leaf(extremes.reshape(-1, *field.shape), has_choices)

    _widen_to_masks(layout, found, vocabularies)
    naming = Naming({role: layout.roles[role] for role in ("obs", "action")}, vocabularies)
    return AgentSpaces(_nest(found, "obs"), _nest(found, "action"), naming), warnings


def _are_choices(surveys: Sequence[ActionSurvey], masked: bool) -> bool:
    if masked or all(survey.integers for survey in surveys):
        return True
    # pandas turns a column of integers with blanks into floats. Choices are numbered densely from about zero.
    distinct = np.array(list({value for survey in surveys for value in survey.distinct}))
    return bool(
        any(survey.blanks for survey in surveys)
        and len(distinct)
        and (distinct % 1 == 0).all()
        and np.abs(distinct).max() < 2 * len(distinct)
    )


def _about_spellings(field: Field, words: set[str]) -> list[str]:
    spellings: dict[str, list[str]] = {}
    for word in sorted(words):
        spellings.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip(".,;"), []).append(word)
    alike = [" and ".join(map(repr, own)) for own in spellings.values() if len(own) > 1]
    warnings = [f"In {field.source()!r}, these count as different categories: {listing(alike, 3)}."] * bool(alike)
    if blanks := [repr(own[0]) for word, own in spellings.items() if word in ("na", "none", "-")]:
        warnings.append(f"In {field.source()!r}, {listing(blanks)} is a category. Blank the cells if it means missing.")
    return warnings


def _widen_to_masks(layout: Layout, found: dict[str, Leaf], vocabularies: Mapping[str, list[str]]) -> None:
    """A mask or a list of probabilities has an entry for every choice, also those that were never made."""
    leaf = found.get("action")
    for field in layout.of("action_mask") + layout.of("action_prob"):
        if (field.shape or field.role == "action_mask") and any(name.startswith("action") for name in vocabularies):
            raise InputError(
                f"The actions are text, so nothing says which entry of {field.source()!r} is which action's."
            )
        if isinstance(leaf, Discrete) and field.shape:
            found["action"] = leaf = Discrete(max(int(leaf.n), math.prod(field.shape)), start=int(leaf.start))


def check_mask_width(layout: Layout, spaces: AgentSpaces) -> None:
    for field in layout.of("action_mask"):
        if (flags := math.prod(field.shape)) != sum(category_counts(spaces.action)):
            raise InputError(f"The action mask has {flags} flags, which does not fit {describe(spaces.action)}.")


def _nest(found: Mapping[str, Leaf], role: str) -> Space:
    if role in found:
        return found[role]
    keys = dict.fromkeys(
        name.removeprefix(f"{role}.").partition(".")[0] for name in found if name.startswith(f"{role}.")
    )
    parts: dict[str, Any] = {unquote(key): _nest(found, f"{role}.{key}") for key in keys}
    return Dict(parts)
