"""The first pass over a table: converts its rows, and deals them into partitions on disk by episode."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from offline_rl.episodes.placeholders import PlaceholderCounter, placeholder_mask
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.table_naming import column_key
from offline_rl.episodes.validation import Locate, any_in_row
from offline_rl.errors import InputError
from offline_rl.sources.size_limits import CATEGORIES
from offline_rl.sources.tables import cells
from offline_rl.sources.tables.column_layout import ColumnLayout, Field, by_key
from offline_rl.sources.tables.nested_cells import is_text, leaves_of, parse_nested
from offline_rl.sources.tables.placeholder_check import element_name
from offline_rl.sources.tables.roles import END_ROLES, FLAG_ROLES, INVERTED
from offline_rl.sources.tables.streams import ArrayStream, TableStream
from offline_rl.sources.tables.time_zones import HOUR, LocalClock, refuse_clock_change, written_offsets
from offline_rl.sources.tables.timestamps import NO_TIME, as_times
from offline_rl.sources.tables.unassigned_columns import refuse_episode_column, refuse_group_column
from offline_rl.storage.columns import from_binary, to_binary
from offline_rl.storage.source import FILE_BYTES
from offline_rl.storage.warning_counts import WarningCounts
from offline_rl.times import as_zone

PARTITIONS = 4096
_ROWS_PER_KEY, _MOST_DISTINCT = 4096, 1000
_SCREENED = ("obs", "next_obs", "action", "reward", "cost")
_MAY_BE_ABSENT = ("info", "extra", "action_prob", "action_logp", "action_mask")


class Spill(BaseModel):
    """A file of rows, sorted by partition."""

    path: Path
    offsets: list[int]
    nbytes: int


class ActionStatistics(BaseModel):
    extremes: list[list[float]] = []
    integers: bool = True
    """Whether every value is written without a decimal point."""
    blanks: bool = False
    distinct: set[float] = set()


class TableStatistics(BaseModel):
    """What a pass over some sheets learned."""

    spills: list[Spill] = []
    words: dict[str, set[str]] = {}
    actions: dict[str, ActionStatistics] = {}
    tallies: dict[str, PlaceholderCounter] = {}
    """By field. A next observation counts with its observation."""
    agents: set[str] = set()
    groups: set[str] = set()
    rows: int = 0
    flags: dict[str, int] = {}
    """How often each is set."""
    terminal_spacing: int = 0
    """The greatest number by which every terminal's place in its file, counted from 1, divides."""
    columns: dict[str, str] = {}
    """Every column's name, by its key."""
    files_with_rows: set[int] = set()
    notes: WarningCounts = WarningCounts()


class _ConvertedRows:
    """One batch of a sheet, without its empty rows."""

    def __init__(self, table: pa.Table, sheet: TableStream, first_row: int, notes: WarningCounts) -> None:
        self.sheet, self.numbers = sheet, first_row + np.arange(len(table))
        if all(column.null_count for column in table.columns):
            empty = np.all([column.is_null().to_numpy() for column in table.columns], axis=0)
            notes.add_rows("Empty rows and repeated headers, which were skipped: {}.", empty, self.locate)
            table, self.numbers = table.filter(~empty), self.numbers[~empty]
        self._columns = by_key(table, sheet.name)
        self.names = {key: name for key, (name, _) in self._columns.items()}
        self._parsed: dict[str, pa.Array] = {}

    def locate(self, row: int) -> str:
        return self.sheet.locate(int(self.numbers[row]))

    def column(self, name: str, required: bool = True) -> pa.Array:
        if column_key(name) in self._columns:
            return cells.plain(self._columns[column_key(name)][1], name, self.locate)
        if required:
            raise InputError(f"{self.sheet.name} has no column {name!r}, which the other rows have.")
        return pa.nulls(len(self.numbers))

    def parsed(self, name: str) -> pa.Array:
        return self._parsed[name] if name in self._parsed else self.column(name, required=False)

    def cells_of(self, field: Field, number: int) -> pa.Array:
        name = field.columns[number]
        values = self._parsed.get(name) or self.column(name, field.role not in _MAY_BE_ABSENT)
        if (field.path or (field.shape and len(field.columns) == 1)) and is_text(values.type):
            values = self._parsed[name] = parse_nested(cells.without_blanks(values), name, self.locate)
        for key in field.path:
            if not pa.types.is_struct(values.type):
                cells.refuse(values, values.is_valid(), name, self.locate, "but the first rows hold dicts.")
            has_key = pa.types.is_struct(values.type) and key in values.type.names
            values = pc.struct_field(values, [key]) if has_key else pa.nulls(len(values))
        return values


