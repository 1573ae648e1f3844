"""Some partitions of a table, read back and put in order."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.space_merging import codes_in
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate, any_in_row
from offline_rl.sources.files import natural_order
from offline_rl.sources.tables.column_layout import ColumnLayout, StoredField
from offline_rl.storage.columns import from_binary

Slice = tuple[Path, int, int]
"""A spill file, and the start and stop of a range of its rows."""
_LABELS = ("episode", "group", "agent")


class SortedRows:
    """`values` holds each column as an array. A string is its index in `labels` or the vocabulary, or -1 if null."""

    def __init__(
        self,
        slices: Sequence[Slice],
        layout: ColumnLayout,
        vocabularies: Mapping[str, list[str]],
        files: Sequence[Locate],
    ) -> None:
        self._files = files
        tables = []
        for path, start, stop in slices:
            with pa.memory_map(str(path)) as file:
                tables.append(pa.ipc.open_file(file).read_all()[start:stop])
        table = pa.concat_tables(tables)
        self.count = len(table)
        self.labels: dict[str, list[str]] = {}
        self.values: dict[str, Array] = {}
        self.present: dict[str, Array] = {}
        """Which rows have a value, for the fields that cannot mark a missing one with NaN."""

        fields = {field.name: field for field in layout.fields}
        for name in table.column_names:
            if name not in fields:
                self.values[name] = (
                    self._encode_labels(name, table[name]) if name in _LABELS else table[name].to_numpy()
                )
        self.trajectory_keys = self._trajectory_keys(layout)
        order = self._order(layout)
        self.values = {name: column[order] for name, column in self.values.items()}
        for name, field in fields.items():
            self._add_field(field, table[name].combine_chunks(), order, vocabularies.get(name.removeprefix("next_")))

    def _encode_labels(self, name: str, column: pa.ChunkedArray) -> Array:
        distinct = pc.unique(column).drop_null().to_pylist()
        self.labels[name] = sorted(distinct, key=natural_order)
        codes: Array = pc.index_in(column, pa.array(self.labels[name], pa.string())).fill_null(-1).to_numpy()
        return codes

    def _trajectory_keys(self, layout: ColumnLayout) -> list[str]:
        """The columns in which all rows of a trajectory agree."""
        if layout.grouping == "row":
            return ["file", "row"]
        return [name for name in ("episode", "group", "key", "agent") if name in self.values]

    def _order(self, layout: ColumnLayout) -> Array:
        by_step = layout.grouping == "episode" and "step" in self.values
        within = ["step"] if by_step else ["time"] if "time" in self.values else []
        self.ordered_by = within[0] if within and layout.grouping != "row" else None
        keys = dict.fromkeys([*self.trajectory_keys, *within, "file", "row"])
        table = pa.table({name: self.values[name] for name in keys})
        order: Array = pc.sort_indices(table, [(name, "ascending") for name in keys]).to_numpy()
        return order

    def _add_field(self, field: StoredField, column: pa.Array, order: Array, vocabulary: list[str] | None) -> None:
        if field.dtype != "category":
            self.values[field.name] = from_binary(column, np.dtype(field.dtype), field.shape).take(order, axis=0)
        elif vocabulary is None:
            self.values[field.name] = self._encode_labels(field.name, pa.chunked_array([column]))[order]
        else:
            codes = pc.if_else(column.is_valid(), codes_in(column, vocabulary), -1)
            self.values[field.name] = codes.to_numpy().astype(np.int64)[order]
        if field.dtype == "category" or field.exact:
            self.present[field.name] = column.is_valid().to_numpy(zero_copy_only=False)[order]

    def missing(self, field: StoredField) -> Array:
        """Returns which values are missing: [rows, the field's columns]."""
        if field.name in self.present:
            return ~self.present[field.name][:, None]
        gaps = np.isnan(self.values[field.name]).reshape(self.count, -1)
        return gaps if gaps.shape[1] == len(field.columns) else any_in_row(gaps)[:, None]

    def label(self, name: str, row: int) -> str:
        return self.labels[name][int(self.values[name][row])]

    def locate(self, row: int) -> str:
        return self._files[int(self.values["file"][row])](int(self.values["row"][row]))

    def describe_trajectory(self, row: int) -> str:
        return ", ".join(f"{name} {self.label(name, row)}" for name in _LABELS if name in self.values) or "the table"
