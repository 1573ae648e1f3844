"""Finds a LeRobot dataset's episodes and keys. Where its metadata disagrees with its data, the data wins."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.cures import cure
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import first_row
from offline_rl.errors import InputError
from offline_rl.sources.lerobot import metadata
from offline_rl.sources.lerobot.frame_tables import TASK, EpisodeRows, FrameTables, as_array, open_data_file
from offline_rl.sources.lerobot.metadata import INFO, Info
from offline_rl.sources.lerobot.video import require_av
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.robots.folder import DatasetFolder
from offline_rl.sources.robots.recording import Entry, Key, Recording, UnreadableKey, unsupported_key
from offline_rl.sources.robots.splits import first_episodes_advice, parse_split
from offline_rl.sources.robots.stored_arrays import array_key
from offline_rl.sources.tables.cells import innermost, is_numeric
from offline_rl.sources.tables.nested_cells import check_depth, is_text

_BOOKKEEPING = ("index", "episode_index", "frame_index", "task_index", "timestamp")
_LISTED_BOOKKEEPING = re.compile(r"episode_index|length|dataset_(from|to)_index|(data|videos|meta)/.*")


def open_lerobot(folder: DatasetFolder, options: ImportOptions) -> Recording:
    info = metadata.read_info(folder)
    listed = metadata.read_episodes(folder, info, options.max_expansion)
    files = folder.files_matching(metadata.data_pattern(info))
    problems = {file: problem for file in files if (problem := folder.problem_with(file))}
    found = _find_episodes(folder, [file for file in files if file not in problems], options.max_expansion)

    split, chosen = parse_split(options.split, info.splits or {}, folder.name)
    indices = sorted(listed.keys() | found.keys())
    if split is not None:
        members = _split_range(info, split, folder)
        indices = [index for index in indices if index in members]
    for position in range(len(indices))[chosen]:
        if indices[position] not in found:
            cause = next(iter(problems.values()), f"no file like {info.data_path} has its rows")
            advice = first_episodes_advice(split, chosen, position)
            raise InputError(f"{folder.name} lists episode {indices[position]}, but {cause}. {advice}")
    indices = indices[chosen]

    cameras = [name for name, feature in info.features.items() if feature.dtype == "video"]
    tasks = metadata.read_tasks(folder, options.max_expansion)
    keys = _column_keys(folder, found[indices[0]].file, info) if indices else {}
    too_deep = unsupported_key("is a video of more than 8 bits, whose values would not be kept")
    keys |= {camera: too_deep if info.features[camera].is_deep_video else Key(is_image=True) for camera in cameras}
    if tasks is not None and "task_index" in keys:
        keys[TASK] = Key()
    notes = {name: key for name, key in _note_keys(listed).items() if name not in keys}
    segments = {camera: metadata.video_segments(info, camera, indices, listed) for camera in cameras}
    entries = []
    for index in indices:
        row = listed.get(index, {})
        videos = {camera: segments[camera].get(index) for camera in cameras}
        address = replace(found[index], videos=videos, notes={name: row.get(name) for name in notes})
        entries.append(Entry(str(index), address, folder.name_of(address.file), folder.place))
    names = {
        f"names of {name}": feature.names
        for name, feature in info.features.items()
        if feature.names and name in keys and not keys[name].is_image
    }
    return Recording(
        "lerobot",
        keys | notes,
        entries,
        FrameTables(folder, keys | notes, tasks if "task_index" in keys else None, info.fps),
        folder.stored_bytes,
        lambda name, addresses, essential: _require_videos(folder, name, addresses),
        conventions={"fps": info.fps} | names,
        warnings=list(_disagreements(info, listed, found, indices, options)),
    )


def _find_episodes(folder: DatasetFolder, files: Sequence[str], max_expansion: int) -> dict[int, EpisodeRows]:
    episodes: dict[int, EpisodeRows] = {}
    for file in files:
        name = folder.name_of(file)
        with open_data_file(folder, file) as (parquet, _):
            metadata.check_parquet_expansion(parquet, folder, file, max_expansion)
            columns = [column for column in ("episode_index", "frame_index") if column in parquet.schema_arrow.names]
            table = parquet.read(columns, use_threads=False)
        if "episode_index" not in columns:
            raise InputError(f"{name} has no episode_index, so it is not one of LeRobot's data files. Remove it.")
        indices, *frames = (_row_numbers(table, column, name) for column in columns)
        starts = np.flatnonzero(np.diff(indices, prepend=indices[:1] - 1) != 0).tolist()
        for start, stop in pairwise([*starts, len(indices)]):
            index = int(indices[start])
            if index in episodes:
                raise InputError(
                    f"Episode {index} has rows in {folder.name_of(episodes[index].file)}, and again from row {start} "
                    f"of {name}. Remove the stale file, or give each episode an episode_index of its own."
                )
            if frames and (row := first_row(np.diff(frames[0][start:stop]) != 1)) is not None:
                before, after = frames[0][start + row : start + row + 2]
                raise InputError(
                    f"In episode {index} of {name}, frame_index goes from {before} to {after}, so its rows do not "
                    "follow each other. Restore the frames, or number them again."
                )
            episodes[index] = EpisodeRows(file, start, stop, {}, {})
    return episodes


def _row_numbers(table: pa.Table, column: str, name: str) -> Array:
    values = innermost(table[column].combine_chunks())
    if len(values) != len(table) or values.null_count or not is_numeric(values.type):
        raise InputError(f"{name} needs one number as the {column} of every row. Mend it, or copy it again.")
    numbers: Array = values.cast(pa.int64(), safe=False).to_numpy()
    return numbers


def _split_range(info: Info, split: str, folder: DatasetFolder) -> range:
    bounds = (info.splits or {})[split]
    if not (match := re.fullmatch(r"(\d{1,18}):(\d{1,18})", str(bounds))):
        raise InputError(f"The split {split!r} in {folder.name_of(INFO)} is {bounds!r}, and no range like 0:50.")
    return range(int(match[1]), int(match[2]))


def _column_keys(folder: DatasetFolder, file: str, info: Info) -> dict[str, Key]:
    """Types and shapes come from the first row, since those in info.json are often stale."""
    with open_data_file(folder, file) as (parquet, _):
        first = next(parquet.iter_batches(1, use_threads=False))
    keys = {}
    for name, cell in zip(first.schema.names, first.columns, strict=True):
        check_depth(cell.type, f"{name!r} of {folder.name_of(file)}")
        key = _cell_key(cell)
        keys[name] = replace(key, by_default=False) if name in _BOOKKEEPING else key
    absent = f"is in {INFO}, but not in {file}"
    return keys | {name: Key(problem=absent) for name in info.features if name not in (*keys, *_BOOKKEEPING)}


def _cell_key(cell: pa.Array) -> Key:
    if pa.types.is_struct(cell.type) and "bytes" in cell.type.names:
        return Key(is_image=True)
    element = innermost(cell).type
    element = element.value_type if pa.types.is_dictionary(element) else element
    if not (is_numeric(element) or is_text(element)):
        return unsupported_key(f"holds {cell.type}, which cannot be stored")
    try:
        values = as_array(cell)
    except UnreadableKey as problem:
        return Key(problem=str(problem))
    return array_key(values.dtype, values.shape[1:])


def _note_keys(listed: Mapping[int, Mapping[str, Any]]) -> dict[str, Key]:
    """Some tools add values of their own to each episode's metadata, such as its success."""
    return {
        name: Key(per_episode=True) if isinstance(value, str) else Key(np.dtype(type(value)), per_episode=True)
        for row in listed.values()
        for name, value in row.items()
        if isinstance(value, str | int | float) and not _LISTED_BOOKKEEPING.fullmatch(name)
    }


