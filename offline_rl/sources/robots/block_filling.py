"""The second pass over a recording: decodes some episodes straight into a block, so that no image is held twice."""

import json
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.cures import cure
from offline_rl.episodes.block import Column, EpisodeBlock, label_table
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.outcomes import OUTCOME_PREFIX
from offline_rl.episodes.space_merging import codes_in
from offline_rl.episodes.spaces import AgentSpaces, Array, shape_of
from offline_rl.episodes.validation import locate_by_episode, stored_dtype
from offline_rl.errors import InputError
from offline_rl.sources.robots.episode_reader import EpisodeReader, Read, read_episodes
from offline_rl.sources.robots.images import holds_bytes, resize
from offline_rl.sources.robots.key_layout import KeyLayout
from offline_rl.sources.robots.key_roles import is_label
from offline_rl.sources.robots.recording import Entry, path_of
from offline_rl.sources.robots.steps import Steps, steps_of
from offline_rl.storage.source_interface import PartContent
from offline_rl.storage.warning_counts import WarningCounts

_MAX_TAG_LENGTH = 500


def _zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Memory that goes back to the system when it is freed. The heap would keep holes the size of earlier blocks."""
    if dtype.hasobject:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE), dtype).reshape(shape)


@dataclass(frozen=True)
class BlockFiller:
    read: Read
    layout: KeyLayout
    spaces: AgentSpaces

    def row_types(self) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
        """The type and shape of one row of each column."""
        leaves = self.spaces.columns()
        types: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        for column, name in self.layout.columns.items():
            if column in leaves:
                types[column] = stored_dtype(leaves[column]), shape_of(leaves[column])
            elif column == "action_logp" or column.startswith(OUTCOME_PREFIX):
                types[column] = np.dtype(np.float64), ()
            else:
                types[column] = self.layout.keys[name].dtype, self.layout.keys[name].shape
        if self.layout.roles.keys() & {"reward", "cost"} or self.layout.options.success_reward:
            types["reward"] = np.dtype(np.float64), ()
        return types | {"env_step": (np.dtype(np.int64), ())}

    def row_bytes(self) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.row_types().values())

    def __call__(self, entries: Sequence[Entry], lengths: Sequence[int]) -> PartContent:
        offsets = np.cumsum([0, *(length + 1 for length in lengths)])
        columns = {
            column: Column(_zeros((int(offsets[-1]), *shape), dtype), np.zeros(offsets[-1], bool))
            for column, (dtype, shape) in self.row_types().items()
        }
        ends, tags = [], []
        for index, episode in enumerate(read_episodes(self.read, entries, self.layout.used_keys(), self.layout)):
            steps = steps_of(episode, self.layout, WarningCounts())
            if steps is None or steps.count != lengths[index]:
                raise InputError(f"{episode.entry.file} changed while it was being imported. Import it again.")
            rows = slice(offsets[index], offsets[index + 1])
            has_final = self._has_final_observation(episode, steps)
            for column, target in columns.items():
                filled = self._fill(column, target.values[rows], episode, steps, has_final)
                target.present[rows][:filled] = True
            ends.append(steps.end)
            tags.append(self._tags(episode, steps))
        labels = label_table(
            episode_id=[entry.id for entry in entries],
            agent=[SINGLE_AGENT] * len(entries),
            tags=pa.array(tags, pa.string()),
        )
        block = EpisodeBlock(self.spaces, columns, offsets, np.array(ends), labels)
        return PartContent([(block, locate_by_episode(block))])

    def _has_final_observation(self, episode: EpisodeReader, steps: Steps) -> bool:
        layout = self.layout
        readings = [name for name in layout.leaves("obs").values() if not is_label(layout.keys[name])]
        return all(
            episode.length(name) > steps.count or name in layout.successors
            for name in readings or layout.leaves("obs").values()
        )

    def _fill(self, column: str, out: Array, episode: EpisodeReader, steps: Steps, has_final: bool) -> int:
        """Writes an episode's rows of one column into `out`, and returns how many there are."""
        count = steps.count
        if column in ("reward", "env_step"):
            out[:count] = steps.rewards if column == "reward" else np.arange(count)
            return count
        name = self.layout.columns[column]
        if column.partition(".")[0] != "obs" or not has_final:
            delay = self.layout.options.reward_delay if column.startswith(OUTCOME_PREFIX) else 0
            self._copy(column, name, range(delay, delay + count), out, episode)
            return count
        recorded = min(episode.length(name), count + 1)
        self._copy(column, name, range(recorded), out, episode)
        if recorded == count:
            # A task's text has no successor, and is repeated.
            self._copy(column, self.layout.successors.get(name, name), range(count - 1, count), out[count:], episode)
        return count + 1

    def _copy(self, column: str, name: str, rows: range, out: Array, episode: EpisodeReader) -> None:
        key, span = self.layout.keys[name], slice(rows.start, rows.stop)
        may_be_nan = column.startswith(("info.", "extra.")) and not column.startswith(OUTCOME_PREFIX)
        if key.is_image:
            episode.length(name)
            for row, frame in zip(rows, episode.frames(name, rows), strict=True):
                if not may_be_nan:
                    episode.require_finite(name, frame[None], row)
                if out.dtype == np.uint8 and frame.dtype != np.uint8 and not holds_bytes(frame):
                    raise episode.error(name, "has values other than whole numbers from 0 to 255, as its space needs")
                out[row - rows.start] = self._fitted(frame, column, name, episode).reshape(out.shape[1:])
            return
        if column in self.spaces.naming.vocabularies:
            words = pa.array(episode.words(name)[span], pa.string())
            values = codes_in(words, self.spaces.naming.vocabularies[column]).to_numpy()
        elif key.is_text:
            values = np.array([json.dumps(text) for text in episode.array(name)[span]], object)
        else:
            values = episode.array(name)[span] if may_be_nan else episode.numbers(name, span)
        if values[0:1].size != out[0:1].size:
            raise episode.error(name, f"has the shape {values.shape[1:]}, where {out.shape[1:]} is needed")
        values = values.reshape(len(rows), *out.shape[1:])
        with np.errstate(invalid="ignore", over="ignore"):
            out[: len(rows)] = values
        if out.dtype.kind in "biu" and (out[: len(rows)] != values).any():
            raise episode.error(name, f"has values that are not whole numbers within the range of {out.dtype}")

    def _fitted(self, frame: Array, column: str, name: str, episode: EpisodeReader) -> Array:
        """A frame in the type and size of the camera's first."""
        expected = self.layout.keys[self.layout.columns[column]]
        frame = frame.astype(expected.dtype, copy=False)
        if (size := self.layout.options.image_shape) is not None:
            frame = resize(frame, size)
        if frame.shape != expected.shape:
            advice = f"; {cure(image_size=...)} gives all one size" if size is None else ""
            raise episode.error(name, f"has a frame of shape {frame.shape}, but the first is {expected.shape}{advice}")
        return frame

    def _tags(self, episode: EpisodeReader, steps: Steps) -> str | None:
        tags: dict[str, Any] = {}
        for name in self.layout.tags:
            # Tags are only notes, so one that an episode lacks is no reason to refuse it.
            with suppress(InputError):
                (value,) = episode.array(name)[:1].ravel().tolist()
                if len(value) <= _MAX_TAG_LENGTH if isinstance(value, str) else math.isfinite(value):
                    tags[path_of(name)[-1]] = value
        # Filtering goes by this tag, so only the key with that role may set it.
        tags.pop("success", None)
        if steps.success is not None:
            tags["success"] = steps.success
        return json.dumps(tags) if tags else None
