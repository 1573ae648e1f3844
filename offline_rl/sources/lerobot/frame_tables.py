"""Reads the rows of episodes from a LeRobot dataset's Parquet files, and their frames from its videos."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import first_row
from offline_rl.sources.lerobot.metadata import VideoSegment
from offline_rl.sources.lerobot.video import frames_at
from offline_rl.sources.robots.folder import DatasetFolder
from offline_rl.sources.robots.images import decode_image
from offline_rl.sources.robots.recording import TEXT, AbsentValue, Fetch, Frames, Key, UnreadableKey, as_text
from offline_rl.sources.tables.nested_cells import is_list, is_text
from offline_rl.sources.untrusted_parquet import HARMLESS_EXTENSIONS, open_untrusted_parquet

TASK = "task"
_EXTENSIONS = HARMLESS_EXTENSIONS | {f"datasets.features.features.Array{rank}DExtensionType" for rank in range(2, 6)}
_BATCH_ROWS = 4096
_BATCH_ROWS_WITH_IMAGES = 32


@dataclass(frozen=True)
class EpisodeRows:
    file: str
    start: int
    stop: int
    videos: Mapping[str, VideoSegment | None]
    notes: Mapping[str, Any]
    """The values that `meta/` lists for the episode, such as its success."""


def open_data_file(folder: DatasetFolder, file: str) -> AbstractContextManager[tuple[pq.ParquetFile, Any]]:
    return open_untrusted_parquet(folder.file(file), folder.name_of(file), _EXTENSIONS)


@dataclass(frozen=True)
class FrameTables:
    folder: DatasetFolder
    keys: Mapping[str, Key]
    tasks: Mapping[int, str] | None
    fps: float

    def __call__(self, addresses: Sequence[EpisodeRows], names: Collection[str]) -> Iterator[Fetch]:
        wanted = {*names, "timestamp", "task_index"}
        for file, group in groupby(addresses, lambda address: address.file):
            episodes = list(group)
            with open_data_file(self.folder, file) as (parquet, _):
                columns = [name for name in parquet.schema_arrow.names if name in wanted]
                has_images = any(self.keys[name].is_image for name in columns if name in self.keys)
                tables = _episode_tables(parquet, columns, episodes, has_images)
                for episode, table in zip(episodes, tables, strict=True):
                    yield partial(self._fetch, episode, table)

    def _fetch(self, episode: EpisodeRows, table: pa.Table, name: str) -> Array | Frames:
        key = self.keys[name]
        if name in episode.videos:
            return Frames(len(table), partial(self._video_frames, episode.videos[name], table))
        if key.per_episode:
            if episode.notes.get(name) is None:
                raise AbsentValue("is missing from the episode's metadata")
            note = episode.notes[name]
            return np.array([note], TEXT if isinstance(note, str) else None)
        if name == TASK and self.tasks is not None:
            indices = _column(table, "task_index").ravel().tolist()
            if unknown := set(indices) - self.tasks.keys():
                raise UnreadableKey(f"has the task_index {unknown.pop()}, which is not among the tasks in meta/")
            return np.array([self.tasks[index] for index in indices], TEXT)
        if not key.is_image:
            return _column(table, name)
        if name in table.column_names and pa.types.is_struct(table[name].type):
            return Frames(len(table), lambda rows: (self._image(table[name][row].as_py()) for row in rows))
        values = _column(table, name)
        return Frames(len(values), lambda rows: iter(values[rows.start : rows.stop]))

    def _image(self, cell: Mapping[str, Any] | None) -> Array:
        if cell is not None and cell.get("bytes"):
            return decode_image(cell["bytes"])
        if cell is None or not cell.get("path"):
            raise UnreadableKey("has a row without an image")
        if problem := self.folder.problem_with(cell["path"]):
            raise UnreadableKey(f"lacks an image: {problem}")
        return decode_image(self.folder.file(cell["path"]).read_bytes())

    def _video_frames(self, segment: VideoSegment | None, table: pa.Table, rows: range) -> Iterator[Array]:
        assert segment is not None
        times = np.arange(len(table)) / self.fps
        if "timestamp" in table.column_names:
            times = _column(table, "timestamp").ravel().astype(np.float64)
        if (row := first_row(~(np.diff(times, prepend=-np.inf) > 0) | ~np.isfinite(times))) is not None:
            raise UnreadableKey(f"cannot be matched to its rows, whose timestamp does not rise at step {row}")
        times, tolerance = times + segment.start, 0.5 / self.fps
        name = self.folder.name_of(segment.file)
        # The frames beyond a segment exist, but are another episode's.
        if times[0] < segment.start - tolerance or times[-1] > segment.stop - tolerance:
            raise UnreadableKey(
                f"has rows from {times[0]:.3f} to {times[-1]:.3f} s of {name}, but the episode's frames lie between "
                f"{segment.start:.3f} and {segment.stop:.3f} s"
            )
        return frames_at(self.folder.file(segment.file), name, times[rows.start : rows.stop], tolerance)


def _episode_tables(
    parquet: pq.ParquetFile, columns: list[str], episodes: Sequence[EpisodeRows], has_images: bool
) -> Iterator[pa.Table]:
    """Yields each episode's rows. One file can hold thousands of episodes, so it is read in batches."""
    bounds = np.cumsum([0, *(parquet.metadata.row_group(index).num_rows for index in range(parquet.num_row_groups))])
    batch_rows = _BATCH_ROWS_WITH_IMAGES if has_images else _BATCH_ROWS
    last_group = int(np.searchsorted(bounds, max(episode.stop for episode in episodes)))
    batches: Iterator[pa.RecordBatch] = iter(())
    batch, position = None, 0
    for episode in episodes:
        if batch is None or episode.start < position:
            first_group = int(np.searchsorted(bounds, episode.start, side="right")) - 1
            batches = parquet.iter_batches(batch_rows, range(first_group, last_group), columns, use_threads=False)
            batch, position = next(batches), int(bounds[first_group])
        pieces = []
        while True:
            if position + len(batch) > episode.start:
                skipped = max(episode.start - position, 0)
                pieces.append(batch.slice(skipped, episode.stop - position - skipped))
            if position + len(batch) >= episode.stop:
                break
            position += len(batch)
            batch = next(batches)
        yield pa.Table.from_batches(pieces)


def _column(table: pa.Table, name: str) -> Array:
    if name not in table.column_names:
        raise UnreadableKey(f"needs the column {name!r}, which the file lacks")
    return as_array(table[name].combine_chunks())


def as_array(values: pa.Array) -> Array:
    """Nested lists as [rows, ...]."""
    shape = [len(values)]
    while True:
        if values.null_count:
            raise UnreadableKey("has missing values")
        if not is_list(values.type):
            break
        lengths = pc.unique(pc.list_value_length(values)).to_pylist()
        if len(lengths) > 1:
            raise UnreadableKey("has rows of different shapes")
        shape.append(lengths[0] if lengths else 0)
        values = values.flatten()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    flat: Array = as_text(values.to_pylist()) if is_text(values.type) else values.to_numpy(zero_copy_only=False)
    return flat.reshape(shape)
