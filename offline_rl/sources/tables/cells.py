"""Converts a column's cells to numbers, flags or strings. A cell that does not fit is an error that names its row."""

import math
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.source_table_naming import CATEGORY_BLANKS, FLAG_WORDS
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate, any_in_row, first_row
from offline_rl.errors import InputError
from offline_rl.sources.size_limits import MAX_CELL_BYTES, too_large
from offline_rl.sources.tables.nested_cells import is_list, is_text

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_BLANKS = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "\\n", "-"])
_CATEGORY_BLANKS = pa.array(CATEGORY_BLANKS)
_ALL_FLAG_WORDS = FLAG_WORDS | {"t": 1, "y": 1, "f": 0, "n": 0}


def refuse(column: pa.Array, bad: Array | pa.Array, name: str, locate: Locate, problem: str) -> None:
    flags = bad if isinstance(bad, np.ndarray) else bad.fill_null(False).to_numpy(zero_copy_only=False)
    if (row := first_row(flags)) is not None:
        raise InputError(f"{name!r} is {str(column[row].as_py())[:60]!r} at {locate(row)}, {problem}")


def plain(column: pa.ChunkedArray | pa.Array, name: str, locate: Locate) -> pa.Array:
    """Returns one unchunked array, with dictionaries decoded and text as `string`."""
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if is_text(array.type) or pa.types.is_string_view(array.type):
        array = array.cast(pa.string())
        if array.nbytes > MAX_CELL_BYTES:
            row = first_row(pc.binary_length(array).fill_null(0).to_numpy() > MAX_CELL_BYTES)
            if row is not None:
                raise too_large(f"{name!r} at {locate(row)}", MAX_CELL_BYTES)
    return array


def without_blanks(text: pa.Array) -> pa.Array:
    """Trims the text, and turns every spelling of "no value" into null."""
    trimmed = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.utf8_lower(trimmed), _BLANKS), None, trimmed)


def number_text(text: pa.Array, flags: dict[str, int] = FLAG_WORDS) -> pa.Array:
    """Normalises text for parsing as numbers, with flag words such as `true` as digits."""
    lowered = pc.replace_substring(pc.utf8_lower(without_blanks(text)), "\N{MINUS SIGN}", "-")
    digits = pa.array([str(value) for value in flags.values()]).take(pc.index_in(lowered, pa.array(list(flags))))
    return pc.utf8_ltrim(pc.coalesce(digits, lowered), "+")


def as_numbers(column: pa.Array, name: str, locate: Locate, flags: dict[str, int] = FLAG_WORDS) -> Array:
    """Returns floats, with NaN for missing cells."""
    if is_text(column.type):
        try:
            column = column.cast(pa.float64())
        except pa.ArrowInvalid:
            text = number_text(column, flags)
            problem = (
                f"which is not a number. Mend it; or pass {cure(categorical=...)} for categories, "
                f"{cure(decimal=...)} for commas."
            )
            refuse(column, pc.invert(pc.match_substring_regex(text, _NUMBER)), name, locate, problem)
            column = text.cast(pa.float64())
    elif not is_numeric(column.type):
        refuse(column, column.is_valid(), name, locate, "where a number is expected.")
        return np.full(len(column), np.nan)
    floats = column if pa.types.is_float32(column.type) else column.cast(pa.float64(), safe=False)
    numbers: Array = floats.to_numpy(zero_copy_only=False)
    return numbers


def is_numeric(data_type: pa.DataType) -> bool:
    return any(
        test(data_type)
        for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    )


def holds_numbers(column: pa.Array) -> bool:
    if is_text(column.type):
        return bool(pc.all(pc.match_substring_regex(without_blanks(column), _NUMBER)).as_py())
    return bool(len(column)) and is_numeric(column.type)


def holds_flags(column: pa.Array) -> bool:
    if is_text(column.type):
        return bool(pc.all(pc.match_substring_regex(number_text(column, _ALL_FLAG_WORDS), r"^[01](\.0*)?$")).as_py())
    return is_numeric(column.type) and bool(np.isin(column.to_numpy(zero_copy_only=False), (0, 1)).all())


def innermost(column: pa.Array) -> pa.Array:
    return innermost(column.flatten()) if is_list(column.type) else column


def written_as_integers(column: pa.Array) -> bool:
    values = innermost(column)
    if is_text(values.type):
        return not pc.any(pc.invert(pc.match_substring_regex(number_text(values), r"^-?\d+$"))).as_py()
    return any([len(values) == values.null_count, pa.types.is_integer(values.type), pa.types.is_boolean(values.type)])


