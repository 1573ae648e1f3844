"""Converts between a table's rows and category words, and the numeric observations and actions of its policy."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from offline_rl.episodes.source_table_naming import CATEGORY_BLANKS, FLAG_WORDS, OTHER, PACKED, column_key
from offline_rl.episodes.spaces import AgentSpaces, from_leaves, to_leaves
from offline_rl.errors import InputError, suggestion


def encode_observation(observation: Any, spaces: AgentSpaces) -> Any:
    """Turns a table's row, or an observation with words in it, into numbers. Extra columns are ignored."""
    columns, vocabularies = spaces.naming.columns.get("obs"), spaces.naming.vocabularies
    if columns is None and not any(name.startswith("obs") for name in vocabularies):
        return observation
    if columns is not None and hasattr(observation, "keys"):
        row = {column_key(key): observation[key] for key in list(observation.keys())}
        observation = _from_row(row, observation, columns, spaces)
    values = to_leaves(spaces.observation, observation, "obs")
    for name, value in values.items():
        values[name] = _index_of(value, vocabularies[name], name) if name in vocabularies else _as_number(value)
    return from_leaves(spaces.observation, values, "obs")


def _from_row(row: Mapping[str, Any], original: Any, columns: list[str], spaces: AgentSpaces) -> Any:
    is_dict = isinstance(spaces.observation, Dict)
    if missing := [name for name in columns if column_key(name) not in row]:
        # The dict that a single column held, or a stored observation, may be passed as it is.
        if is_dict and (len(columns) == 1 or PACKED in original):
            return original
        raise InputError(f"The observation has no {missing[0]!r}. It needs the columns {', '.join(columns)}.")
    if len(columns) == 1:
        return row[column_key(columns[0])]
    if packed := spaces.naming.packed:
        return {**row, PACKED: [_as_number(row[key][0] if np.shape(row[key]) == (1,) else row[key]) for key in packed]}
    return row if is_dict else [_as_number(row[column_key(name)]) for name in columns]


def _as_number(value: Any) -> Any:
    """Parses text as a number or a flag where possible, since every cell of a CSV row is text."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    return FLAG_WORDS.get(value.strip().lower(), value)


def _index_of(value: Any, words: list[str], name: str) -> int:
    word = f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value).strip()
    word = unicodedata.normalize("NFC", word)
    if isinstance(value, bool | np.bool_):
        word = next((candidate for candidate in words if candidate.lower() == word.lower()), word)
    # The import reads 7.0 as 7.
    for spelling in (word, re.sub(r"^(-?\d+)\.0$", r"\1", word)):
        with suppress(ValueError):
            return words.index(spelling)
    if OTHER not in words:
        raise InputError(f"{name} is {word!r}, which the training data never had. {suggestion(word, words)}")
    if value is None or word.lower() in CATEGORY_BLANKS or isinstance(value, list | tuple | Mapping) or np.ndim(value):
        raise InputError(f"{name} is {value!r}, but it needs one category.")
    return words.index(OTHER)


def has_other(observations: Sequence[Any], spaces: AgentSpaces) -> list[bool]:
    """For each encoded observation, whether one of its categories was read as "other"."""
    codes = spaces.naming.other_codes()
    rows = (to_leaves(spaces.observation, observation, "obs") if codes else {} for observation in observations)
    return [any(row[name] == code for name, code in codes.items()) for row in rows]


def decode_action(action: Any, spaces: AgentSpaces) -> Any:
    """Turns an action's category indices back into the table's values."""
    vocabularies = spaces.naming.vocabularies
    if not vocabularies:
        return action
    values = to_leaves(spaces.action, action, "action")
    words = {name: spaces.naming.values_of(name)[value] for name, value in values.items() if name in vocabularies}
    decoded = from_leaves(spaces.action, values | words, "action")
    columns = spaces.naming.columns.get("action", [])
    if len(columns) > 1 and isinstance(decoded, dict):
        return {name: decoded[column_key(name)] for name in columns}
    return decoded
