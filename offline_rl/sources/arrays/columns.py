"""Lines up named arrays as the columns of one table."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.arrays.dialects import Steps
from offline_rl.sources.tables.nesting import from_numpy
from offline_rl.sources.tables.roles import END_ROLES, FLAG_ROLES, INVERTED, assign_roles, role_of
from offline_rl.sources.tables.sheets import BATCH_BYTES

_MAY_NEST = ("obs", "next_obs", "action")
_NEEDED = (*_MAY_NEST, "reward", "cost", *FLAG_ROLES)
_KEEP_THEIR_SHAPE = ("obs", "next_obs", "action_mask", "info", "extra")


class ArrayColumns:
    """Its rows are the observations', which may outnumber the steps by the final ones."""

    def __init__(self, steps: Steps, name: str) -> None:
        self._name, given = name, steps.options.columns
        self._arrays = {key: array for key, array in steps.arrays.items() if array.shape}
        self._keys = _keys_by_column(self._arrays, given)
        if any(
            not len(self._arrays[keys[0]]) for column, keys in self._keys.items() if role_of(column, given) == "obs"
        ):
            raise InputError(f"{name} holds no steps.")
        roles = assign_roles(list(self._keys), given, name)
        self._roles = {
            role: [key for column in columns for key in self._keys[column.removeprefix(INVERTED)]]
            for role, columns in roles.items()
        }
        self.rows, actions = (len(self._arrays[self._roles[role][0]]) for role in ("obs", "action"))
        self._refuse_stacked_episodes()
        self.final_rows = steps.final_rows if len(steps.final_rows) else self._final_rows(actions)
        self._lengths = (self.rows, self.rows - len(self.final_rows))
        for role in self._roles.keys() & {*_NEEDED, *given}:
            self._require_steps(role)
        unfit = [key for key, array in self._arrays.items() if not self._is_per_step(array)]
        self._keys = {column: keys for column, keys in self._keys.items() if keys[0] not in unfit}
        self._roles = {role: keys for role, keys in self._roles.items() if not set(keys) <= set(unfit)}
        self.steps = self._settled(steps, unfit)

    def _settled(self, steps: Steps, unfit: list[str]) -> Steps:
        options, roles = steps.options, self._roles.keys()
        by_time = options.period or options.max_gap or options.timezone or options.time_format
        if not by_time and "time" in roles and not roles.isdisjoint(FLAG_ROLES):
            # Flagged rows are in order as they are, and a simulator's clock starts again with each episode.
            steps = steps.with_roles(time="")
        is_told = options.episode_every or options.episode_length or options.max_gap
        signs = {"episode", "step", "group", "agent", "next_obs", "action_prob", "action_logp", *FLAG_ROLES}
        if len(self.final_rows) and not is_told and roles.isdisjoint(signs - {"action_prob", "action_logp"}):
            steps = replace(steps, options=steps.options.model_copy(update={"episode_every": "file"}))
        elif not is_told and roles.isdisjoint(signs) and not roles.isdisjoint({"reward", "cost"}):
            raise InputError(
                f"{self._name} has no end flags, so nothing says where its episodes end. Pass --column done=ARRAY, "
                "--episode-length N, --episode-every file or, for separate decisions, --episode-every row."
            )
        warning = f"These arrays do not hold numbers or text for each step, and were left out: {listing(unfit)}."
        return replace(steps, warnings=(*steps.warnings, warning)) if unfit else steps

    def _refuse_stacked_episodes(self) -> None:
        """[episodes, steps, ...] would pass for one step per episode."""
        observations, actions = (self._arrays[self._roles[role][0]].shape for role in ("obs", "action"))
        scalars = [self._arrays[self._roles[role][0]].shape for role in self._roles.keys() & {"reward", *FLAG_ROLES}]
        length = actions[1] if len(actions) > 1 else 0
        alike = length > 1 and observations[1:2] in ((length,), (length + 1,))
        if alike and (any(shape[1:2] == (length,) for shape in scalars) or (not scalars and len(observations) == 3)):
            raise InputError(
                f"{self._name} seems to hold {actions[0]:,} episodes of {length:,} steps side by side. Reshape each "
                f"array to one row per step, and pass --episode-length {length}."
            )

    def _final_rows(self, actions: int) -> Array:
        """Observations may include the last one's successor, or each episode's."""
        if (surplus := self.rows - actions) <= 1:
            return np.arange(actions, self.rows)
        ended = np.arange(actions) == actions - 1
        for role in self._roles.keys() & set(END_ROLES):
            flags = self._arrays[self._roles[role][0]][:].ravel()
            ended |= flags == 1 if len(flags) == actions else False
        return np.flatnonzero(ended) + np.arange(1, surplus + 1) if ended.sum() == surplus else np.zeros(0, np.int64)

    def _is_per_step(self, array: Any) -> bool:
        if len(array) not in self._lengths or not math.prod(array.shape):
            return False
        return array.dtype.kind in "biuf" or (len(array.shape) == 1 and _is_text_or_time(array))

    def _require_steps(self, role: str) -> None:
        for key in self._roles[role]:
            if not self._is_per_step(array := self._arrays[key]) or (role == "obs" and len(array) != self.rows):
                raise InputError(
                    f"{self._name}: {key!r} must be numbers with {self._lengths[role != 'obs']:,} rows, one per step, "
                    f"but is {array.dtype} of shape {array.shape}."
                )

    def signature(self) -> str:
        """Equal for files whose rows can be read as one table."""
        kinds = {
            key: (array.dtype.str if array.dtype.kind in "biuf" else "text", array.shape[1:])
            for keys in self._keys.values()
            for key in keys
            if (array := self._arrays[key]) is not None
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
        array, is_final = self._arrays[key], np.isin(rows, self.final_rows)
        by_step = len(array) < self.rows
        places = rows - np.searchsorted(self.final_rows, rows, side="right") if by_step else rows
        values = array[places[0] : places[-1] + 1]
        if values.shape[1:] == (1,) and any(
            key in keys for role, keys in self._roles.items() if role not in _KEEP_THEIR_SHAPE
        ):
            values = values[:, 0]
        elif (
            values.dtype == np.uint8
            and values.ndim == 1
            and key in self._roles["obs"] + self._roles.get("next_obs", [])
        ):
            values = values[:, None]
        cells = _as_arrow(values)
        if is_final.any() and (by_step or key in self._roles["action"]):
            return cells.take(pa.array(places - places[0], mask=is_final))
        return cells


def _is_text_or_time(array: Any) -> bool:
    return bool(array.dtype.kind in "SUM" or (array.dtype.kind == "O" and isinstance(array[0], str | bytes)))


def _as_arrow(values: Array) -> pa.Array:
    if values.dtype.kind in "biuf":
        return from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
    if values.dtype.kind == "M":
        return pa.array(values.astype("datetime64[us]"))
    try:
        return pa.array(values, from_pandas=True).cast(pa.string())
    except pa.ArrowException as error:
        raise InputError(f"An array of text holds something else, or is not UTF-8: {error}.") from None


def _keys_by_column(arrays: Mapping[str, Any], given: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """A group of observations or actions is one column of dicts, unless the user names arrays within it."""
    patterns = ",".join(pattern for patterns in given.values() for pattern in patterns)
    columns: dict[str, list[str]] = {}
    for key in arrays:
        group = key.partition("/")[0]
        is_whole = role_of(group, given) in _MAY_NEST and f"{group}/" not in patterns
        columns.setdefault(group if is_whole else key, []).append(key)
    return columns


def _nested(cells: Mapping[str, pa.Array]) -> pa.Array:
    """`cells` are by their path within the column: empty, or like `/arm/angles`."""
    if "" in cells:
        return cells[""]
    parts: dict[str, dict[str, pa.Array]] = {}
    for path, values in cells.items():
        head, slash, rest = path[1:].partition("/")
        parts.setdefault(head, {})[slash + rest] = values
    return pa.StructArray.from_arrays([_nested(part) for part in parts.values()], list(parts))
