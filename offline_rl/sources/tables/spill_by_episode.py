"""The first pass over a table: converts its rows, and spills them to disk, partitioned by episode."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from offline_rl.cures import column_cure
from offline_rl.episodes.sentinel_values import PlaceholderCounter, placeholder_mask
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate, any_in_row
from offline_rl.errors import InputError
from offline_rl.sources.size_limits import MAX_CATEGORIES
from offline_rl.sources.tables import cells
from offline_rl.sources.tables.column_layout import ColumnLayout, StoredField, by_key, late_fields
from offline_rl.sources.tables.nested_cells import is_text, parse_nested
from offline_rl.sources.tables.placeholder_check import element_name
from offline_rl.sources.tables.roles import END_ROLES, FLAG_ROLES, INVERTED
from offline_rl.sources.tables.streams import ArrayStream, TableStream
from offline_rl.sources.tables.time_zones import HOUR, LocalClock, refuse_clock_change, written_offsets, written_zones
from offline_rl.sources.tables.timestamps import NO_TIME, as_times
from offline_rl.sources.tables.unassigned_columns import refuse_episode_column, refuse_group_column
from offline_rl.sources.tables.vocabularies import count_categories, refuse_too_many
from offline_rl.storage.columns import from_binary, to_binary
from offline_rl.storage.source_interface import FILE_BYTES
from offline_rl.storage.warning_counts import WarningCounts
from offline_rl.time_parsing import as_zone

PARTITIONS = 4096
_ROWS_PER_KEY = 4096
_MAX_DISTINCT_ACTIONS = 1000
_PLACEHOLDER_ROLES = ("obs", "next_obs", "action", "reward", "cost", "outcome")
_OPTIONAL_ROLES = ("info", "extra", "action_prob", "action_logp", "action_mask")


class Spill(BaseModel):
    """A file of rows, sorted by partition."""

    path: Path
    offsets: list[int]
    nbytes: int


class ActionStatistics(BaseModel):
    extremes: list[list[float]] = []
    integers: bool = True
    """Whether every value is written without a decimal point."""
    has_missing: bool = False
    distinct: set[float] = set()

    def add(self, values: Array, sources: list[pa.Array]) -> None:
        """Updates the statistics with a batch of actions, and the cells that they were read from."""
        flat = values.reshape(len(values), -1)
        finite = flat[np.isfinite(flat).all(axis=1)]
        self.has_missing |= len(finite) < len(flat)
        self.integers = self.integers and all(map(cells.written_as_integers, sources))
        if len(finite):
            self.extremes += [finite.min(axis=0).tolist(), finite.max(axis=0).tolist()]
        if len(self.distinct) <= _MAX_DISTINCT_ACTIONS:
            self.distinct.update(np.unique(finite)[: _MAX_DISTINCT_ACTIONS + 1].tolist())


class TableStatistics(BaseModel):
    """What the first pass learned about some streams."""

    spills: list[Spill] = []
    categories: dict[str, Counter[str]] = {}
    """How often each word occurs, by field."""
    actions: dict[str, ActionStatistics] = {}
    placeholder_counters: dict[str, PlaceholderCounter] = {}
    """By field. A next observation counts with its observation."""
    agents: set[str] = set()
    groups: set[str] = set()
    zones: set[str] = set()
    """The time zones that the times were written in."""
    rows: int = 0
    flag_counts: dict[str, int] = {}
    """How often each flag is set, by role."""
    terminal_spacing: int = 0
    """The greatest common divisor of the terminal rows' positions in their files, counted from 1."""
    columns: dict[str, str] = {}
    """Every column's name, by its key."""
    late_fields: dict[str, StoredField] = {}
    """By name, the fields for keys of dicts that the layout lacks."""
    files_with_rows: set[int] = set()
    warning_counts: WarningCounts = WarningCounts()


