"""Reads npz files, HDF5 files and dicts of arrays through the table reader."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.sources.arrays.columns import ArrayColumns
from offline_rl.sources.arrays.npz import load_npz
from offline_rl.sources.arrays.tool_conventions import StepArrays, apply_conventions
from offline_rl.sources.column_samples import ColumnSamples
from offline_rl.sources.d4rl import catalogue
from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.repairs import concatenate_sources
from offline_rl.sources.space_inference import DeclaredSpaces
from offline_rl.sources.tables.reader import TABLE_OPTIONS, Workspace, read_table
from offline_rl.sources.tables.streams import ArrayStream, spooled_stream
from offline_rl.sources.untrusted_hdf5 import checked_arrays, open_hdf5
from offline_rl.storage.manifest import ReferenceScores
from offline_rl.storage.source_interface import Source


@dataclass(frozen=True)
class _OpenedArrays:
    stream: ArrayStream
    steps: StepArrays
    """Without the arrays, so that many files need not fit in memory together."""
    signature: str


def read_array_files(containers: Mapping[SourceFile, str], options: ImportOptions, workspace: Workspace) -> Source:
    options.refuse_all_but(TABLE_OPTIONS, "arrays of steps")
    opened = [
        _open_hdf5(file, options, workspace) if container == "hdf5" else _open_npz(file, options, workspace)
        for file, container in containers.items()
    ]
    if len(opened) > 1:
        opened = [replace(file, stream=replace(file.stream, id_prefix=f"{file.stream.short_name}:")) for file in opened]
    return _read(opened, workspace)


def read_array_dict(source: Any, options: ImportOptions, workspace: Workspace) -> Source:
    """Reads a dict of arrays, or a d4rl environment, which also gives its action bounds, scores and id."""
    options.refuse_all_but(TABLE_OPTIONS, "arrays of steps")
    arrays = dict(_flatten(source if isinstance(source, Mapping) else source.get_dataset(), "", workspace.source))
    bounds = [getattr(getattr(source, "action_space", None), side, None) for side in ("low", "high")]
    action_space = (
        None if any(side is None for side in bounds) else Box(*np.array(bounds, np.float32), dtype=np.float32)
    )
    scores = [getattr(source, f"ref_{side}_score", None) for side in ("min", "max")]
    entry = catalogue.CATALOGUE.get(getattr(getattr(source, "spec", None), "id", ""))
    opened = _open_in_memory(
        StepArrays(arrays, options, DeclaredSpaces(action=action_space)), workspace.source, "arrays", workspace
    )
    return replace(
        _read([opened], workspace),
        environment=None if entry is None else entry.environment,
        reference_scores=None if None in scores else ReferenceScores(random=scores[0], expert=scores[1]),
    )


def _flatten(arrays: Mapping[Any, Any], prefix: str, name: str) -> Iterator[tuple[str, Array]]:
    for key, values in arrays.items():
        if isinstance(values, Mapping):
            yield from _flatten(values, f"{prefix}{key}/", name)
            continue
        try:
            yield f"{prefix}{key}", np.asarray(values)
        except ValueError:
            raise InputError(f"In {name}, the rows of {key!r} differ in shape.") from None


def _read(opened: Iterable[_OpenedArrays], workspace: Workspace) -> Source:
    by_signature: dict[str, list[_OpenedArrays]] = {}
    for file in opened:
        by_signature.setdefault(file.signature, []).append(file)
    sources = [_read_as_one_table(files, files[0].steps.declared, workspace) for files in by_signature.values()]
    spaces = [agent_spaces for source in sources for agent_spaces in source.spaces.values()]
    if len({(isinstance(agent_spaces.action, Box), bool(agent_spaces.naming.numeric)) for agent_spaces in spaces}) > 1:
        # Some files had too few distinct actions to tell discrete from continuous.
        is_discrete = not any(isinstance(agent_spaces.action, Box) for agent_spaces in spaces)
        sources = [
            _read_as_one_table(files, replace(files[0].steps.declared, discrete_actions=is_discrete), workspace)
            for files in by_signature.values()
        ]
    return concatenate_sources(sources)


def _read_as_one_table(files: list[_OpenedArrays], declared: DeclaredSpaces, workspace: Workspace) -> Source:
    source = read_table([file.stream for file in files], files[0].steps.options, workspace, declared)
    warnings = list(dict.fromkeys(warning for file in files for warning in file.steps.warnings))
    # Roles are detected from each file's own array names, so they are not fixed for later appends.
    origin = {"format": files[0].steps.format, "roles": source.origin["resolved"]["columns"]}
    return replace(source, origin=origin, warnings=source.warnings + warnings)


def _open_npz(file: SourceFile, options: ImportOptions, workspace: Workspace) -> _OpenedArrays:
    arrays, warnings = load_npz(file, options)
    opened = _open_in_memory(StepArrays(arrays, options, format="npz"), file.name, file.short_name, workspace)
    return replace(opened, steps=replace(opened.steps, warnings=(*opened.steps.warnings, *warnings)))


def _open_in_memory(steps: StepArrays, name: str, short_name: str, workspace: Workspace) -> _OpenedArrays:
    columns = ArrayColumns(apply_conventions(steps, name), name, workspace.samples)
    return _opened_arrays(columns, name, short_name, spooled_stream(columns.tables(), name, workspace.scratch).read)


def _open_hdf5(file: SourceFile, options: ImportOptions, workspace: Workspace) -> _OpenedArrays:
    with open_hdf5(file.path) as hdf5:
        columns = _hdf5_columns(hdf5, file, options, workspace.samples)
        return _opened_arrays(columns, file.name, file.short_name, partial(_hdf5_tables, file, options))


def _hdf5_columns(hdf5: Any, file: SourceFile, options: ImportOptions, samples: ColumnSamples) -> ArrayColumns:
    arrays = checked_arrays(hdf5, file.name, options.max_expansion)
    discrete = hdf5.attrs.get("discrete_action")
    declared = DeclaredSpaces(discrete_actions=bool(discrete) if isinstance(discrete, np.bool_) else None)
    return ArrayColumns(apply_conventions(StepArrays(arrays, options, declared), file.name), file.name, samples)


def _hdf5_tables(file: SourceFile, options: ImportOptions) -> Iterator[pa.Table]:
    with open_hdf5(file.path) as hdf5:
        yield from _hdf5_columns(hdf5, file, options, ColumnSamples()).tables()


def _opened_arrays(columns: ArrayColumns, name: str, short_name: str, read: Any) -> _OpenedArrays:
    stream = ArrayStream(name, short_name, columns.nbytes, read, rows=columns.rows)
    if not len(columns.steps.final_rows) and len(columns.final_rows) > 1:
        stream = replace(stream, describe_row=partial(_describe_row, columns.final_rows))
    return _OpenedArrays(stream, replace(columns.steps, arrays={}), columns.signature())


def _describe_row(final_rows: Array, row: int) -> str:
    return f"row {row - np.searchsorted(final_rows, row)} (of the observations, {row})"
