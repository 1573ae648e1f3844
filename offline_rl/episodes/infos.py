"""Info dicts, whose keys come and go, as columns."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from offline_rl.episodes.block import Column
from offline_rl.episodes.spaces import child_name
from offline_rl.errors import InputError

_NUMBERS = (bool, int, float, np.bool_, np.number, np.ndarray)


def info_leaves(info: Mapping[str, Any], name: str = "info") -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if not isinstance(key, str):
            raise InputError(f"The keys of an info must be text, got {key!r}.")
        if isinstance(value, Mapping) and value and all(isinstance(inner, str) for inner in value):
            yield from info_leaves(value, child_name(name, key))
        else:
            yield child_name(name, key), value


def infos_to_columns(infos: Sequence[Mapping[str, Any]], rows: int) -> dict[str, Column]:
    """A key whose values are numbers of one type and shape gets a typed column; any other is kept as JSON text."""
    found: dict[str, dict[int, Any]] = {}
    for row, info in enumerate(infos):
        for name, value in info_leaves(info):
            found.setdefault(name, {})[row] = value
    columns = {}
    for name, by_row in found.items():
        arrays = [np.asarray(value) for value in by_row.values() if isinstance(value, _NUMBERS)]
        kinds = {(array.dtype, array.shape) for array in arrays}
        if len(arrays) == len(by_row) and len(kinds) == 1 and arrays[0].dtype.kind in "biuf" and arrays[0].size:
            values = np.stack(arrays)
        else:
            values = np.array([json.dumps(_tagged(value, name)) for value in by_row.values()], dtype=object)
        columns[name] = Column.scatter(rows, np.array(list(by_row)), values)
    return columns


def columns_to_infos(columns: Mapping[str, Column], rows: int) -> list[dict[str, Any]]:
    infos: list[dict[str, Any]] = [{} for _ in range(rows)]
    for name, column in columns.items():
        *parents, key = (unquote(part) for part in name.split(".")[1:])
        for row in np.flatnonzero(column.present):
            holder = infos[row]
            for parent in parents:
                holder = holder.setdefault(parent, {})
            value = column.values[row]
            holder[key] = from_json_cell(value) if column.values.dtype == object else value
    return infos


def from_json_cell(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def is_storable(value: Any) -> bool:
    try:
        _tagged(value, "")
    except InputError:
        return False
    return True


def _tagged(value: Any, name: str) -> Any:
    """Every JSON object is a tag for a type that JSON lacks, so no user's dict can be mistaken for one."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return {"array": value.ravel().tolist(), "dtype": value.dtype.str, "shape": list(value.shape)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_tagged(part, name) for part in value]
    if isinstance(value, tuple):
        return {"tuple": _tagged(list(value), name)}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key, name), _tagged(part, name)] for key, part in value.items()]}
    raise InputError(f"{name} holds a {type(value).__name__}. Only numbers, text, arrays and nests of them are stored.")


def _untagged(tag: dict[str, Any]) -> Any:
    if "array" in tag:
        return np.array(tag["array"], dtype=tag["dtype"]).reshape(tag["shape"])[()]
    return tuple(tag["tuple"]) if "tuple" in tag else dict(tag["dict"])
