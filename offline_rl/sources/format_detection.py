"""Detects a source's format from its content, and hands it to that format's reader."""

import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import pyarrow as pa

from offline_rl.distributed.ray_session import ensure_ray, ray_session
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.sources import hub, robot_formats
from offline_rl.sources.allowed_roots import check_files, check_source
from offline_rl.sources.arrays.reader import read_array_dict, read_array_files
from offline_rl.sources.d4rl import catalogue as d4rl_catalogue
from offline_rl.sources.files import SourceFile, find_files, is_junk, is_workbook
from offline_rl.sources.imported_files import changed_file_error, new_files
from offline_rl.sources.local_copy import copy_to_scratch
from offline_rl.sources.minari import reader as minari_reader
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.rlds.tfrecord import starts_a_record
from offline_rl.sources.rllib.reader import is_rllib_table, read_rllib
from offline_rl.sources.rllib.repeated_writes import new_writes
from offline_rl.sources.tables.file_formats import open_streams
from offline_rl.sources.tables.json_text import looks_like_json
from offline_rl.sources.tables.reader import TABLE_OPTIONS, Workspace, read_table
from offline_rl.sources.tables.streams import frame_tables, spooled_stream
from offline_rl.sources.untrusted_parquet import open_untrusted_parquet
from offline_rl.storage.manifest import INDEX, MANIFEST
from offline_rl.storage.source_interface import Source

_NOT_DATA = re.compile(
    r"(^|/)(readme|license|licence)[^/]*$|\.(md|rst|pdf|html|png|jpe?g|py|ipynb|ya?ml|crc)$", re.IGNORECASE
)
_MAX_FILE_WARNINGS = 10
_TEXT_CONTAINERS = {"csv", "jsonl"}
_CONTAINERS_BY_FORMAT = {
    "d4rl": {"hdf5", "npz"},
    "d3rlpy": {"hdf5"},
    "rllib": {"parquet", "jsonl"},
    "csv": _TEXT_CONTAINERS,
    "json": _TEXT_CONTAINERS,
    "jsonl": _TEXT_CONTAINERS,
}
_OPTIONS_BY_CONTAINER = {
    "csv": ("encoding", "decimal", "header"),
    "jsonl": ("encoding",),
    "xlsx": ("sheet", "decimal", "header"),
}


def open_source(
    source: Any, options: ImportOptions, workspace: Workspace, imported: Sequence[Mapping[str, Any]]
) -> Source | None:
    """Returns None if every file is among the `imported` ones, which an earlier import recorded."""
    if not isinstance(source, str | AnyPath):
        return _open_object(source, options, workspace)
    check_source(source)
    scheme, rest = str(source).split("://", 1) if "://" in str(source) else ("", "")
    if scheme == "d4rl":
        file, entry = d4rl_catalogue.fetch(rest)
        # Every D4RL task takes actions between -1 and 1.
        bounded = options.model_copy(update={"action_space": options.action_space or "box:-1:1"})
        opened = _open_path(file, file, str, bounded, workspace, imported)
        if opened is None:
            return None
        return replace(opened, environment=entry.environment, reference_scores=entry.scores)
    if scheme == "hf":
        snapshot = hub.fetch(str(source))
        return _open_path(
            str(source), snapshot.path, snapshot.name_of, options, workspace, imported, download=snapshot.download
        )
    if scheme in ("http", "https", "ftp"):
        raise InputError(
            f"Cannot read from {scheme}://. A source is a path, a URI in object storage, hf://datasets/OWNER/NAME, "
            "minari://ID or d4rl://ID."
        )
    location = minari_reader.fetch(rest) if scheme == "minari" and rest else locate(source)
    if isinstance(location, Path):
        return _open_path(location, location, str, options, workspace, imported, may_link=scheme != "minari")
    copy = copy_to_scratch(location, workspace.scratch, options.video)
    return _open_path(location, copy.path, copy.name_of, options, workspace, imported)


