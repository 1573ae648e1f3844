"""A dataset in version 3 of LeRobot's format. Images are PNGs inside the Parquet files, so that they stay lossless."""

import io
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from offline_rl.cures import cure
from offline_rl.episodes.episode import SINGLE_AGENT, Episode
from offline_rl.episodes.infos import info_leaves
from offline_rl.episodes.spaces import AgentSpaces, Array, to_leaves
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.fs.atomic import staged_folder
from offline_rl.sources.lerobot import statistics
from offline_rl.sources.lerobot.metadata import INFO
from offline_rl.sources.robots.conventions import recorded_conventions, robot_records
from offline_rl.sources.robots.images import has_channels_first, is_image_shape
from offline_rl.sources.robots.key_roles import TASK_NAMES
from offline_rl.sources.robots.recording import TEXT
from offline_rl.storage.dataset import Dataset

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
_FILES_PER_CHUNK = 1000
_DATA_FILE_MB = 100
_VIDEO_FILE_MB = 200
_DEFAULT_FPS = 30


class _DataFiles:
    """Appends episodes to a Parquet file, and starts another when it is full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: pq.ParquetWriter | None = None
        self._number = -1
        self._written_bytes = 0

    def add(self, table: pa.Table) -> dict[str, int]:
        """Returns where the episode went."""
        if self._writer is None or self._written_bytes >= _DATA_FILE_MB * 2**20:
            self.close()
            self._number += 1
            self._written_bytes = 0
            path = self._folder / _DATA_PATH.format(**self._position())
            path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pq.ParquetWriter(path, table.schema)
        self._writer.write_table(table)
        self._written_bytes += table.nbytes
        return {f"data/{name}": number for name, number in self._position().items()}

    def _position(self) -> dict[str, int]:
        return {"chunk_index": self._number // _FILES_PER_CHUNK, "file_index": self._number % _FILES_PER_CHUNK}

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def write_lerobot(dataset: Dataset, folder: Path, fps: int | None) -> list[str]:
    import pandas as pd

    spaces = dataset.spaces[SINGLE_AGENT]
    conventions = recorded_conventions(robot_records(dataset))
    rate = fps or conventions.get("fps") or _DEFAULT_FPS
    stored = {name for file in dataset.manifest.files for name in file.columns}
    task_column = _task_column(dataset, stored)
    names = _feature_names(spaces, task_column)
    has_rewards = not dataset.index["return"].null_count
    has_success = all("success" in json.loads(tags or "{}") for tags in dataset.index["tags"].to_pylist())

    tasks: dict[str, int] = {}
    listed: list[dict[str, Any]] = []
    episode_statistics: defaultdict[str, list[statistics.Statistics]] = defaultdict(list)
    features: dict[str, Array] = {}
    total = 0
    with staged_folder(folder) as staging:
        with closing(_DataFiles(staging)) as files:
            for index, episode in enumerate(dataset.episodes()):
                assert isinstance(episode, Episode)
                leaves, steps = _leaves(episode, spaces), np.arange(len(episode))
                texts = _task_texts(episode, leaves, task_column) or [dataset.name or "task"] * len(episode)
                features = {name: leaves[column] for column, name in names.items()}
                features |= _outcomes(episode, has_rewards, has_success) | {
                    "timestamp": (steps / rate).astype(np.float32),
                    "frame_index": steps,
                    "episode_index": np.full(len(episode), index),
                    "index": total + steps,
                    "task_index": np.array([tasks.setdefault(text, len(tasks)) for text in texts]),
                }
                row = {"episode_index": index, "tasks": list(dict.fromkeys(texts)), "length": len(episode)}
                row |= files.add(pa.table({name: _to_arrow(values) for name, values in features.items()}))
                row |= {"dataset_from_index": total, "dataset_to_index": total + len(episode)}
                for name, values in features.items():
                    if values.dtype != TEXT:
                        summary = statistics.of_images(values) if _is_rgb(values) else statistics.of_numbers(values)
                        episode_statistics[name].append(summary)
                        row |= {f"stats/{name}/{measure}": value.tolist() for measure, value in summary.items()}
                listed.append(row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0})
                total += len(episode)

        (staging / _EPISODES_PATH).parent.mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(listed), staging / _EPISODES_PATH)
        task_table = pd.DataFrame({"task_index": list(tasks.values())}, index=pd.Index(list(tasks), name="task"))
        task_table.to_parquet(staging / "meta/tasks.parquet")
        overall = {name: statistics.combined(parts) for name, parts in episode_statistics.items()}
        (staging / "meta/stats.json").write_text(json.dumps(overall, indent=4, default=np.ndarray.tolist))
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": len(listed),
            "total_frames": total,
            "total_tasks": len(tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": _DATA_FILE_MB,
            "video_files_size_in_mb": _VIDEO_FILE_MB,
            "fps": int(rate) if rate == int(rate) else rate,
            "splits": {"train": f"0:{len(listed)}"},
            "data_path": _DATA_PATH,
            "video_path": None,
            "features": {name: _declaration(name, values, conventions) for name, values in features.items()},
        }
        (staging / INFO).write_text(json.dumps(info, indent=4))

    warnings = []
    if not (fps or conventions.get("fps")):
        warnings.append(f"The frame rate is not known, so it is written as {rate}. {cure(fps=...)} sets it.")
    written = {*names, task_column, "env_step", *(["reward"] if has_rewards else [])}
    if left_out := sorted(stored - written):
        warnings.append(f"These columns were left out: {listing(left_out)}.")
    if finals := int(dataset.index["final_observation"].to_numpy().sum()):
        warnings.append(f"LeRobot has no place for final observations, so those of {finals:,} episodes were left out.")
    return warnings


def _task_column(dataset: Dataset, stored: set[str]) -> str | None:
    files = dataset.manifest.files
    texts = [*dataset.spaces[SINGLE_AGENT].naming.observed_vocabularies()]
    texts += [
        name
        for name in sorted(stored)
        if name.startswith("info.")
        and all(name in file.columns and file.columns[name].dtype == "object" for file in files)
    ]
    return next((name for wanted in TASK_NAMES for name in texts if name.rpartition(".")[2] == wanted), None)


def _feature_names(spaces: AgentSpaces, task_column: str | None) -> dict[str, str]:
    """LeRobot's policies find their inputs by these names."""
    names = {}
    for column, leaf in spaces.columns().items():
        role, _, path = column.partition(".")
        path = unquote(path).replace("/", ".").removeprefix("observation.").removeprefix("action.")
        if role == "action":
            names[column] = f"action.{path}" if path else "action"
        elif column != task_column:
            is_camera = _is_rgb(_channels_last(np.zeros((0, *(leaf.shape or ())), leaf.dtype)))
            if is_camera and path != "image" and not path.startswith("images."):
                path = f"images.{path}" if path else "image"
            names[column] = f"observation.{path or 'state'}"
    if len(set(names.values())) < len(names):
        raise InputError(f"Two of {listing(list(names))} would get the same name in LeRobot. Export as minari.")
    return names


