"""Plans how a table's columns become stored fields, from a sample of its first rows."""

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

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.sentinel_values import PlaceholderCount
from offline_rl.episodes.source_table_naming import PACKED_LEAF, column_key
from offline_rl.episodes.spaces import child_name
from offline_rl.episodes.validation import Locate
from offline_rl.errors import InputError, suggestion
from offline_rl.formatting import listing
from offline_rl.sources.column_samples import SAMPLE_VALUES, ColumnSamples
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.size_limits import MAX_CELL_BYTES, too_large
from offline_rl.sources.tables import cells
from offline_rl.sources.tables.nested_cells import check_depth, is_list, is_text, leaves_of, looks_nested, parse_nested
from offline_rl.sources.tables.roles import FLAG_ROLES, INVERTED, assign_roles, pair_next_obs, spellings
from offline_rl.sources.tables.streams import ArrayStream, TableStream
from offline_rl.sources.tables.timestamps import guess_format

_SAMPLE_ROWS = 2000
_SAMPLE_STREAMS = 50
_MAX_SCALAR_LEAVES = 100
"""More scalar observation columns than this are packed into one vector: a Dict leaf costs about as much as a vector."""
# Also a number with a unit or a currency, which must be refused and not taken for a category.
_LIKE_A_NUMBER = r"^[^\w\s]{0,2}\s*(\d[\d.,' ]*|\.\d+)(e[-+]?\d+)?(\s*[^\w\s]\D{0,3}|\s+\D{1,3})?$|^-?inf"

Sample = Mapping[str, tuple[pa.Array, Locate]]
Grouping = Literal["row", "episode", "time", "order"]
"""How rows form episodes: one per row; by the episode column; by group and time; or by the order of the rows."""


@dataclass(frozen=True)
class StoredField:
    """One stored column."""

    name: str
    columns: tuple[str, ...]
    """One column of the table, or several that hold one number each."""
    path: tuple[str, ...] = ()
    """The keys that lead to it within a cell."""
    shape: tuple[int, ...] = ()
    dtype: str = "float64"
    """A NumPy dtype, or `category` for strings."""
    numeric: bool = False
    """Whether its categories stand for numbers, so that 9.90 is 9.9."""
    exact: bool = False
    """Whether its values keep their type, so that NaN cannot stand for a missing one."""

    @property
    def role(self) -> str:
        return self.name.partition(".")[0]

    def source(self, index: int = 0) -> str:
        return ".".join([self.columns[index], *self.path])


@dataclass(frozen=True)
class ColumnLayout:
    options: ImportOptions
    roles: dict[str, list[str]]
    fields: list[StoredField]
    grouping: Grouping
    time_format: str | None
    columns: list[str]
    """The table's columns, as far as they were known when the layout was planned."""
    warnings: list[str]
    placeholders: Mapping[str, list[PlaceholderCount]]
    """The values to read as missing, by field."""
    array_starts: list[int] | None = None
    """For arrays: how many rows come before each file, and how many there are in all."""

    def of(self, role: str) -> list[StoredField]:
        return [field for field in self.fields if field.role == role]

    def dict_columns(self) -> list[tuple[str, str]]:
        """The role and name of each column whose cells are dicts, even empty ones, and so may gain keys."""
        if self.array_starts is not None:
            return []
        plain = {(field.role, name) for field in self.fields if not field.path for name in field.columns}
        roles = ("obs", "action", "info", "extra")
        return [(role, name) for role in roles for name in self.roles.get(role, []) if (role, name) not in plain]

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
    """Returns each named column by its normalised key, with its name as written."""
    columns: dict[str, tuple[str, pa.ChunkedArray]] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column_key(name) in columns:
            raise InputError(f"{where} has two columns called {name.strip()!r}. Rename one.")
        check_depth(column.type, f"The column {name!r} of {where}")
        if column_key(name):
            columns[column_key(name)] = name.strip(), column
    return columns


