"""Converts between info dicts, whose keys may differ from step to step, and columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from offline_rl.episodes.block import Column
from offline_rl.episodes.spaces import child_name
from offline_rl.errors import InputError

_NUMERIC_TYPES = (bool, int, float, np.bool_, np.number, np.ndarray)


def info_leaves(info: Mapping[str, Any], name: str = "info") -> Iterator[tuple[str, Any]]:
    """Flattens a nested info dict into (column name, value) pairs."""
    for key, value in info.items():
        if not isinstance(key, str):
            raise InputError(f"The keys of an info must be text, got {key!r}.")
        if isinstance(value, Mapping) and value and all(isinstance(child_key, str) for child_key in value):
            yield from info_leaves(value, child_name(name, key))
        else:
            yield child_name(name, key), value


def infos_to_columns(infos: Sequence[Mapping[str, Any]], rows: int) -> dict[str, Column]:
    """A key whose values are numbers of one type and shape gets a typed column; any other is kept as JSON text."""
    values_by_name: dict[str, dict[int, Any]] = {}
    for row, info in enumerate(infos):
        for name, value in info_leaves(info):
            values_by_name.setdefault(name, {})[row] = value
    columns = {}
    for name, by_row in values_by_name.items():
        arrays = [np.asarray(value) for value in by_row.values() if isinstance(value, _NUMERIC_TYPES)]
        array_types = {(array.dtype, array.shape) for array in arrays}
        if len(arrays) == len(by_row) and len(array_types) == 1 and arrays[0].dtype.kind in "biuf" and arrays[0].size:
            values = np.stack(arrays)
        else:
            values = np.array([json.dumps(_encode(value, name)) for value in by_row.values()], dtype=object)
        columns[name] = Column.scatter(rows, np.array(list(by_row)), values)
    return columns


def columns_to_infos(columns: Mapping[str, Column], rows: int) -> list[dict[str, Any]]:
    infos: list[dict[str, Any]] = [{} for _ in range(rows)]
    for name, column in columns.items():
        *parents, key = (unquote(part) for part in name.split(".")[1:])
        for row in np.flatnonzero(column.present):
            nested = infos[row]
            for parent in parents:
                nested = nested.setdefault(parent, {})
            value = column.values[row]
            nested[key] = from_json_cell(value) if column.values.dtype == object else value
    return infos


def from_json_cell(text: str) -> Any:
    return json.loads(text, object_hook=_decode)


def is_storable(value: Any) -> bool:
    try:
        _encode(value, "")
    except InputError:
        return False
    return True


def _encode(value: Any, name: str) -> Any:
    """Encodes a value for JSON. Each JSON object tags a type that JSON lacks, so no user's dict looks like a tag."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return {"array": value.ravel().tolist(), "dtype": value.dtype.str, "shape": list(value.shape)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode(element, name) for element in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), name)}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key, name), _encode(element, name)] for key, element in value.items()]}
    raise InputError(f"{name} holds a {type(value).__name__}. Only numbers, text, arrays and nests of them are stored.")


def _decode(tag: dict[str, Any]) -> Any:
    if "array" in tag:
        return np.array(tag["array"], dtype=tag["dtype"]).reshape(tag["shape"])[()]
    return tuple(tag["tuple"]) if "tuple" in tag else dict(tag["dict"])
