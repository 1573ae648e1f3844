"""What a table's columns become, judged from its first rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial, reduce
from itertools import accumulate
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.placeholders import PlaceholderCount
from offline_rl.episodes.spaces import child_name
from offline_rl.episodes.table_naming import PACKED_LEAF, column_key
from offline_rl.episodes.validation import Locate
from offline_rl.errors import InputError, suggestion
from offline_rl.formatting import listing
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.size_limits import CELL_BYTES, too_large
from offline_rl.sources.tables import cells
from offline_rl.sources.tables.nested_cells import check_depth, is_list, is_text, looks_nested, parse_nested
from offline_rl.sources.tables.roles import FLAG_ROLES, INVERTED, assign_roles, paired_successors
from offline_rl.sources.tables.streams import ArrayStream, TableStream
from offline_rl.sources.tables.timestamps import guess_format

_SAMPLE_ROWS, _SAMPLE_SHEETS = 2000, 50
_MOST_LONE_NUMBERS = 100
"""Each leaf of a Dict costs about as much to store, load and normalise as a whole vector does."""
# Also a number with a unit or a currency, which must be refused and not taken for a category.
_LIKE_A_NUMBER = r"^[^\w\s]{0,2}\s*(\d[\d.,' ]*|\.\d+)(e[-+]?\d+)?(\s*[^\w\s]\D{0,3}|\s+\D{1,3})?$|^-?inf"

Sample = Mapping[str, tuple[pa.Array, Locate]]
Grouping = Literal["row", "episode", "time", "order"]
"""Each row alone; by the episode column; by group and period; or as the rows follow each other."""


@dataclass(frozen=True)
class Field:
    """One stored column."""

    name: str
    columns: tuple[str, ...]
    """One column of the table, or several that hold one number each."""
    path: tuple[str, ...] = ()
    """The keys that lead to it within a cell."""
    shape: tuple[int, ...] = ()
    dtype: str = "float64"
    """A NumPy type, or `word`."""
    numeric: bool = False
    """Whether its words stand for numbers, so that 9.90 is 9.9."""
    exact: bool = False
    """Whether its values keep their type, so that NaN cannot stand for a missing one."""

    @property
    def role(self) -> str:
        return self.name.partition(".")[0]

    def source(self, number: int = 0) -> str:
        return ".".join([self.columns[number], *self.path])


@dataclass(frozen=True)
class ColumnLayout:
    options: ImportOptions
    roles: dict[str, list[str]]
    fields: list[Field]
    grouping: Grouping
    time_format: str | None
    columns: list[str]
    """Those that were known when it was planned."""
    warnings: list[str]
    placeholders: Mapping[str, list[PlaceholderCount]]
    """The values to read as missing, by field."""
    array_starts: list[int] | None = None
    """For arrays: how many rows come before each file, and how many there are in all."""

    def of(self, role: str) -> list[Field]:
        return [field for field in self.fields if field.role == role]

    @property
    def numbers_episodes(self) -> bool:
        """Whether episodes are called 0, 1, 2 and so on, as in the tools that write arrays."""
        is_one_stream = self.grouping in ("row", "order") and self.roles.keys().isdisjoint({"group", "agent"})
        return self.array_starts is not None and is_one_stream

    @property
    def unused(self) -> list[str]:
        used = {name.removeprefix(INVERTED) for names in self.roles.values() for name in names}
        return [name for name in self.columns if name not in used]


def by_key(table: pa.Table, where: str) -> dict[str, tuple[str, pa.ChunkedArray]]:
    """Each named column, with its name as written."""
    found: dict[str, tuple[str, pa.ChunkedArray]] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column_key(name) in found:
            raise InputError(f"{where} has two columns called {name.strip()!r}. Rename one.")
        check_depth(column.type, f"The column {name!r} of {where}")
        if column_key(name):
            found[column_key(name)] = name.strip(), column
    return found


def _sample(sheets: Sequence[TableStream]) -> dict[str, tuple[pa.Array, Locate]]:
    """The first values of each column, with no blanks."""
    parts: dict[str, tuple[str, list[pa.Array], list[tuple[TableStream, int]]]] = {}
    rows = 0
    for sheet in sheets[:_SAMPLE_SHEETS]:
        with closing(sheet.read()) as tables:  # type: ignore[type-var]
            table = next(tables, None)
        for key, (name, column) in by_key(table, sheet.name).items() if table is not None else ():
            _, arrays, places = parts.setdefault(key, (name, [], []))
            values = cells.plain(column, name, sheet.locate)
            filled = (cells.without_blanks(values) if is_text(values.type) else values).is_valid()
            kept = np.flatnonzero(filled.to_numpy(zero_copy_only=False))[:_SAMPLE_ROWS]
            if len(kept) and (not arrays or arrays[0].type == values.type):
                arrays.append(values.take(kept))
                places += [(sheet, sheet.first_row + row) for row in kept.tolist()]
        if (rows := rows + (0 if table is None else len(table))) >= _SAMPLE_ROWS:
            break
    if not rows:
        raise InputError(f"{listing([sheet.name for sheet in sheets], 3) or 'The table'} holds no rows.")
    return {
        name: (pa.concat_arrays(arrays) if arrays else pa.nulls(0), partial(_locate, places))
        for name, arrays, places in parts.values()
    }


def _locate(places: Sequence[tuple[TableStream, int]], number: int) -> str:
    return TableStream.locate(*places[number])


def plan_layout(
    sheets: Sequence[TableStream], options: ImportOptions, source: str, later_columns: Sequence[str] = ()
) -> ColumnLayout:
    sample = _sample(sheets) | dict.fromkeys(later_columns, (pa.nulls(0), str))
    warnings: list[str] = []
    roles = _usable(assign_roles(list(sample), options.columns, source), sample, options)
    time_format = _time_format(roles, sample, options, warnings)
    categorical = _categorical(options.categorical, roles["obs"] + roles["action"])

    fields = []
    for role in ("obs", "action", "action_mask", "action_prob", "action_logp", "reward", "cost", "info", "extra"):
        fields += _role_fields(role, roles.get(role, []), sample, categorical)
    successors = paired_successors(roles["obs"], roles.get("next_obs", []))
    fields += [
        replace(field, name=f"next_{field.name}", columns=tuple(successors[own] for own in field.columns))
        for field in fields
        if field.role == "obs" and successors
    ]
    layout = ColumnLayout(options, roles, fields, _grouping(roles, options), time_format, list(sample), warnings, {})
    if rows := [sheet.rows for sheet in sheets if isinstance(sheet, ArrayStream)]:
        layout = _for_arrays(replace(layout, array_starts=[0, *accumulate(rows)]), sample)
    kept = {field.columns[0] for field in layout.fields}
    if left_out := [name for name in layout.unused if name not in kept]:
        warnings.append(f"These columns have no role, and were left out: {listing(left_out)}.")
    return layout


def _for_arrays(layout: ColumnLayout, sample: Sample) -> ColumnLayout:
    """Arrays of numbers are kept even without a role, as D4RL's `infos/` are, and in their own types."""
    named = {role: layout.roles.get(role, []) for role in ("info", "extra")}
    by_default = [
        name for name in layout.unused if ("info" if _is_info(name) else "extra") not in layout.options.columns
    ]
    fields = [field for field in layout.fields if field.role not in named or field.dtype == "word"]
    for name in (name for name in sample if name in named["info"] + named["extra"] + by_default):
        if cells.is_numeric(kind := cells.innermost(sample[name][0]).type):
            is_info = name in named["info"] or (_is_info(name) and name not in named["extra"])
            stored = reduce(child_name, name.removeprefix("infos/").split("/"), "info") if is_info else f"extra.{name}"
            (field,) = _leaves(Field(stored, (name,)), sample[name][0], False)
            fields.append(replace(field, dtype=np.dtype(kind.to_pandas_dtype()).name, exact=True))
    if extras := [field.columns[0] for field in fields if field.role == "extra" and field.columns[0] in by_default]:
        layout.warnings.append(f"These arrays have no role, and are kept as extra columns: {listing(extras)}.")
    return replace(layout, fields=fields)