def _sample(streams: Sequence[TableStream]) -> dict[str, tuple[pa.Array, Locate]]:
    """Returns the first non-blank values of each column, with a function that locates them."""
    samples: dict[str, tuple[str, list[pa.Array], list[tuple[TableStream, int]]]] = {}
    rows = 0
    for stream in streams[:_SAMPLE_STREAMS]:
        with closing(stream.read()) as tables:  # type: ignore[type-var]
            table = next(tables, None)
        if table is None:
            continue
        for key, (name, column) in by_key(table, stream.name).items():
            _, arrays, origins = samples.setdefault(key, (name, [], []))
            values = cells.plain(column, name, stream.locate)
            filled = (cells.without_blanks(values) if is_text(values.type) else values).is_valid()
            filled_rows = np.flatnonzero(filled.to_numpy(zero_copy_only=False))[:_SAMPLE_ROWS]
            if len(filled_rows) and (not arrays or arrays[0].type == values.type):
                arrays.append(values.take(filled_rows))
                origins += [(stream, stream.first_row + row) for row in filled_rows.tolist()]
        rows += len(table)
        if rows >= _SAMPLE_ROWS:
            break
    if not rows:
        raise InputError(f"{listing([stream.name for stream in streams], 3) or 'The table'} holds no rows.")
    return {
        name: (pa.concat_arrays(arrays) if arrays else pa.nulls(0), partial(_locate, origins))
        for name, arrays, origins in samples.values()
    }


def _locate(origins: Sequence[tuple[TableStream, int]], index: int) -> str:
    return TableStream.locate(*origins[index])


def plan_layout(
    streams: Sequence[TableStream], options: ImportOptions, samples: ColumnSamples, later_columns: Sequence[str] = ()
) -> ColumnLayout:
    sample = _sample(streams) | dict.fromkeys(later_columns, (pa.nulls(0), str))
    for name, (values, _) in sample.items():
        samples.add(name, values[:SAMPLE_VALUES].to_pylist())
    warnings: list[str] = []
    roles = _plausible_roles(assign_roles(list(sample), options.columns), sample, options)
    time_format = _time_format(roles, sample, options, warnings)
    categorical = _categorical(options.categorical, roles["obs"] + roles["action"])

    fields = []
    for role in ("obs", "action", "action_mask", "action_prob", "action_logp", "reward", "cost", "info", "extra"):
        fields += _role_fields(role, roles.get(role, []), sample, categorical)
    fields += [_outcome_field(name, sample, options) for name in roles.get("outcome", [])]
    fields = with_next_obs(fields, roles)
    layout = ColumnLayout(options, roles, fields, _grouping(roles, options), time_format, list(sample), warnings, {})
    if rows := [stream.rows for stream in streams if isinstance(stream, ArrayStream)]:
        layout = _for_arrays(replace(layout, array_starts=[0, *accumulate(rows)]), sample)
    stored_columns = {field.columns[0] for field in layout.fields}
    if left_out := [name for name in layout.unused if name not in stored_columns]:
        warnings.append(f"These columns have no role, and were left out: {listing(left_out)}.")
    return layout


def with_next_obs(fields: list[StoredField], roles: Mapping[str, list[str]]) -> list[StoredField]:
    successors = pair_next_obs(roles["obs"], roles.get("next_obs", []))
    return fields + [
        replace(field, name=f"next_{field.name}", columns=tuple(successors[column] for column in field.columns))
        for field in fields
        if field.role == "obs" and successors
    ]


def late_fields(layout: ColumnLayout, role: str, name: str, dicts: pa.Array) -> Iterator[StoredField]:
    """The fields for those keys in a batch of one column's dicts that the first rows lacked."""
    known = {field.path for field in layout.of(role) if field.columns[0] == name}
    for path, values in leaves_of(dicts):
        if path and path not in known and values.null_count < len(values):
            for field in _leaf_fields(StoredField(role, (name,), path), values.drop_null(), False):
                yield _named(field, layout.roles[role])