class _RowBatch:
    """One batch of a stream, without its empty rows."""

    def __init__(self, table: pa.Table, stream: TableStream, first_row: int, warning_counts: WarningCounts) -> None:
        self.stream = stream
        self.row_numbers = first_row + np.arange(len(table))
        if all(column.null_count for column in table.columns):
            empty = np.all([column.is_null().to_numpy() for column in table.columns], axis=0)
            warning_counts.add_rows("Empty rows and repeated headers, which were skipped: {}.", empty, self.locate)
            table = table.filter(~empty)
            self.row_numbers = self.row_numbers[~empty]
        self._columns = by_key(table, stream.name)
        self.names = {key: name for key, (name, _) in self._columns.items()}
        self._parsed: dict[str, pa.Array] = {}

    def locate(self, row: int) -> str:
        return self.stream.locate(int(self.row_numbers[row]))

    def column(self, name: str, required: bool = True) -> pa.Array:
        if column_key(name) in self._columns:
            return cells.plain(self._columns[column_key(name)][1], name, self.locate)
        if required:
            raise InputError(f"{self.stream.name} has no column {name!r}, which the other rows have.")
        return pa.nulls(len(self.row_numbers))

    def parsed(self, name: str, required: bool) -> pa.Array:
        """A column of lists or dicts, which may be written as text."""
        if name not in self._parsed:
            values = self.column(name, required)
            if is_text(values.type):
                values = parse_nested(cells.without_blanks(values), name, self.locate)
            self._parsed[name] = values
        return self._parsed[name]

    def cells_of(self, field: StoredField, column_index: int) -> pa.Array:
        name = field.columns[column_index]
        is_nested = field.path or (field.shape and len(field.columns) == 1)
        values = (self.parsed if is_nested else self.column)(name, field.role not in _OPTIONAL_ROLES)
        for key in field.path:
            if not pa.types.is_struct(values.type):
                cells.refuse(values, values.is_valid(), name, self.locate, "but the first rows hold dicts.")
            has_key = pa.types.is_struct(values.type) and key in values.type.names
            values = pc.struct_field(values, [key]) if has_key else pa.nulls(len(values))
        return values