def _is_info(name: str) -> bool:
    return name.startswith("infos/")


def _categorical(patterns: list[str], choices: list[str]) -> set[str]:
    found: set[str] = set()
    for pattern in (column_key(part) for own in patterns for part in ([own] if own in choices else own.split(","))):
        matches = {name for name in choices if pattern == column_key(name) or fnmatchcase(column_key(name), pattern)}
        if not matches:
            raise InputError(
                f"--categorical {pattern}: no such observation or action column. {suggestion(pattern, choices)}"
            )
        found |= matches
    return found


def _usable(roles: dict[str, list[str]], sample: Sample, options: ImportOptions) -> dict[str, list[str]]:
    """Reconsiders the roles that were told by name alone, in the light of their values."""
    guessed = roles.keys() - options.columns.keys()
    for role in guessed & {"agent", "group", "action_prob", "action_logp", "action_mask"}:
        if not len(sample[roles[role][0]][0]):
            del roles[role]
    if "start" in guessed:
        (name,) = roles["start"]
        # Beside propensities, as in a log of separate decisions, this may well be a customer's first visit.
        is_feature = column_key(name) == "is_first" and roles.keys() & {"action_prob", "action_logp"}
        if "episode" in roles or is_feature or not cells.holds_flags(sample[name][0]):
            del roles["start"]
    if "step" in guessed:
        values, locate = sample[roles["step"][0]]
        is_time = pa.types.is_temporal(values.type) or (
            is_text(values.type) and pc.all(pc.match_substring(values, ":")).as_py()
        )
        if is_time or np.mean(cells.as_numbers(values, roles["step"][0], locate) % 1 > 0) > 0.3:
            roles.setdefault("time", roles.pop("step"))
    return roles


