"""Lists and dicts in cells, as Arrow arrays."""

import ast
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.spaces import MAX_DEPTH, Array
from offline_rl.episodes.validation import Locate
from offline_rl.errors import InputError
from offline_rl.sources.size_limits import too_deep

_SPACE_BETWEEN_ITEMS = re.compile(r"(?<=[\d.\]a-z])\s+(?=[-\d.\[a-z])", re.IGNORECASE)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


def is_list(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)
    )


def is_text(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(data_type) or pa.types.is_large_string(data_type))


def check_depth(data_type: pa.DataType, where: str, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(where)
    for index in range(data_type.num_fields):
        check_depth(data_type.field(index).type, where, depth + 1)


def leaves_of(column: pa.Array, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    """Yields each leaf of a column of nested dicts, with its path of keys."""
    if not pa.types.is_struct(column.type):
        yield path, column
        return
    for field, child in zip(column.type, column.flatten(), strict=True):
        yield from leaves_of(child, (*path, field.name))


def with_shape(lists: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Reshapes flat lists into nested ones. If any list has another size, all stay as they are."""
    if len(shape) < 2 or pc.any(pc.not_equal(pc.list_value_length(lists), math.prod(shape))).as_py():
        return lists
    return _nested(lists.flatten(), shape, lists.is_valid().to_numpy(zero_copy_only=False))


def _nested(values: pa.Array, shape: tuple[int, ...], present: Array) -> pa.Array:
    for size in reversed(shape[1:]):
        values = pa.FixedSizeListArray.from_arrays(values, size)
    offsets = np.concatenate([[0], np.cumsum(present)]) * shape[0]
    return pa.LargeListArray.from_arrays(offsets, values, mask=pa.array(~present))


def from_numpy(values: Array, present: Array | None = None) -> pa.Array:
    """Returns one cell per row. With `present`, `values` holds only the rows of the non-null cells."""
    flat = pa.array(values.ravel())
    if values.ndim == 1:
        return flat
    return _nested(flat, values.shape[1:], np.ones(len(values), bool) if present is None else present)


def from_python(values: Sequence[Any], where: str, depth: int = 0) -> pa.Array:
    """Cells of mixed types become text, which is then read as a CSV's would be."""
    if depth > MAX_DEPTH:
        raise too_deep(where)
    non_null = [value for value in values if value is not None]
    present = np.array([value is not None for value in values], bool)
    if non_null and all(isinstance(value, dict) and value for value in non_null):
        keys = list(dict.fromkeys(key for value in non_null for key in value))
        children = [
            from_python([None if value is None else value.get(key) for value in values], where, depth + 1)
            for key in keys
        ]
        return pa.StructArray.from_arrays(children, [str(key) for key in keys], mask=pa.array(~present))
    if non_null and all(
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim for value in non_null
    ):
        if len({value.shape for value in non_null}) == 1 and non_null[0].size:
            return from_numpy(np.stack(non_null), present)
        values = [None if value is None else value.tolist() for value in values]
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if value is None else str(value) for value in values], pa.string())
    check_depth(array.type, where, depth)
    return array


def looks_nested(column: pa.Array) -> bool:
    return is_text(column.type) and bool(pc.all(pc.match_substring_regex(column, r"^\s*(\[.*|\{|\(.*\)\s*$)")).as_py())


def parse_nested(column: pa.Array, name: str, locate: Locate) -> pa.Array:
    """Parses lists and dicts from text, as JSON, Python or NumPy writes them."""
    if pc.all(pc.match_substring_regex(column, r"^\[[^\[\]{}()\"']*\]$")).as_py():
        # Flat lists are the usual case, and need no Python per cell.
        inner = pc.utf8_trim(column, "[] \t\r\n")
        return pc.split_pattern_regex(inner, r"\s*[,;]\s*|\s+")
    return from_python([_parse(text, name, locate, row) for row, text in enumerate(column.to_pylist())], repr(name))


def _parse(text: str | None, name: str, locate: Locate, row: int) -> Any:
    if text is None or not (text := text.strip()):
        return None
    try:
        try:
            return json.loads(text)
        except ValueError:
            literal = _NUMPY_SCALAR.sub(r"\1", text)
            return ast.literal_eval(literal if "," in text else _SPACE_BETWEEN_ITEMS.sub(",", literal))
    except (RecursionError, MemoryError):
        raise too_deep(f"{name!r} at {locate(row)}") from None
    except (ValueError, SyntaxError, TypeError):
        raise InputError(f"{name!r} is {text[:60]!r} at {locate(row)}, which is no list or dict of numbers.") from None
