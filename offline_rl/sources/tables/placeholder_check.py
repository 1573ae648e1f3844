"""Applies the `placeholders` option to the values, such as -9999, that the first pass counted."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from offline_rl.cures import cure
from offline_rl.episodes.outcomes import OUTCOME_PREFIX
from offline_rl.episodes.sentinel_values import PlaceholderCount, PlaceholderCounter
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.tables.column_layout import StoredField
from offline_rl.storage.dataset import Dataset


def add_stored_ranges(
    counters: Mapping[str, PlaceholderCounter], fields: Iterable[StoredField], parent: Dataset
) -> None:
    """Widens the counters' ranges by the values of the dataset that is appended to, as if all were imported at once."""
    for field in fields:
        counter = counters.get(field.name)
        if counter is None or not counter.occurrences:
            continue
        stored_names = {"cost": "reward", "outcome": OUTCOME_PREFIX + field.name.removeprefix("outcome.")}
        name = stored_names.get(field.role, field.name)
        keys = list(map(column_key, field.columns))
        stored = PlaceholderCounter(is_reward=field.role in ("reward", "cost", "outcome"))
        for block in parent.chosen_blocks([name], np.ones(len(parent.index), bool)):
            column, naming = block.columns.get(name), block.spaces.naming
            if column is None or column.values[0].size != len(counter.low):
                continue
            values = column.values[column.present]
            if name in naming.numeric:
                values = np.array(naming.values_of(name))[values]
            stored_keys = list(map(column_key, naming.columns.get(name, [])))
            if len(keys) > 1 and sorted(keys) == sorted(stored_keys):
                values = values[:, list(map(stored_keys.index, keys))]
            stored.add(values.astype(float) * (-1 if field.role == "cost" else 1), str, str)
        counter.extend(stored.low, stored.high, [])


def check_placeholders(
    counters: Mapping[str, PlaceholderCounter], options: ImportOptions
) -> tuple[dict[str, list[PlaceholderCount]], list[str]]:
    """Refuses placeholders or returns them, by stored column, to be treated as missing. Also returns warnings."""
    by_column = {}
    warnings = []
    for name, counter in counters.items():
        placeholders = [
            candidate for candidate in counter.placeholders() if not _is_declared_action(name, candidate, options)
        ]
        if not placeholders:
            continue
        if options.placeholders == "error":
            raise _placeholder_error(placeholders[0], counter, counters.values())
        by_column[name] = placeholders
        warnings += [
            f"Placeholders of {placeholder}, treated as missing: {placeholder.count:,} (first: {placeholder.first})."
            for placeholder in placeholders
        ]
    # A sensor that was down throughout leaves no other values to compare with.
    suspects = [
        str(candidate)
        for counter in counters.values()
        for candidate in counter.occurrences.values()
        if candidate.value < 0 and counter.low[candidate.element] > counter.high[candidate.element]
    ]
    if suspects:
        warnings.append(f"Possible placeholders, kept because their columns hold nothing else: {listing(suspects)}.")
    return by_column, warnings


def _placeholder_error(
    placeholder: PlaceholderCount, counter: PlaceholderCounter, all_counters: Iterable[PlaceholderCounter]
) -> InputError:
    others = [str(other) for other_counter in all_counters for other in other_counter.placeholders()]
    others.remove(str(placeholder))
    return InputError(
        f"{placeholder.column} is {placeholder.value:.7g} at {placeholder.first}"
        + (f", and in {placeholder.count:,} rows in all" if placeholder.count > 1 else "")
        + ". That is likely a placeholder for a missing value: the column's other values lie between "
        + f"{counter.low[placeholder.element]:.6g} and {counter.high[placeholder.element]:.6g}. "
        + (f"The same goes for {listing(others)}. " if others else "")
        + f"Mend it, or pass {cure(placeholders='missing', missing='cut')} to leave such rows out, or "
        + f"{cure(placeholders='missing', missing='ffill:3')} to repeat the last value for up to 3 rows. "
        + f"If it is a real value, pass {cure(placeholders='keep')}."
    )


def _is_declared_action(name: str, candidate: PlaceholderCount, options: ImportOptions) -> bool:
    kind, _, count = (options.action_space or "").partition(":")
    return name == "action" and kind == "discrete" and count.isdecimal() and 0 <= candidate.value < int(count)


def element_name(column: str, shape: tuple[int, ...], element: int) -> str:
    return f"{column!r}[{element}]" if math.prod(shape) > 1 else repr(column)
