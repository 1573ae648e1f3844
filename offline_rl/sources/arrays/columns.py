"""Lines up named arrays as the columns of one table."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import first_row
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.arrays.tool_conventions import StepArrays
from offline_rl.sources.column_samples import ColumnSamples
from offline_rl.sources.tables.nested_cells import from_numpy
from offline_rl.sources.tables.roles import END_ROLES, FLAG_ROLES, INVERTED, assign_roles, role_of
from offline_rl.sources.tables.streams import BATCH_BYTES

_NESTABLE_ROLES = ("obs", "next_obs", "action")
_ESSENTIAL_ROLES = (*_NESTABLE_ROLES, "reward", "cost", *FLAG_ROLES)
_SCALAR_ROLES = ("episode", "step", "time", "group", "agent", "action_logp", "cost")
_UNSQUEEZED_ROLES = ("obs", "next_obs", "action_mask", "outcome", "info", "extra")


class ArrayColumns:
    """A table view of named arrays. It has a row per observation, so final observations add rows that are not steps."""

    _roles: dict[str, list[str]]
    """The keys of each role's arrays."""

    def __init__(self, steps: StepArrays, name: str, samples: ColumnSamples) -> None:
        self._name = name
        self._options = steps.options
        self._arrays = {key: array for key, array in steps.arrays.items() if array.shape}
        self._keys = _keys_by_column(self._arrays, self._options.columns)
        for column, keys in self._keys.items():
            samples.add_array(column, self._arrays[keys[0]])
        if any(not len(array) and role_of(key, self._options.columns) == "obs" for key, array in self._arrays.items()):
            raise InputError(f"{name} holds no steps.")
        self._assign_roles()
        steps = steps.with_roles(**dict.fromkeys(self._implausible_roles(), ""))
        self._options = steps.options
        self._assign_roles()
        self.rows = len(self._first_array("obs"))
        action_rows = len(self._first_array("action"))
        self._refuse_stacked_episodes()
        self.final_rows = steps.final_rows if len(steps.final_rows) else self._find_final_rows(action_rows)
        self._step_count = self.rows - len(self.final_rows)
        for role in self._roles.keys() & {*_ESSENTIAL_ROLES, *self._options.columns}:
            self._require_steps(role)
        self._keys = {column: keys for column, keys in self._keys.items() if self._is_per_step(self._arrays[keys[0]])}
        usable_keys = {key for keys in self._keys.values() for key in keys}
        self._roles = {role: keys for role, keys in self._roles.items() if usable_keys.issuperset(keys)}
        self.steps = self._finish_steps(steps, [key for key in self._arrays if key not in usable_keys])

    def _assign_roles(self) -> None:
        roles = assign_roles(list(self._keys), self._options.columns)
        self._inverted = {role for role, columns in roles.items() if columns[0].startswith(INVERTED)}
        self._roles = {
            role: [key for column in columns for key in self._keys[column.removeprefix(INVERTED)]]
            for role, columns in roles.items()
        }

    def _first_array(self, role: str) -> Any:
        return self._arrays[self._roles[role][0]]

    def _implausible_roles(self) -> Iterator[str]:
        """Yields the roles that an array's name suggests but its values contradict. Such arrays become extras."""
        options = self._options
        in_order = options.episode_length or not self._roles.keys().isdisjoint(FLAG_ROLES)
        by_time = options.period or options.max_gap or options.timezone or options.time_format
        for role in sorted(self._roles.keys() - options.columns.keys()):
            array = self._first_array(role)
            is_number = array.dtype.kind in "biuf"
            if (
                (role in _SCALAR_ROLES and array.shape[1:] not in ((), (1,)))
                # A simulator's clock starts again with each episode, and its steps may count frames.
                or (role == "time" and in_order and not by_time)
                or (role == "step" and in_order and is_number and np.median([1, *np.diff(array[:99].ravel())]) > 1)
                or (role in self._inverted and is_number and not np.isin(array[:], (0, 1)).all())
            ):
                yield role

    def _finish_steps(self, steps: StepArrays, left_out: list[str]) -> StepArrays:
        """Checks that episode ends can be found, and warns about the arrays that are left out."""
        options = steps.options
        roles = self._roles.keys()
        options_split_episodes = options.episode_every or options.episode_length or options.max_gap
        if not options_split_episodes and roles.isdisjoint(
            {"episode", "step", "group", "agent", "next_obs", *FLAG_ROLES}
        ):
            if len(self.final_rows):
                steps = replace(steps, options=options.model_copy(update={"episode_every": "file"}))
            elif roles & {"reward", "cost"} and roles.isdisjoint({"action_prob", "action_logp"}):
                raise InputError(
                    f"{self._name} has no end flags, so nothing says where its episodes end. Pass "
                    f"{column_cure(done=...)}, {cure(episode_length=...)}, {cure(episode_every='file')} or, for "
                    f"separate decisions, {cure(episode_every='row')}."
                )
        warning = f"Arrays without a value for each step or a name of their own, left out: {listing(left_out)}."
        return replace(steps, warnings=(*steps.warnings, warning)) if left_out else steps

    def _refuse_stacked_episodes(self) -> None:
        """Refuses arrays shaped [episodes, steps, ...], which would be misread as one step per episode."""
        obs_shape, action_shape = (self._first_array(role).shape for role in ("obs", "action"))
        scalar_shapes = [self._first_array(role).shape for role in self._roles.keys() & {"reward", *FLAG_ROLES}]
        length = action_shape[1] if len(action_shape) > 1 else 0
        shares_step_axis = length > 1 and obs_shape[1:2] in ((length,), (length + 1,))
        has_stacked_scalars = any(shape[1:2] == (length,) for shape in scalar_shapes)
        lacks_ends = not (scalar_shapes or self._options.episode_every or self._options.episode_length)
        if shares_step_axis and (has_stacked_scalars or (lacks_ends and len(obs_shape) in (3, 5))):
            raise InputError(
                f"{self._name} seems to hold {action_shape[0]:,} episodes of {length:,} steps side by side. Reshape "
                f"each array to one row per step, and pass {cure(episode_length=length)}. If each row is a "
                f"step, say where episodes end, as with {cure(episode_every='row')}."
            )

    def _find_final_rows(self, action_rows: int) -> Array:
        """Finds the rows that are final observations: one at the very end, or one after each episode."""
        surplus = self.rows - action_rows
        if surplus <= 1 or not action_rows:
            return np.arange(action_rows, self.rows)
        ended = np.arange(action_rows) == action_rows - 1
        for role in self._roles.keys() & {*FLAG_ROLES, "episode"}:
            values = self._first_array(role)[:].ravel()
            if len(values) == action_rows:
                marks = values != np.roll(values, 1) if role == "episode" else values == (role not in self._inverted)
                ended |= marks if role in END_ROLES else np.roll(marks, -1)
        if ended.sum() == 1 and (length := self._options.episode_length):
            ended[length - 1 :: length] = True
        return np.flatnonzero(ended) + np.arange(1, surplus + 1) if ended.sum() == surplus else np.zeros(0, np.int64)

    def _is_per_step(self, array: Any) -> bool:
        if len(array) not in (self.rows, self._step_count) or not math.prod(array.shape):
            return False
        return array.dtype.kind in "biuf" or (len(array.shape) == 1 and _is_text_or_time(array))

    def _require_steps(self, role: str) -> None:
        for key in self._roles[role]:
            array = self._arrays[key]
            if not self._is_per_step(array) or (role == "obs" and len(array) != self.rows):
                expected_rows = self.rows if role == "obs" else self._step_count
                raise InputError(
                    f"{self._name}: {key!r} must be numbers with {expected_rows:,} rows, one per step, "
                    f"but is {array.dtype} of shape {array.shape}."
                )

    def signature(self) -> str:
        """A string that is equal for files whose rows can be read as one table."""
        arrays = {key: self._arrays[key] for keys in self._keys.values() for key in keys}
        kinds = {
            key: (array.dtype.str if array.dtype.kind in "biuf" else "text", array.shape[1:])
            for key, array in arrays.items()
        }
        return repr([sorted(kinds.items()), self.steps.options, self.steps.declared, self.steps.format])

    @property
    def nbytes(self) -> int:
        arrays = (self._arrays[key] for keys in self._keys.values() for key in keys)
        return sum(math.prod(array.shape) * int(array.dtype.itemsize) for array in arrays)

    def tables(self) -> Iterator[pa.Table]:
        batch_rows = max(1, BATCH_BYTES * self.rows // self.nbytes)
        for start in range(0, self.rows, batch_rows):
            rows = np.arange(start, min(start + batch_rows, self.rows))
            yield pa.table(
                {
                    column: _nested({key.removeprefix(column): self._cells(key, rows) for key in keys})
                    for column, keys in self._keys.items()
                }
            )

    def _cells(self, key: str, rows: Array) -> pa.Array:
        array = self._arrays[key]
        is_final = np.isin(rows, self.final_rows)
        by_step = len(array) < self.rows
        indices = rows - np.searchsorted(self.final_rows, rows, side="right") if by_step else rows
        values = array[indices[0] : indices[-1] + 1]
        roles = {role for role, keys in self._roles.items() if key in keys}
        if values.shape[1:] == (1,) and roles.difference(_UNSQUEEZED_ROLES):
            values = values[:, 0]
        elif values.dtype == np.uint8 and values.ndim == 1 and roles & {"obs", "next_obs"}:
            values = values[:, None]
        if roles.intersection(FLAG_ROLES) and (row := first_row(values != values)) is not None:
            raise InputError(f"{key!r} is NaN at row {indices[0] + row} of {self._name}, but a flag is 0 or 1.")
        try:
            cells = _as_arrow(values if roles or values.dtype.kind not in "SO" else np.array([*map(str, values)]))
        except pa.ArrowException as error:
            raise InputError(f"{self._name}: {key!r} holds more than text, or is not UTF-8: {error}.") from None
        if is_final.any() and (by_step or "action" in roles):
            # A final observation belongs to the episode of the step before it.
            is_blank = is_final & roles.isdisjoint({"episode", "group", "agent"})
            return cells.take(pa.array(indices - indices[0], mask=is_blank))
        return cells


def _is_text_or_time(array: Any) -> bool:
    return bool(array.dtype.kind in "SUM" or (array.dtype.kind == "O" and isinstance(array[0], str | bytes)))


def _as_arrow(values: Array) -> pa.Array:
    if values.dtype.kind in "biuf":
        dtype = np.float64 if values.itemsize > 8 else values.dtype.newbyteorder("=")
        return from_numpy(values.astype(dtype, copy=False))
    if values.dtype.kind == "M":
        return pa.array(values.astype("datetime64[us]"))
    return pa.array(values, from_pandas=True).cast(pa.string())


def _keys_by_column(arrays: Mapping[str, Any], user_columns: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """A group of observations or actions is one column of dicts, unless the user names arrays within it."""
    patterns = ",".join(pattern for patterns in user_columns.values() for pattern in patterns)
    columns: dict[str, list[str]] = {}
    for key in arrays:
        group = key.partition("/")[0]
        is_whole = role_of(group, user_columns) in _NESTABLE_ROLES and f"{group}/" not in patterns
        columns.setdefault(group if is_whole else key, []).append(key)
    # Columns are matched whatever their letter case, so of `Q` and `q` only one can be read.
    usable = {column_key(column): column for column in sorted(columns)}
    return {column: keys for column, keys in columns.items() if usable[column_key(column)] == column}


def _nested(cells: Mapping[str, pa.Array]) -> pa.Array:
    """Builds a struct array from `cells`, which are keyed by their path in the column: empty, or like `/arm/angles`."""
    if "" in cells:
        return cells[""]
    children: dict[str, dict[str, pa.Array]] = {}
    for path, values in cells.items():
        head, slash, rest = path[1:].partition("/")
        children.setdefault(head, {})[slash + rest] = values
    return pa.StructArray.from_arrays([_nested(child) for child in children.values()], list(children))