def as_arrays(
    column: pa.Array, shape: tuple[int, ...], dtype: str, exact: bool, name: str, locate: Locate
) -> tuple[Array, Array]:
    """Returns values [rows, *shape] and which rows have a cell. Missing values are NaN or, if `exact`, zero."""
    present = column.is_valid().to_numpy(zero_copy_only=False)
    if not shape and not exact:
        return as_numbers(column, name, locate).astype(dtype, copy=False), present
    rows = np.flatnonzero(present)
    if not len(rows):
        return np.full((len(column), *shape), 0 if exact else np.nan, dtype), present
    values = column.drop_null()
    per_row = 1
    for size in shape:
        if getattr(values.type, "list_size", None) != size or values.null_count:
            lengths = pc.list_value_length(values).fill_null(-1).to_numpy() if is_list(values.type) else np.full(1, -1)
            if (index := first_row(lengths != size)) is not None:
                raise InputError(
                    f"{name!r} at {locate(rows[index // per_row])} does not have the shape {shape} of the first rows."
                )
        values = values.flatten()
        per_row *= size
    if not exact:
        flat = as_numbers(values, name, lambda index: locate(rows[index // per_row]))
    elif values.type != pa.from_numpy_dtype(dtype) or values.null_count:
        raise InputError(f"{name!r} holds {dtype} in the first rows, but not at {locate(rows[0])}.")
    else:
        flat = values.to_numpy(zero_copy_only=False)
    arrays = flat.astype(dtype, copy=False).reshape(len(rows), *shape)
    if len(rows) < len(column):
        padded = np.full((len(column), *shape), 0 if exact else np.nan, dtype)
        padded[present] = arrays
        return padded, present
    return arrays, present


def refuse_inexact(column: pa.Array, numbers: Array, name: str, locate: Locate, advice: str) -> None:
    """Refuses integers that float64 cannot hold exactly."""
    large = any_in_row(np.abs(numbers) >= 2**53)
    if large.any() and written_as_integers(column):
        refuse(column, large, name, locate, f"a whole number too large to be kept exactly. {advice}")


def as_flags(column: pa.Array, name: str, locate: Locate, inverted: bool) -> Array:
    """A blank cell counts as not set, even in an inverted flag."""
    numbers = as_numbers(column, name, locate, _ALL_FLAG_WORDS)
    refuse(column, (numbers != 0) & (numbers != 1) & ~np.isnan(numbers), name, locate, "but a flag is true or false.")
    flags: Array = numbers == (0 if inverted else 1)
    return flags


def as_outcomes(column: pa.Array, name: str, locate: Locate) -> Array:
    """Returns floats, with 0 and 1 for flags, and NaN for missing cells."""
    if is_text(column.type):
        is_number = pc.match_substring_regex(number_text(column, _ALL_FLAG_WORDS), _NUMBER)
        problem = f"but an outcome is a number or a flag. Mend it, or keep the column with {column_cure(info=...)}."
        refuse(column, pc.invert(is_number), name, locate, problem)
    return as_numbers(column, name, locate, _ALL_FLAG_WORDS).astype(np.float64)


def as_strings(column: pa.Array, name: str, locate: Locate) -> pa.Array:
    """Returns strings, with null for blanks. A whole number gives the same string whether it is written 7 or 7.0."""
    if pa.types.is_null(column.type):
        return column.cast(pa.string())
    try:
        encoded = pc.dictionary_encode(column)
        distinct = encoded.dictionary
        if pa.types.is_floating(distinct.type):
            strings = pa.array([_float_as_string(number) for number in distinct.to_pylist()], pa.string())
        elif pa.types.is_fixed_size_binary(distinct.type):
            strings = pa.array([data.hex() for data in distinct.to_pylist()], pa.string())
        else:
            strings = pc.replace_substring_regex(
                pc.utf8_trim_whitespace(distinct.cast(pa.string())), r"^(-?\d+)\.0$", r"\1"
            )
    except pa.ArrowException:
        raise InputError(f"{name!r} holds {column.type} at {locate(0)}, where text or a number is expected.") from None
    if not pc.all(pc.string_is_ascii(strings), min_count=0).as_py():
        # Most systems write an accented letter as one code point, but some as two.
        normalised = [None if text is None else unicodedata.normalize("NFC", text) for text in strings.to_pylist()]
        strings = pa.array(normalised, pa.string())
    return pc.if_else(pc.is_in(pc.utf8_lower(strings), _CATEGORY_BLANKS), None, strings).take(encoded.indices)


def _float_as_string(number: float | None) -> str | None:
    if number is None or math.isnan(number):
        return None
    return f"{number:.0f}" if number.is_integer() else str(number)
