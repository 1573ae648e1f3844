"""Converts stored steps to the observations that a function takes, and its actions back to stored values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from offline_rl.episodes.source_table_naming import PACKED, column_key
from offline_rl.episodes.spaces import (
    AgentSpaces,
    Array,
    Leaf,
    categories,
    describe,
    from_leaves,
    leaves,
    shape_of,
    to_leaves,
)
from offline_rl.errors import InputError, suggestion


def _unknown_column(name: str, columns: Sequence[str]) -> InputError:
    return InputError(f"The policy function reads {name!r}, which the observation lacks. {suggestion(name, columns)}")


class _Row(dict[str, Any]):
    """A table's row. Names match as they do at import, whatever their case."""

    def __missing__(self, name: str) -> Any:
        for column, value in self.items():
            if column_key(column) == column_key(name):
                return value
        raise _unknown_column(str(name), list(self))


class _NumericRow(np.ndarray[Any, Any]):
    """A row of numbers alone is a vector, as an environment's would be, that can be indexed by column name too."""

    positions: Mapping[str, int] = _Row()

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self.positions[key] if isinstance(key, str) else key)


def observations_of(columns: Mapping[str, Array], spaces: AgentSpaces) -> Iterator[Any]:
    """One observation for each row of the observation's leaves. Categories are the table's values, not codes."""
    space, naming = spaces.observation, spaces.naming
    values: dict[str, Any] = {}
    for name, leaf in leaves(space, "obs").items():
        if name in naming.vocabularies:
            values[name] = np.array(naming.values_of(name), object)[columns[name]]
        else:
            # A copy, or a function that works in place would change the log.
            values[name] = columns[name].tolist() if isinstance(leaf, Discrete) else columns[name].copy()
    names = naming.columns.get("obs", [])
    positions = _Row({name: position for position, name in enumerate(names)})
    keys = {name: column_key(name) for name in names}
    for row in zip(*values.values(), strict=True):
        observation = from_leaves(space, dict(zip(values, row, strict=True)), "obs")
        if len(names) > 1 and isinstance(space, Dict):
            cells = observation | dict(zip(naming.packed, observation.get(PACKED, ()), strict=True))
            observation = _Row({name: _scalar_if_single(cells[key]) for name, key in keys.items()})
        elif names and "obs" in naming.vocabularies:
            observation = _Row({names[0]: observation})
        elif names and space.shape == (len(names),):
            observation = observation.view(_NumericRow)
            observation.positions = positions
        yield observation


def _scalar_if_single(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value


def stored_actions(actions: Sequence[Any], spaces: AgentSpaces) -> dict[str, Array]:
    """The leaves [rows, ...] of a function's actions, checked. Numbers may lie beyond the log's bounds."""
    rows = [to_leaves(spaces.action, _by_position(action, spaces), "action") for action in actions]
    stored = {}
    for name, leaf in leaves(spaces.action, "action").items():
        values = [row[name] for row in rows]
        if name in spaces.naming.vocabularies:
            stored[name] = _codes(values, spaces.naming.values_of(name))
        elif (numbers := _numbers(values, leaf)) is not None:
            stored[name] = numbers
        else:
            stored[name] = np.concatenate([_checked_numbers(value, leaf) for value in values])
    return stored


def _by_position(action: Any, spaces: AgentSpaces) -> Any:
    """An action that was given as `{column: value}`, in the form of its space."""
    names = spaces.naming.columns.get("action")
    if not names or not isinstance(action, Mapping) or (len(names) == 1 and isinstance(spaces.action, Dict)):
        return action
    cells = {column_key(name): value for name, value in action.items()}
    if cells.keys() != set(map(column_key, names)):
        raise InputError(f"The policy function returned {action!r}, but the action has the columns {', '.join(names)}.")
    if isinstance(spaces.action, Dict):
        return cells
    return [cells[column_key(name)] for name in names] if len(names) > 1 else cells[column_key(names[0])]


def _codes(values: Sequence[Any], choices: Sequence[str | float]) -> Array:
    codes = {str(choice).lower(): code for code, choice in enumerate(choices)}
    exact = {choice: code for code, choice in enumerate(choices)}

    def code_of(value: Any) -> int:
        code = exact.get(value) if isinstance(value, str | int | float) else None
        if code is None and not isinstance(value, str):
            code = codes.get(str(value).lower())
        if code is None:
            hint = suggestion(str(value), map(str, choices))
            raise InputError(f"The policy function returned {value!r}, which is no action of the log. {hint}")
        return code

    return np.array([code_of(_scalar_if_single(value)) for value in values])


def _numbers(values: Sequence[Any], leaf: Leaf) -> Array | None:
    """[rows, *shape], or None unless all the values are alike and valid."""
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    shape = shape_of(leaf)
    is_single = array[0].size == 1 == np.prod(shape) if array.dtype.kind in "biuf" else False
    if array.dtype.kind not in "biuf" or not (array.shape[1:] == shape or is_single):
        return None
    flat = array.reshape(len(array), -1).astype(float)
    valid = np.abs(flat) <= np.finfo(np.float32).max
    if not isinstance(leaf, Box):
        counts, starts = categories(leaf)
        valid &= (flat == flat.round()) & (flat >= starts) & (flat < starts + counts)
    return flat.reshape(-1, *shape).astype(float if isinstance(leaf, Box) else int) if valid.all() else None


def _checked_numbers(value: Any, leaf: Leaf) -> Array:
    if (numbers := _numbers([value], leaf)) is None:
        raise InputError(f"The policy function returned {value!r}, which does not fit {describe(leaf)}.")
    return numbers