def _time_format(
    roles: dict[str, list[str]], sample: Sample, options: ImportOptions, warnings: list[str]
) -> str | None:
    """Unclear times lose their role if nothing depends on them."""
    if "time" not in roles or options.time_format is not None:
        return options.time_format
    values, locate = sample[roles["time"][0]]
    try:
        return guess_format(values, roles["time"][0], locate)
    except InputError as error:
        if "time" in options.columns or options.max_gap or options.episode_every or {"step", "episode"} - roles.keys():
            raise
        warnings.append(f"The episodes have no times, because {error}")
        del roles["time"]
        return None


def _grouping(roles: Mapping[str, list[str]], options: ImportOptions) -> Grouping:
    for name in ("max_gap", "time_format", "episode_every", "timezone"):
        if getattr(options, name) not in (None, "row", "file") and "time" not in roles:
            raise InputError(f"--{name.replace('_', '-')} needs the time of each row. Pass --column time=COLUMN.")
    if options.boundaries != "any" and not roles.keys() & set(FLAG_ROLES):
        raise InputError(
            "--boundaries chooses among end flags, but the table has none. Pass --column terminated=COLUMN."
        )
    if options.reward_delay and roles.keys().isdisjoint({"reward", "cost"}):
        raise InputError("--reward-delay needs rewards. Pass --column reward=COLUMN.")
    if options.episode_every == "row":
        if options.max_gap or options.episode_length or options.reward_delay or "agent" in roles:
            raise InputError(
                "--episode-every row makes one-step episodes, so it takes no --max-gap, --episode-length, "
                "--reward-delay or agent column."
            )
        return "row"
    if "episode" in roles or options.episode_every == "file":
        return "episode"
    follow_each_other = options.episode_every or options.max_gap or options.episode_length or options.reward_delay
    if follow_each_other or roles.keys() & {"step", "group", "agent", "next_obs", *FLAG_ROLES}:
        return "time" if "time" in roles else "order"
    if "time" in roles and not roles.keys() & {"action_prob", "action_logp"}:
        raise InputError(
            "Nothing says where this table's episodes end. Pass --column episode=COLUMN; for a running log, "
            "--episode-every 1d or --max-gap 30min; for a file per run, --episode-every file; for runs of one length, "
            "--episode-length N; or for separate decisions, --episode-every row."
        )
    return "row"