def _disagreements(
    info: Info,
    listed: Mapping[int, Mapping[str, Any]],
    found: Mapping[int, EpisodeRows],
    indices: Sequence[int],
    options: ImportOptions,
) -> Iterator[str]:
    lengths = {index: found[index].stop - found[index].start for index in indices}
    if stale := [index for index, length in lengths.items() if listed.get(index, {}).get("length") != length]:
        yield (
            f"Episodes that meta/ lacks or gives another length, imported with the rows that they have: {len(stale):,} "
            f"(first: episode {stale[0]})."
        )
    if options.split is None and info.total_episodes not in (None, len(indices)):
        yield f"{INFO} counts {info.total_episodes:,} episodes, but there are {len(indices):,}."
    if options.split is None and len(info.splits or {}) > 1:
        yield f"All splits were imported: {', '.join(info.splits or {})}. {cure(split=...)} chooses one."


def _require_videos(folder: DatasetFolder, camera: str, episodes: Sequence[EpisodeRows]) -> list[str]:
    if camera not in episodes[0].videos:
        return []
    require_av()
    segments = [episode.videos[camera] for episode in episodes]
    files = list(dict.fromkeys(segment.file for segment in segments if segment is not None))
    if None in segments:
        raise UnreadableKey("lacks a video: for some episodes, meta/ does not say where it is")
    paths = [folder.file(file) for file in files]
    if folder.download is not None:
        folder.download(paths)
    for file in files:
        if problem := folder.problem_with(file):
            raise UnreadableKey(f"lacks a video: {problem}")
    return []