class Partitioner:
    def __init__(self, layout: ColumnLayout, stem: Path) -> None:
        self._layout, self._stem, self._survey = layout, stem, TableStatistics()
        self._buffer: list[pa.Table] = []
        self._buffered_bytes = 0
        self._run_start = 0
        zone = layout.options.timezone
        self._orders_by_time = layout.grouping in ("time", "episode") and "step" not in layout.roles
        self._clock = None if zone is None else LocalClock(as_zone(zone), self._orders_by_time)

    def run(self, sheets: Sequence[tuple[int, TableStream]]) -> pa.Table:
        """`sheets` come with the numbers of their files. Returns the survey."""
        previous = None
        for number, sheet in sheets:
            first_row = sheet.first_row
            self._run_start, previous = self._run_start if number == previous else 0, number
            for table in sheet.read():
                rows = _ConvertedRows(table, sheet, first_row, self._survey.notes)
                first_row += len(table)
                self._survey.columns |= rows.names
                if len(rows.numbers):
                    self._survey.files_with_rows.add(number)
                    self._survey.rows += len(rows.numbers)
                    self._buffer.append(self._convert(rows, number))
                    self._buffered_bytes += self._buffer[-1].nbytes
                if self._buffered_bytes >= FILE_BYTES:
                    self._spill()
        self._spill()
        return pa.table({"survey": [self._survey.model_dump_json()]})

    def _convert(self, rows: _ConvertedRows, file: int) -> pa.Table:
        layout, count = self._layout, len(rows.numbers)
        columns: dict[str, Any] = {"file": np.full(count, file, np.int32), "row": rows.numbers}
        for role, (name, *_) in layout.roles.items():
            if role in ("episode", "group", "agent"):
                columns[role] = words = cells.as_words(rows.column(name), name, rows.locate)
                _require(words.is_null().to_numpy(zero_copy_only=False), name, rows.locate)
            elif role == "step":
                written = rows.column(name)
                columns[role] = steps = cells.as_numbers(written, name, rows.locate).astype(np.float64)
                problem = f"but steps are whole numbers. If it is a time, pass --column step= --column time={name}."
                cells.refuse(written, np.isinf(steps) | (np.floor(steps) < steps), name, rows.locate, problem)
                cells.refuse_inexact(written, steps, name, rows.locate, f"Pass --column step= --column time={name}.")
            elif role in FLAG_ROLES:
                own = name.removeprefix(INVERTED)
                columns[role] = cells.as_flags(rows.column(own, required=False), own, rows.locate, inverted=own != name)
                self._survey.flags[role] = self._survey.flags.get(role, 0) + int(columns[role].sum())
        if layout.options.episode_every == "file":
            named = pa.repeat(rows.sheet.short_name, count)
            columns["episode"] = (
                pc.binary_join_element_wise(named, columns["episode"], ":") if "episode" in columns else named
            )
        elif "episode" in columns and isinstance(rows.sheet, ArrayStream):
            columns["episode"] = pc.binary_join_element_wise(rows.sheet.id_prefix, columns["episode"], "")
        if "terminated" in columns:
            spacing = np.gcd.reduce(rows.numbers[columns["terminated"]] + 1)
            self._survey.terminal_spacing = math.gcd(self._survey.terminal_spacing, spacing)
        if "time" in layout.roles:
            columns |= self._times(rows, [columns[role] for role in ("episode", "group", "agent") if role in columns])
        if "group" in columns and len(self._survey.groups) < CATEGORIES:
            self._survey.groups.update(pc.unique(columns["group"]).to_pylist())
        if "agent" in columns:
            self._survey.agents.update(pc.unique(columns["agent"]).to_pylist())
        columns |= {field.name: self._field(field, rows) for field in layout.fields}
        self._note_unknown_keys(rows)
        self._refuse_unnamed_columns(rows, columns)
        columns["key"] = self._keys(columns, rows, file)
        return pa.table(columns | {"partition": self._partitions(columns, file).astype(np.int16)})

    def _partitions(self, columns: dict[str, Any], file: int) -> Array:
        layout, keys = self._layout, np.asarray(columns["key"])
        if (starts := layout.array_starts) is not None and layout.numbers_episodes:
            rows = columns["row"] if layout.grouping == "row" else keys - (file << 40)
            return np.asarray((starts[file] + rows) * PARTITIONS // starts[-1])
        hashes = keys.astype(np.uint64)
        for role in {"episode": ["episode"], "row": []}.get(layout.grouping, ["group"] * ("group" in columns)):
            encoded = pc.dictionary_encode(columns[role])
            own_hashes = np.array([zlib.crc32(word.encode()) for word in encoded.dictionary.to_pylist()], np.uint64)
            hashes = hashes + own_hashes[encoded.indices.to_numpy()]
        # Fibonacci hashing: the top bits of the product depend on all of the key's.
        return hashes * np.uint64(0x9E3779B97F4A7C15) // np.uint64(2**64 // PARTITIONS)

    def _times(self, rows: _ConvertedRows, labels: Sequence[pa.Array]) -> dict[str, Array]:
        """In UTC, and if the log is cut into periods, the number of each row's on the local clock."""
        layout, (name, *_) = self._layout, self._layout.roles["time"]
        times = as_times(written := rows.column(name), name, rows.locate, layout.time_format)
        offsets = written_offsets(written, times, layout.time_format)
        owners = pc.binary_join_element_wise(pa.repeat("", len(times)), *labels, "\0")
        if self._clock is not None:
            times = self._clock.moments(
                times, np.isnan(offsets), lambda row: owners[row].as_py(), written, name, rows.locate
            )
            offsets = self._clock.offsets(times)
        elif self._orders_by_time and np.isnan(offsets).all():
            refuse_clock_change(times, np.asarray(pc.dictionary_encode(owners).indices), name, rows.locate)
        if (period := layout.options.period) is None:
            return {"time": times}
        # The hour that comes twice must not make two short periods one.
        shifts = np.nan_to_num(offsets if period > HOUR else offsets % HOUR).astype(np.int64) * (times != NO_TIME)
        return {"time": times, "period": (times + shifts) // period}

    def _refuse_unnamed_columns(self, rows: _ConvertedRows, columns: dict[str, Any]) -> None:
        layout, options = self._layout, self._layout.options
        said = layout.roles.keys() | options.columns.keys()
        by_episode = layout.grouping == "row" and options.episode_every is None and "episode" not in said
        by_group = layout.grouping in ("time", "order") and said.isdisjoint({"group", "agent"})
        unused = {name: rows.column(name, required=False) for name in layout.unused if by_episode or by_group}
        if by_episode:
            refuse_episode_column(unused)
        numbers = [field for field in layout.of("obs") if field.dtype.startswith("float") and len(field.shape) < 2]
        if by_group and unused and numbers:
            values = [from_binary(columns[field.name], np.dtype(field.dtype), field.shape) for field in numbers]
            refuse_group_column(unused, np.nan_to_num(np.column_stack(values)), columns.get("time"))

    def _note_unknown_keys(self, rows: _ConvertedRows) -> None:
        for name in {field.columns[0] for field in self._layout.fields if field.path}:
            known = {field.path for field in self._layout.fields if field.columns[0] == name}
            for path, values in leaves_of(rows.parsed(name)):
                if path and path not in known:
                    warning = f"Values of {'.'.join([name, *path])!r}, a key that the first rows lack, left out: {{}}."
                    self._survey.notes.add_rows(warning, values.is_valid().to_numpy(zero_copy_only=False), rows.locate)

    def _keys(self, columns: dict[str, Any], rows: _ConvertedRows, file: int) -> Array:
        """With the episode or the group, a number that all rows of an episode share."""
        layout, numbers = self._layout, rows.numbers
        if layout.grouping == "row":
            return (file << 40) + numbers // _ROWS_PER_KEY
        if layout.grouping == "time" and layout.options.period is not None:
            times: Array = columns["time"]
            _require(times == NO_TIME, layout.roles["time"][0], rows.locate)
            return np.asarray(columns["period"])
        if layout.grouping != "order" or "group" in columns:
            return np.zeros(len(numbers), np.int64)
        # A file is split only where an episode is sure to start. Missing such a place does no harm.
        unset = np.zeros(len(numbers), bool)
        flagged = np.any([columns.get(role, unset) for role in END_ROLES], axis=0)
        ended = columns.get("truncated", unset) if layout.options.boundaries == "timeouts" else flagged
        action = layout.of("action")[0]
        acts = rows.cells_of(action, 0).is_valid().to_numpy(zero_copy_only=False)
        if action.name in layout.placeholders and not action.numeric:
            acts = acts & ~any_in_row(np.isnan(from_binary(columns[action.name], np.dtype(action.dtype), action.shape)))
        starts = ended[:-1] & (acts & ~flagged)[1:] if "step" not in columns else np.diff(columns["step"]) < 0
        if "start" in columns and "done" not in columns and layout.options.boundaries == "any":
            starts = starts | columns["start"][1:]
        firsts = np.where(np.append(False, starts) & ("agent" not in columns), numbers, self._run_start)
        keys = np.maximum.accumulate(firsts)
        self._run_start = int(keys[-1])
        return (file << 40) + keys

    def _field(self, field: Field, rows: _ConvertedRows) -> pa.Array:
        sources = [rows.cells_of(field, number) for number in range(len(field.columns))]
        if field.dtype == "word":
            if field.numeric:
                numbers = cells.as_numbers(sources[0], field.source(), rows.locate)
                sources = [pa.array(self._screened(field, numbers, rows) if self._layout.placeholders else numbers)]
            words = cells.as_words(sources[0], field.source(), rows.locate)
            if field.role != "info":
                known = self._survey.words.setdefault(field.name.removeprefix("next_"), set())
                known.update(pc.unique(words).drop_null().to_pylist())
                check_vocabulary(field.source(), known)
            return words
        if len(sources) == 1:
            values, present = cells.as_arrays(
                sources[0], field.shape, field.dtype, field.exact, field.source(), rows.locate
            )
        else:
            values, present = np.empty((len(rows.numbers), len(sources)), field.dtype), None
            for number, own in enumerate(sources):
                values[:, number] = cells.as_numbers(own, field.source(number), rows.locate)
        if field.role in ("info", "extra") and not field.exact:
            cells.refuse_inexact(sources[0], values, field.source(), rows.locate, "Leave the column out.")
        if field.role in _SCREENED and self._layout.options.placeholders != "keep":
            values = self._screened(field, values, rows)
        if field.role == "action":
            self._survey_actions(self._survey.actions.setdefault(field.name, ActionStatistics()), values, sources)
        return to_binary(values, present if field.exact else None)

    def _screened(self, field: Field, values: Array, rows: _ConvertedRows) -> Array:
        """Tallies the values or, once the placeholders are known, blanks those."""
        name = field.name.removeprefix("next_")
        if placeholders := self._layout.placeholders.get(name):
            return np.where(placeholder_mask(values, placeholders), np.nan, values)

        def column_name(element: int) -> str:
            if len(field.columns) > 1:
                return repr(field.source(element))
            return element_name(field.source(), field.shape, element)

        tally = self._survey.tallies.setdefault(name, PlaceholderCounter(is_reward=field.role in ("reward", "cost")))
        tally.add(values, column_name, rows.locate)
        return values

    @staticmethod
    def _survey_actions(survey: ActionStatistics, values: Array, sources: list[pa.Array]) -> None:
        flat = values.reshape(len(values), -1)
        known = flat[np.isfinite(flat).all(axis=1)]
        survey.blanks |= len(known) < len(flat)
        survey.integers = survey.integers and all(map(cells.written_as_integers, sources))
        if len(known):
            survey.extremes += [known.min(axis=0).tolist(), known.max(axis=0).tolist()]
        if len(survey.distinct) <= _MOST_DISTINCT:
            survey.distinct.update(np.unique(known)[: _MOST_DISTINCT + 1].tolist())

    def _spill(self) -> None:
        if not self._buffer:
            return
        table, self._buffer, self._buffered_bytes = pa.concat_tables(self._buffer), [], 0
        partitions = table["partition"].to_numpy()
        table = table.drop_columns("partition").take(np.argsort(partitions, kind="stable"))
        path = self._stem.with_name(f"{self._stem.name}-{len(self._survey.spills)}.arrow")
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)
        offsets = np.cumsum([0, *np.bincount(partitions, minlength=PARTITIONS)]).tolist()
        self._survey.spills.append(Spill(path=path, offsets=offsets, nbytes=table.nbytes))


def _require(missing: Array, name: str, locate: Locate) -> None:
    if missing.any():
        raise InputError(f"{name!r} is missing at {locate(int(missing.argmax()))}, so the row belongs to no episode.")


def check_vocabulary(column: str, words: set[str]) -> None:
    if len(words) > CATEGORIES:
        raise InputError(f"{column!r} holds text with more than {CATEGORIES:,} different values, which is the limit.")