def _leaves(episode: Episode, spaces: AgentSpaces) -> dict[str, Array]:
    """The rows of the steps, with the observation's categories as their words, and numeric choices as numbers."""
    leaves = to_leaves(spaces.observation, episode.observations, "obs")
    leaves |= to_leaves(spaces.action, episode.actions, "action")
    for column, words in spaces.naming.observed_vocabularies().items():
        leaves[column] = np.array(words, TEXT)[leaves[column]]
    for column in spaces.naming.numeric:
        leaves[column] = np.array(spaces.naming.values_of(column), float)[leaves[column]]
    return {column: _channels_last(values[: len(episode)]) for column, values in leaves.items()}


def _task_texts(episode: Episode, leaves: Mapping[str, Array], column: str | None) -> list[str]:
    if column is not None and column in leaves:
        return list(leaves[column])
    if column is None or episode.infos is None:
        return []
    return [str(dict(info_leaves(info)).get(column, "")) for info in episode.infos[: len(episode)]]


def _outcomes(episode: Episode, has_rewards: bool, has_success: bool) -> dict[str, Array]:
    is_last = np.arange(len(episode)) == len(episode) - 1
    outcomes = {"next.reward": np.asarray(episode.rewards)} if has_rewards else {}
    outcomes |= {f"next.{end}": is_last & (episode.end == end) for end in ("terminated", "truncated")}
    outcomes["next.done"] = is_last & (episode.end != "unfinished")
    if has_success:
        outcomes["next.success"] = is_last & bool(episode.tags["success"])
    return outcomes


def _channels_last(values: Array) -> Array:
    is_transposed = has_channels_first(values.shape[1:]) and _is_rgb(np.moveaxis(values, 1, -1))
    return np.moveaxis(values, 1, -1) if is_transposed else values


def _is_rgb(values: Array) -> bool:
    return values.dtype == np.uint8 and values.shape[3:] == (3,) and is_image_shape(values.shape[1:])


def _to_arrow(values: Array) -> pa.Array:
    if _is_rgb(values):
        cells = [{"bytes": _png(frame), "path": None} for frame in values]
        return pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    array = pa.array(values.ravel(), pa.string() if values.dtype == TEXT else None)
    if values.ndim == 2 and values.shape[1] > 1:
        return pa.FixedSizeListArray.from_arrays(array, values.shape[1])
    # LeRobot takes a vector of one number for a scalar, and higher ranks as lists without a fixed size.
    for size in reversed(values.shape[1:] if values.ndim > 2 else ()):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def _png(frame: Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _declaration(name: str, values: Array, conventions: Mapping[str, Any]) -> dict[str, Any]:
    shape = list(values.shape[1:]) or [1]
    if _is_rgb(values):
        return {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
    dtype = "string" if values.dtype == TEXT else values.dtype.name
    return {"dtype": dtype, "shape": shape, "names": conventions.get(f"names of {name}")}