def _open_path(
    path: AnyPath | str,
    local: Path,
    name_of: Callable[[Path], str],
    options: ImportOptions,
    workspace: Workspace,
    imported: Sequence[Mapping[str, Any]],
    may_link: bool = False,
    download: Callable[[Sequence[Path]], None] | None = None,
) -> Source | None:
    """`local` is the path itself or its copy, and `name_of` gives the name by which the user knows a file in it.

    With `may_link`, symbolic links are checked against the allowed roots. That is for paths that the user named, not
    for downloads. `download` fetches videos that are not there yet.
    """
    check: Callable[[Iterable[Path]], None] = partial(check_files, path) if may_link else lambda files: None
    if options.format in (None, "minari") and (folder := minari_reader.data_folder(local)):
        check([folder, *folder.rglob("*")])
        workspace.runner.paths.append(folder)
        return minari_reader.read_minari(folder, options)
    if options.format == "minari" and not zipfile.is_zipfile(local):
        raise InputError(f"{path} is not a Minari dataset: it has no data/metadata.json with episodes beside it.")

    if found := robot_formats.find_robot_dataset(local, name_of, check, options, workspace.scratch):
        format, dataset = found
        if dataset.archive_bytes is None:
            dataset = replace(dataset, download=download)
        robot_data = robot_formats.read_robot_folder(format, dataset, options, workspace, imported)
        unread = [name for name in dataset.beside if not (is_junk(name) or _NOT_DATA.search(name))]
        if robot_data is not None and unread:
            robot_data.warnings.append(f"Only {dataset.name} was read, and not what lies beside it: {listing(unread)}.")
        return robot_data

    all_files = find_files(local, name_of, workspace.scratch, options.max_expansion, check)
    workspace.runner.paths.append(all_files[-1].path)
    ignored = []
    if len(all_files) > 1:
        ignored = [file for file in all_files if _NOT_DATA.search(file.short_name) or not file.head()]
    if any(file.short_name.endswith("main_data.hdf5") for file in all_files):
        folder = minari_reader.unpacked_folder(all_files, workspace.scratch) if local.is_file() else None
        if folder is None:
            raise InputError(f"{path} holds a Minari dataset. Unpack it if need be, and name the dataset's own folder.")
        return minari_reader.read_minari(folder, options)
    if {MANIFEST, INDEX} <= {file.short_name.rpartition("/")[2] for file in all_files}:
        raise InputError(f"{path} holds a version that offline-rl stored. It needs no import: use its folder's path.")
    data_files = [file for file in all_files if file not in ignored]
    if robot_formats.are_robomimic(data_files, options):
        return robot_formats.read_robomimic(data_files, options, workspace, imported)
    if (
        data_files
        and all(file.head().startswith(b"PAR1") for file in data_files)
        and _is_rllib(data_files[0], "parquet")
    ):
        files, repeat_warnings = new_writes(data_files, imported)
    else:
        files, repeat_warnings = new_files(data_files, imported)
    if not files:
        if imported:
            return None
        raise InputError(f"{path} holds no data files.")
    opened = _open_files(list(files), options, workspace)
    records = [record for file, record in files.items() if file.name not in opened.unused_files or file.stored_bytes]
    warnings = opened.warnings + repeat_warnings
    if ignored:
        names = listing([file.short_name for file in ignored])
        warnings.append(f"These files hold no data, and were left out: {names}.")
    return replace(opened, origin=opened.origin | {"files": records}, warnings=warnings)


def _detect_container(file: SourceFile) -> str:
    """Detects the file type from the first bytes."""
    head = file.head(64)
    if not head:
        raise InputError(f"{file.name} is empty.")
    if starts_a_record(head):
        raise InputError(f"{file.name} is a TFRecord file. Name the folder that has it and its features.json.")
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"PK\x03\x04"):
        return "xlsx" if is_workbook(file) else "npz"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{file.name} is an old or encrypted Office document. Save the table as xlsx or CSV.")
    if h5py.is_hdf5(file.path):
        return "hdf5"
    if head.startswith(b"\x80"):
        raise InputError(f"{file.name} is a pickle, which could run code. Save the data as npz, Parquet or CSV.")
    return "jsonl" if looks_like_json(file) else "csv"