def _role_fields(role: str, names: list[str], sample: Sample, categorical: set[str]) -> list[Field]:
    found = []
    for name in names:
        values, locate = sample[name]
        if name not in categorical and len(values) and looks_nested(values):
            values = parse_nested(values, name, locate)
        stem = (
            role
            if len(names) == 1 and role not in ("info", "extra")
            else child_name(role, name if role in ("info", "extra") else column_key(name))
        )
        found += [
            replace(own, name=reduce(child_name, own.path, stem))
            for own in _leaves(Field(role, (name,)), values, name in categorical)
        ]
    if len(names) > 1 and role not in ("info", "extra") and all(map(_is_number, found)):
        return [Field(role, tuple(names), (), (len(names),), max(own.dtype for own in found))]
    numbers = [field for field in found if _is_number(field)]
    if role == "obs" and len(numbers) > _MOST_LONE_NUMBERS:
        columns = tuple(sorted((field.columns[0] for field in numbers), key=column_key))
        packed = Field(PACKED_LEAF, columns, (), (len(columns),), max(field.dtype for field in numbers))
        return [packed, *(field for field in found if not _is_number(field))]
    if found and role not in ("obs", "action", "info", "extra") and (len(found) > 1 or found[0].path):
        raise InputError(f"The {role} must be numbers, but {listing(names)} holds more than that.")
    if found and role in ("reward", "cost", "action_logp") and math.prod(found[0].shape) > 1:
        raise InputError(f"The {role} must be one number per row, but {names[0]!r} has the shape {found[0].shape}.")
    return found


def _is_number(field: Field) -> bool:
    return not (field.path or field.shape or field.dtype == "word")


def _leaves(field: Field, values: pa.Array, categorical: bool) -> Iterator[Field]:
    if pa.types.is_struct(values.type):
        for own, part in zip(values.type, values.flatten(), strict=True):
            yield from _leaves(replace(field, path=(*field.path, own.name)), part.drop_null(), False)
        return
    shape: tuple[int, ...] = ()
    while is_list(values.type) and len(values):
        shape += (int(np.median(pc.list_value_length(values).drop_null().to_numpy()[:99]).round()),)
        values = values.flatten().drop_null()
    if 0 in shape:
        raise InputError(f"{field.source()!r} holds empty lists.")
    own_type = np.dtype(values.type.to_pandas_dtype() if cells.is_numeric(values.type) else object)
    if math.prod(shape) * own_type.itemsize > CELL_BYTES:
        raise too_large(f"Each cell of {field.source()!r}", CELL_BYTES)
    if not shape and field.role in ("obs", "action", "info") and (categorical or _holds_words(values, field.role)):
        yield replace(field, dtype="word")
    elif field.role == "obs" and shape and own_type == np.uint8:
        yield replace(field, shape=shape, dtype="uint8", exact=True)
    else:
        narrow = field.role in ("obs", "info", "extra") and own_type.kind != "O" and np.can_cast(own_type, np.float32)
        yield replace(field, shape=shape, dtype="float32" if narrow else "float64")


def _holds_words(values: pa.Array, role: str) -> bool:
    if not is_text(values.type) or not len(values):
        return False
    # An action of "yes" or "no" is a word that the policy should answer with.
    text = cells.number_text(values, {"true": 1, "false": 0}) if role == "action" else cells.number_text(values)
    return bool((pc.mean(pc.match_substring_regex(text, _LIKE_A_NUMBER).cast(pa.int8())).as_py() or 0) < 0.5)
