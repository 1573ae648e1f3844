"""Lets a policy that was trained on a table take its columns and words, and answer in them."""

import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from offline_rl.episodes.spaces import AgentSpaces, from_leaves, to_leaves
from offline_rl.episodes.table_naming import FLAG_WORDS, PACKED, column_key
from offline_rl.errors import InputError, suggestion


def numbered_observation(observation: Any, spaces: AgentSpaces) -> Any:
    """A row may have further columns, which are not looked at."""
    columns, vocabularies = spaces.naming.columns.get("obs"), spaces.naming.vocabularies
    if columns is None and not any(name.startswith("obs") for name in vocabularies):
        return observation
    if columns is not None and hasattr(observation, "keys"):
        observation = _from_row(
            {column_key(key): observation[key] for key in list(observation.keys())}, observation, columns, spaces
        )
    values = to_leaves(spaces.observation, observation, "obs")
    for name, value in values.items():
        values[name] = _number_of(value, vocabularies[name], name) if name in vocabularies else _as_number(value)
    return from_leaves(spaces.observation, values, "obs")


def _from_row(row: Mapping[str, Any], given: Any, columns: list[str], spaces: AgentSpaces) -> Any:
    is_dict = isinstance(spaces.observation, Dict)
    if lacking := [name for name in columns if column_key(name) not in row]:
        # The dict that a single column held, or a stored observation, may be passed as it is.
        if is_dict and (len(columns) == 1 or PACKED in given):
            return given
        raise InputError(f"The observation has no {lacking[0]!r}. It needs the columns {', '.join(columns)}.")
    if len(columns) == 1:
        return row[column_key(columns[0])]
    if packed := spaces.naming.packed:
        return {**row, PACKED: [_as_number(row[key][0] if np.shape(row[key]) == (1,) else row[key]) for key in packed]}
    return row if is_dict else [_as_number(row[column_key(name)]) for name in columns]


def _as_number(value: Any) -> Any:
    """A row of a CSV file is all text."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    return FLAG_WORDS.get(value.strip().lower(), value)


def _number_of(value: Any, words: list[str], name: str) -> int:
    word = f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value).strip()
    word = unicodedata.normalize("NFC", word)
    if isinstance(value, bool | np.bool_):
        word = next((own for own in words if own.lower() == word.lower()), word)
    if word not in words:
        raise InputError(f"{name} is {word!r}, which the training data never had. {suggestion(word, words)}")
    return words.index(word)


def worded_action(action: Any, spaces: AgentSpaces) -> Any:
    vocabularies = spaces.naming.vocabularies
    if not vocabularies:
        return action
    values = to_leaves(spaces.action, action, "action")
    words = {name: spaces.naming.values_of(name)[value] for name, value in values.items() if name in vocabularies}
    worded = from_leaves(spaces.action, values | words, "action")
    columns = spaces.naming.columns.get("action", [])
    return (
        {name: worded[column_key(name)] for name in columns}
        if len(columns) > 1 and isinstance(worded, dict)
        else worded
    )