def _is_rllib(file: SourceFile, container: str) -> bool:
    if container == "parquet":
        with open_untrusted_parquet(file.path, file.name) as (parquet, _):
            return is_rllib_table(parquet.schema_arrow.names)
    return container == "jsonl" and re.search(rb'"type":\s*"(Sample|MultiAgent)Batch"', file.head(2**20)) is not None


def _open_files(files: list[SourceFile], options: ImportOptions, workspace: Workspace) -> Source:
    containers = {file: _detect_container(file) for file in files}
    for file, container in containers.items():
        if options.format is not None and container not in _CONTAINERS_BY_FORMAT.get(options.format, {options.format}):
            raise InputError(f"{file.name} looks like {container}, so it cannot be read as {options.format}.")
        if file.stored_bytes and (container not in _TEXT_CONTAINERS or _is_rllib(file, container)):
            raise changed_file_error(file)
    kinds = set(containers.values())
    if kinds <= {"hdf5", "npz"}:
        return read_array_files(containers, options, workspace)
    if kinds & {"hdf5", "npz"}:
        raise InputError(
            f"{workspace.source} mixes tables with arrays ({listing(sorted(kinds))}). Choose one kind with a glob."
        )
    if options.format == "rllib" or (
        options.format is None and not options.columns and _is_rllib(files[0], containers[files[0]])
    ):
        return read_rllib(files, options, workspace)

    options.refuse_all_but(
        [*TABLE_OPTIONS, *(name for kind in kinds for name in _OPTIONS_BY_CONTAINER.get(kind, ()))],
        "this kind of table",
    )
    opened = [open_streams(file, container, options, workspace.scratch) for file, container in containers.items()]
    source = read_table([stream for streams, _ in opened for stream in streams], options, workspace)
    warnings = list(dict.fromkeys(warning for _, file_warnings in opened for warning in file_warnings))
    origin = source.origin | {"format": options.format or containers[files[0]]}
    return replace(source, origin=origin, warnings=warnings[:_MAX_FILE_WARNINGS] + source.warnings)


def _is_instance(source: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller has not imported."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], name))


def _ray_tables(dataset: Any) -> Iterator[pa.Table]:
    execution_options = dataset.context.execution_options
    preserved_order = execution_options.preserve_order
    execution_options.preserve_order = True
    try:
        with ray_session():
            ensure_ray()
            yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    finally:
        execution_options.preserve_order = preserved_order


def _open_object(source: Any, options: ImportOptions, workspace: Workspace) -> Source:
    if _is_instance(source, "minari", "MinariDataset"):
        if len(source.episode_indices) != source.storage.total_episodes:
            raise InputError("This is a selection of a Minari dataset. Import the whole, and filter it by id.")
        return minari_reader.read_minari(Path(source.storage.data_path), options)
    if options.format not in (None, "d4rl"):
        raise InputError(f"format is for files, but the source is {workspace.source}.")
    if _is_instance(source, "pandas", "DataFrame"):
        tables = frame_tables(source)
    elif isinstance(source, pa.Table | pa.RecordBatch):
        tables = iter([pa.table(source)])
    elif _is_instance(source, "ray.data", "Dataset"):
        tables = _ray_tables(source)
    elif hasattr(source, "get_dataset") or isinstance(source, Mapping):
        return read_array_dict(source, options, workspace)
    else:
        raise InputError(
            f"Cannot import {workspace.source}. A source is a path, a DataFrame, an Arrow table, a Ray Dataset, a dict "
            "of arrays or an object with get_dataset(). For a list of episodes, use create_dataset."
        )
    options.refuse_all_but(TABLE_OPTIONS, "tables in memory")
    opened = read_table([spooled_stream(tables, "the table", workspace.scratch)], options, workspace)
    return replace(opened, origin=opened.origin | {"format": "table"})