class Partitioner:
    def __init__(self, layout: ColumnLayout, stem: Path) -> None:
        self._layout = layout
        self._dict_columns = layout.dict_columns()
        self._stem = stem
        self._statistics = TableStatistics()
        self._buffer: list[pa.Table] = []
        self._buffered_bytes = 0
        self._run_start = 0
        """The row at which the latest episode is known to start, carried from one batch to the next."""
        zone = layout.options.timezone
        self._orders_by_time = layout.grouping in ("time", "episode") and "step" not in layout.roles
        self._clock = None if zone is None else LocalClock(as_zone(zone), self._orders_by_time)

    def run(self, streams: Sequence[tuple[int, TableStream]]) -> pa.Table:
        """`streams` come with the indices of their files. Returns a one-cell table with the statistics as JSON."""
        previous_file = None
        for file_index, stream in streams:
            first_row = stream.first_row
            if file_index != previous_file:
                self._run_start = 0
            previous_file = file_index
            for table in stream.read():
                rows = _RowBatch(table, stream, first_row, self._statistics.warning_counts)
                first_row += len(table)
                self._statistics.columns |= rows.names
                if len(rows.row_numbers):
                    self._statistics.files_with_rows.add(file_index)
                    self._statistics.rows += len(rows.row_numbers)
                    self._buffer.append(self._convert(rows, file_index))
                    self._buffered_bytes += self._buffer[-1].nbytes
                if self._buffered_bytes >= FILE_BYTES:
                    self._spill()
        self._spill()
        return pa.table({"statistics": [self._statistics.model_dump_json()]})

    def _convert(self, rows: _RowBatch, file: int) -> pa.Table:
        layout = self._layout
        count = len(rows.row_numbers)
        columns: dict[str, Any] = {"file": np.full(count, file, np.int32), "row": rows.row_numbers}
        for role, (name, *_) in layout.roles.items():
            if role in ("episode", "group", "agent"):
                columns[role] = labels = cells.as_strings(rows.column(name), name, rows.locate)
                _refuse_missing(labels.is_null().to_numpy(zero_copy_only=False), name, rows.locate)
            elif role == "step":
                written = rows.column(name)
                columns[role] = steps = cells.as_numbers(written, name, rows.locate).astype(np.float64)
                as_time = column_cure(step=[], time=name)
                problem = f"but steps are whole numbers. If it is a time, pass {as_time}."
                cells.refuse(written, np.isinf(steps) | (np.floor(steps) < steps), name, rows.locate, problem)
                cells.refuse_inexact(written, steps, name, rows.locate, f"Pass {as_time}.")
            elif role in FLAG_ROLES:
                flag_name = name.removeprefix(INVERTED)
                written = rows.column(flag_name, required=False)
                columns[role] = cells.as_flags(written, flag_name, rows.locate, inverted=flag_name != name)
                self._statistics.flag_counts[role] = self._statistics.flag_counts.get(role, 0) + int(
                    columns[role].sum()
                )
        if layout.options.episode_every == "file":
            file_names = pa.repeat(rows.stream.short_name, count)
            columns["episode"] = (
                pc.binary_join_element_wise(file_names, columns["episode"], ":") if "episode" in columns else file_names
            )
        elif "episode" in columns and isinstance(rows.stream, ArrayStream):
            columns["episode"] = pc.binary_join_element_wise(rows.stream.id_prefix, columns["episode"], "")
        if "terminated" in columns:
            spacing = np.gcd.reduce(rows.row_numbers[columns["terminated"]] + 1)
            self._statistics.terminal_spacing = math.gcd(self._statistics.terminal_spacing, spacing)
        if "time" in layout.roles:
            columns |= self._times(rows, [columns[role] for role in ("episode", "group", "agent") if role in columns])
        if "group" in columns and len(self._statistics.groups) < MAX_CATEGORIES:
            self._statistics.groups.update(pc.unique(columns["group"]).to_pylist())
        if "agent" in columns:
            self._statistics.agents.update(pc.unique(columns["agent"]).to_pylist())
        columns |= {field.name: self._convert_field(field, rows) for field in layout.fields}
        for role, name in self._dict_columns:
            for field in late_fields(layout, role, name, rows.parsed(name, required=False)):
                self._statistics.late_fields.setdefault(field.name, field)
        self._refuse_unnamed_columns(rows, columns)
        columns["key"] = self._keys(columns, rows, file)
        return pa.table(columns | {"partition": self._partitions(columns, file).astype(np.int16)})

    def _partitions(self, columns: dict[str, Any], file: int) -> Array:
        """Assigns each row a partition. All rows of an episode get the same one."""
        layout = self._layout
        keys = np.asarray(columns["key"])
        if (starts := layout.array_starts) is not None and layout.numbers_episodes:
            rows = columns["row"] if layout.grouping == "row" else keys - (file << 40)
            return np.asarray((starts[file] + rows) * PARTITIONS // starts[-1])
        hashes = keys.astype(np.uint64)
        role = "episode" if layout.grouping == "episode" else "group"
        if layout.grouping != "row" and role in columns:
            encoded = pc.dictionary_encode(columns[role])
            labels = encoded.dictionary.to_pylist()
            label_hashes = np.array([zlib.crc32(label.encode()) for label in labels], np.uint64)
            hashes = hashes + label_hashes[encoded.indices.to_numpy()]
        # Fibonacci hashing: the top bits of the product depend on all of the key's.
        return hashes * np.uint64(0x9E3779B97F4A7C15) // np.uint64(2**64 // PARTITIONS)

    def _times(self, rows: _RowBatch, labels: Sequence[pa.Array]) -> dict[str, Array]:
        """Returns the times in UTC and, if the log is cut into periods, each row's period on the local clock."""
        layout = self._layout
        name = layout.roles["time"][0]
        written = rows.column(name)
        times = as_times(written, name, rows.locate, layout.time_format)
        offsets = written_offsets(written, times, layout.time_format)
        self._statistics.zones |= written_zones(written, offsets)
        owners = pc.binary_join_element_wise(pa.repeat("", len(times)), *labels, "\0")
        if self._clock is not None:
            times = self._clock.to_utc(
                times, np.isnan(offsets), lambda row: owners[row].as_py(), written, name, rows.locate
            )
            offsets = self._clock.offsets(times)
        elif self._orders_by_time and np.isnan(offsets).all():
            refuse_clock_change(times, np.asarray(pc.dictionary_encode(owners).indices), name, rows.locate)
        if (period := layout.options.period) is None:
            return {"time": times}
        # The hour that repeats when clocks go back must not merge two periods of an hour or less.
        shifts = np.nan_to_num(offsets if period > HOUR else offsets % HOUR).astype(np.int64) * (times != NO_TIME)
        return {"time": times, "period": (times + shifts) // period}

    def _refuse_unnamed_columns(self, rows: _RowBatch, columns: dict[str, Any]) -> None:
        layout = self._layout
        options = layout.options
        assigned_roles = layout.roles.keys() | options.columns.keys()
        may_lack_episode = (
            layout.grouping == "row" and options.episode_every is None and "episode" not in assigned_roles
        )
        may_lack_group = layout.grouping in ("time", "order") and assigned_roles.isdisjoint({"group", "agent"})
        if not (may_lack_episode or may_lack_group):
            return
        unused = {name: rows.column(name, required=False) for name in layout.unused}
        if may_lack_episode:
            refuse_episode_column(unused)
        float_fields = [field for field in layout.of("obs") if field.dtype.startswith("float") and len(field.shape) < 2]
        if may_lack_group and unused and float_fields:
            values = [from_binary(columns[field.name], np.dtype(field.dtype), field.shape) for field in float_fields]
            refuse_group_column(unused, np.nan_to_num(np.column_stack(values)), columns.get("time"))

    def _keys(self, columns: dict[str, Any], rows: _RowBatch, file: int) -> Array:
        """A number per row that, together with the episode or group column, all rows of an episode share."""
        layout = self._layout
        row_numbers = rows.row_numbers
        if layout.grouping == "row":
            return (file << 40) + row_numbers // _ROWS_PER_KEY
        if layout.grouping == "time" and layout.options.period is not None:
            times: Array = columns["time"]
            _refuse_missing(times == NO_TIME, layout.roles["time"][0], rows.locate)
            return np.asarray(columns["period"])
        if layout.grouping != "order" or "group" in columns:
            return np.zeros(len(row_numbers), np.int64)
        # A file is split only where an episode is sure to start. Missing such a place does no harm.
        unset = np.zeros(len(row_numbers), bool)
        flagged = np.any([columns.get(role, unset) for role in END_ROLES], axis=0)
        ended = columns.get("truncated", unset) if layout.options.boundaries == "timeouts" else flagged
        action = layout.of("action")[0]
        has_action = rows.cells_of(action, 0).is_valid().to_numpy(zero_copy_only=False)
        if action.name in layout.placeholders and not action.numeric:
            has_action = has_action & ~any_in_row(
                np.isnan(from_binary(columns[action.name], np.dtype(action.dtype), action.shape))
            )
        starts = ended[:-1] & (has_action & ~flagged)[1:] if "step" not in columns else np.diff(columns["step"]) < 0
        if "start" in columns and "done" not in columns and layout.options.boundaries == "any":
            starts = starts | columns["start"][1:]
        start_rows = np.where(np.append(False, starts) & ("agent" not in columns), row_numbers, self._run_start)
        keys = np.maximum.accumulate(start_rows)
        self._run_start = int(keys[-1])
        return (file << 40) + keys

    def _convert_field(self, field: StoredField, rows: _RowBatch) -> pa.Array:
        sources = [rows.cells_of(field, index) for index in range(len(field.columns))]
        if field.dtype == "category":
            if field.numeric:
                numbers = cells.as_numbers(sources[0], field.source(), rows.locate)
                sources = [
                    pa.array(self._handle_placeholders(field, numbers, rows) if self._layout.placeholders else numbers)
                ]
            strings = cells.as_strings(sources[0], field.source(), rows.locate)
            if field.role != "info":
                counts = self._statistics.categories.setdefault(field.name.removeprefix("next_"), Counter())
                count_categories(counts, strings)
                if field.role == "action":
                    refuse_too_many(field.source(), counts)
            return strings
        if field.role == "outcome" and not field.shape:
            values, present = cells.as_outcomes(sources[0], field.source(), rows.locate), None
        elif len(sources) == 1:
            values, present = cells.as_arrays(
                sources[0], field.shape, field.dtype, field.exact, field.source(), rows.locate
            )
        else:
            values = np.empty((len(rows.row_numbers), len(sources)), field.dtype)
            present = None
            for index, source in enumerate(sources):
                values[:, index] = cells.as_numbers(source, field.source(index), rows.locate)
        if field.role in ("info", "extra") and not field.exact:
            cells.refuse_inexact(sources[0], values, field.source(), rows.locate, "Leave the column out.")
        if field.role in _PLACEHOLDER_ROLES and self._layout.options.placeholders != "keep":
            values = self._handle_placeholders(field, values, rows)
        if field.role == "action":
            self._statistics.actions.setdefault(field.name, ActionStatistics()).add(values, sources)
        return to_binary(values, present if field.exact else None)

    def _handle_placeholders(self, field: StoredField, values: Array, rows: _RowBatch) -> Array:
        """Counts possible placeholders or, once the placeholders are known, replaces them with NaN."""
        name = field.name.removeprefix("next_")
        if placeholders := self._layout.placeholders.get(name):
            return np.where(placeholder_mask(values, placeholders), np.nan, values)

        def column_name(element: int) -> str:
            if len(field.columns) > 1:
                return repr(field.source(element))
            return element_name(field.source(), field.shape, element)

        counter = PlaceholderCounter(is_reward=field.role in ("reward", "cost", "outcome"))
        self._statistics.placeholder_counters.setdefault(name, counter).add(values, column_name, rows.locate)
        return values

    def _spill(self) -> None:
        if not self._buffer:
            return
        table = pa.concat_tables(self._buffer)
        self._buffer = []
        self._buffered_bytes = 0
        partitions = table["partition"].to_numpy()
        table = table.drop_columns("partition").take(np.argsort(partitions, kind="stable"))
        path = self._stem.with_name(f"{self._stem.name}-{len(self._statistics.spills)}.arrow")
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)
        offsets = np.cumsum([0, *np.bincount(partitions, minlength=PARTITIONS)]).tolist()
        self._statistics.spills.append(Spill(path=path, offsets=offsets, nbytes=table.nbytes))


def _refuse_missing(missing: Array, name: str, locate: Locate) -> None:
    if missing.any():
        raise InputError(f"{name!r} is missing at {locate(int(missing.argmax()))}, so the row belongs to no episode.")