def _for_arrays(layout: ColumnLayout, sample: Sample) -> ColumnLayout:
    """Arrays of numbers are kept even without a role, as D4RL's `infos/` are, and in their own types."""
    named = {role: layout.roles.get(role, []) for role in ("info", "extra")}
    by_default = [
        name for name in layout.unused if ("info" if _is_info(name) else "extra") not in layout.options.columns
    ]
    fields = [field for field in layout.fields if field.role not in named or field.dtype == "category"]
    selected = named["info"] + named["extra"] + by_default
    for name, (values, _) in sample.items():
        if name not in selected:
            continue
        data_type = cells.innermost(values).type
        if cells.is_numeric(data_type):
            is_info = name in named["info"] or (_is_info(name) and name not in named["extra"])
            stored = reduce(child_name, name.removeprefix("infos/").split("/"), "info") if is_info else f"extra.{name}"
            (field,) = _leaf_fields(StoredField(stored, (name,)), values, False)
            fields.append(replace(field, dtype=np.dtype(data_type.to_pandas_dtype()).name, exact=True))
    if extras := [field.columns[0] for field in fields if field.role == "extra" and field.columns[0] in by_default]:
        layout.warnings.append(f"These arrays have no role, and are kept as extra columns: {listing(extras)}.")
    return replace(layout, fields=fields)


def _is_info(name: str) -> bool:
    return name.startswith("infos/")


def _categorical(patterns: list[str], columns: list[str]) -> set[str]:
    single_patterns = []
    for pattern in patterns:
        single_patterns += [pattern] if pattern in columns else pattern.split(",")
    categorical: set[str] = set()
    for pattern in map(column_key, single_patterns):
        matches = {name for name in columns if pattern == column_key(name) or fnmatchcase(column_key(name), pattern)}
        if not matches:
            raise InputError(
                f"{cure(categorical=...)} names {pattern!r}, but there is no such observation or action column. "
                f"{suggestion(pattern, columns)}"
            )
        categorical |= matches
    return categorical


def _plausible_roles(roles: dict[str, list[str]], sample: Sample, options: ImportOptions) -> dict[str, list[str]]:
    """Drops or changes roles that were guessed from a column's name, if its values contradict them."""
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
    """Returns the time format. If it is ambiguous and nothing needs the times, drops the time role instead."""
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
            raise InputError(f"{cure(**{name: ...})} needs the time of each row. Pass {column_cure(time=...)}.")
    if options.boundaries != "any" and not roles.keys() & set(FLAG_ROLES):
        raise InputError(
            f"{cure(boundaries=...)} chooses among end flags, but the table has none. "
            f"Pass {column_cure(terminated=...)}."
        )
    if options.reward_delay and roles.keys().isdisjoint({"reward", "cost"}):
        raise InputError(f"{cure(reward_delay=...)} needs rewards. Pass {column_cure(reward=...)}.")
    if options.episode_every == "row":
        if options.max_gap or options.episode_length or options.reward_delay or "agent" in roles:
            raise InputError(
                f"With {cure(episode_every=...)} as row, episodes have one step, so it takes no {cure(max_gap=...)}, "
                f"{cure(episode_length=...)}, {cure(reward_delay=...)} or agent column."
            )
        return "row"
    if "episode" in roles or options.episode_every == "file":
        return "episode"
    follow_each_other = options.episode_every or options.max_gap or options.episode_length or options.reward_delay
    if follow_each_other or roles.keys() & {"step", "group", "agent", "next_obs", *FLAG_ROLES}:
        return "time" if "time" in roles else "order"
    if "time" in roles and not roles.keys() & {"action_prob", "action_logp"}:
        raise InputError(
            f"Nothing says where this table's episodes end. Pass {column_cure(episode=...)}; for a running log, "
            f"{cure(episode_every='1d')} or {cure(max_gap='30min')}; for a file per run, {cure(episode_every='file')}; "
            f"for runs of one length, {cure(episode_length=...)}; or for separate decisions, "
            f"{cure(episode_every='row')}."
        )
    return "row"


def _role_fields(role: str, names: list[str], sample: Sample, categorical: set[str]) -> list[StoredField]:
    fields = []
    for name in names:
        values, locate = sample[name]
        if name not in categorical and len(values) and looks_nested(values):
            values = parse_nested(values, name, locate)
        fields += [
            _named(field, names) for field in _leaf_fields(StoredField(role, (name,)), values, name in categorical)
        ]
    if len(names) > 1 and role not in ("info", "extra") and all(map(_is_scalar, fields)):
        return [StoredField(role, tuple(names), (), (len(names),), max(field.dtype for field in fields))]
    scalars = [field for field in fields if _is_scalar(field)]
    if role == "obs" and len(scalars) > _MAX_SCALAR_LEAVES:
        columns = tuple(sorted((field.columns[0] for field in scalars), key=column_key))
        packed = StoredField(PACKED_LEAF, columns, (), (len(columns),), max(field.dtype for field in scalars))
        return [packed, *(field for field in fields if not _is_scalar(field))]
    if fields and role not in ("obs", "action", "info", "extra") and (len(fields) > 1 or fields[0].path):
        raise InputError(f"The {role} must be numbers, but {listing(names)} holds more than that.")
    if fields and role in ("reward", "cost", "action_logp") and math.prod(fields[0].shape) > 1:
        raise InputError(f"The {role} must be one number per row, but {names[0]!r} has the shape {fields[0].shape}.")
    return fields


def _named(field: StoredField, role_columns: Sequence[str]) -> StoredField:
    """Gives a field that is only called after its role the name under which it is stored."""
    stem = field.role
    if stem in ("info", "extra"):
        stem = child_name(stem, field.columns[0])
    elif len(role_columns) > 1:
        stem = child_name(stem, column_key(field.columns[0]))
    return replace(field, name=reduce(child_name, field.path, stem))


def _outcome_field(column: str, sample: Sample, options: ImportOptions) -> StoredField:
    values, locate = sample[column]
    if len(values) and looks_nested(values):
        values = parse_nested(values, column, locate)
    # The option's spelling names the outcome, since files may differ in their letter case.
    name = spellings(options.columns["outcome"]).get(column_key(column), column)
    fields = list(_leaf_fields(StoredField(f"outcome.{name}", (column,)), values, False))
    if len(fields) != 1 or fields[0].path or math.prod(fields[0].shape) > 1:
        raise InputError(f"An outcome is one number or flag per row, but {column!r} holds more than that.")
    return fields[0]


def _is_scalar(field: StoredField) -> bool:
    return not (field.path or field.shape or field.dtype == "category")


def _leaf_fields(field: StoredField, values: pa.Array, categorical: bool) -> Iterator[StoredField]:
    if pa.types.is_struct(values.type):
        for struct_field, child in zip(values.type, values.flatten(), strict=True):
            yield from _leaf_fields(replace(field, path=(*field.path, struct_field.name)), child.drop_null(), False)
        return
    shape: tuple[int, ...] = ()
    while is_list(values.type) and len(values):
        shape += (int(np.median(pc.list_value_length(values).drop_null().to_numpy()[:99]).round()),)
        values = values.flatten().drop_null()
    if 0 in shape:
        raise InputError(f"{field.source()!r} holds empty lists.")
    dtype = np.dtype(values.type.to_pandas_dtype() if cells.is_numeric(values.type) else object)
    if math.prod(shape) * dtype.itemsize > MAX_CELL_BYTES:
        raise too_large(f"Each cell of {field.source()!r}", MAX_CELL_BYTES)
    if not shape and field.role in ("obs", "action", "info") and (categorical or _holds_categories(values, field.role)):
        yield replace(field, dtype="category")
    elif field.role == "obs" and shape and dtype == np.uint8:
        yield replace(field, shape=shape, dtype="uint8", exact=True)
    else:
        fits_float32 = field.role in ("obs", "info", "extra") and dtype.kind != "O" and np.can_cast(dtype, np.float32)
        yield replace(field, shape=shape, dtype="float32" if fits_float32 else "float64")


def _holds_categories(values: pa.Array, role: str) -> bool:
    if not is_text(values.type) or not len(values):
        return False
    # An action of "yes" or "no" is a category that the policy should answer with.
    text = cells.number_text(values, {"true": 1, "false": 0}) if role == "action" else cells.number_text(values)
    return bool((pc.mean(pc.match_substring_regex(text, _LIKE_A_NUMBER).cast(pa.int8())).as_py() or 0) < 0.5)
