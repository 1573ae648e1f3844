"""Hands npz files, HDF5 files and dicts to the reader of tables."""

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
from offline_rl.sources.arrays.tool_conventions import Steps, interpreted
from offline_rl.sources.d4rl import catalogue
from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.repairs import concatenated
from offline_rl.sources.space_inference import Declared
from offline_rl.sources.tables.reader import TABLE_OPTIONS, Workspace, read_table
from offline_rl.sources.tables.streams import ArrayStream, spooled_stream
from offline_rl.sources.untrusted_hdf5 import open_hdf5, own_arrays
from offline_rl.storage.manifest import ReferenceScores
from offline_rl.storage.source import Source


@dataclass(frozen=True)
class _Opened:
    sheet: ArrayStream
    steps: Steps
    """Without the arrays, so that many files need not fit in memory together."""
    signature: str


def read_array_files(containers: Mapping[SourceFile, str], options: ImportOptions, work: Workspace) -> Source:
    options.refuse_all_but(TABLE_OPTIONS, "arrays of steps")
    opened = [
        _open_hdf5(file, options) if container == "hdf5" else _open_npz(file, options, work)
        for file, container in containers.items()
    ]
    if len(opened) > 1:
        opened = [replace(file, sheet=replace(file.sheet, id_prefix=f"{file.sheet.short_name}:")) for file in opened]
    return _read(opened, work)


def read_array_dict(source: Any, options: ImportOptions, work: Workspace) -> Source:
    """Also one of d4rl's environments, which knows its bounds, its scores and its id."""
    options.refuse_all_but(TABLE_OPTIONS, "arrays of steps")
    arrays = dict(_flattened(source if isinstance(source, Mapping) else source.get_dataset(), "", work.source))
    bounds = [getattr(getattr(source, "action_space", None), side, None) for side in ("low", "high")]
    actions = None if any(side is None for side in bounds) else Box(*np.array(bounds, np.float32), dtype=np.float32)
    scores = [getattr(source, f"ref_{side}_score", None) for side in ("min", "max")]
    entry = catalogue.CATALOGUE.get(getattr(getattr(source, "spec", None), "id", ""))
    return replace(
        _read([_spooled(Steps(arrays, options, Declared(action=actions)), work.source, "arrays", work)], work),
        environment=entry and entry.environment,
        reference_scores=None if None in scores else ReferenceScores(random=scores[0], expert=scores[1]),
    )


def _flattened(arrays: Mapping[Any, Any], prefix: str, name: str) -> Iterator[tuple[str, Array]]:
    for key, values in arrays.items():
        if isinstance(values, Mapping):
            yield from _flattened(values, f"{prefix}{key}/", name)
            continue
        try:
            yield f"{prefix}{key}", np.asarray(values)
        except ValueError:
            raise InputError(f"In {name}, the rows of {key!r} differ in shape.") from None


def _read(opened: Iterable[_Opened], work: Workspace) -> Source:
    alike: dict[str, list[_Opened]] = {}
    for file in opened:
        alike.setdefault(file.signature, []).append(file)
    sources = [_read_alike(files, files[0].steps.declared, work) for files in alike.values()]
    spaces = [pair for source in sources for pair in source.spaces.values()]
    if len({(isinstance(pair.action, Box), bool(pair.naming.numeric)) for pair in spaces}) > 1:
        # Some files had too few different actions to tell what kind they are.
        choices = not any(isinstance(pair.action, Box) for pair in spaces)
        sources = [
            _read_alike(files, replace(files[0].steps.declared, choices=choices), work) for files in alike.values()
        ]
    return concatenated(sources)


def _read_alike(files: list[_Opened], declared: Declared, work: Workspace) -> Source:
    source = read_table([file.sheet for file in files], files[0].steps.options, work, declared)
    warnings = list(dict.fromkeys(warning for file in files for warning in file.steps.warnings))
    # Each file's arrays are told by their own names, so the roles are not settled for later appends.
    origin = {"format": files[0].steps.format, "roles": source.origin["resolved"]["columns"]}
    return replace(source, origin=origin, warnings=source.warnings + warnings)


def _open_npz(file: SourceFile, options: ImportOptions, work: Workspace) -> _Opened:
    arrays, warnings = load_npz(file, options)
    opened = _spooled(Steps(arrays, options, format="npz"), file.name, file.short_name, work)
    return replace(opened, steps=replace(opened.steps, warnings=(*opened.steps.warnings, *warnings)))


def _spooled(steps: Steps, name: str, short_name: str, work: Workspace) -> _Opened:
    columns = ArrayColumns(interpreted(steps, name), name)
    return _described(columns, name, short_name, spooled_stream(columns.tables(), name, work.scratch).read)


def _open_hdf5(file: SourceFile, options: ImportOptions) -> _Opened:
    with open_hdf5(file.path) as stored:
        columns = _hdf5_columns(stored, file, options)
        return _described(columns, file.name, file.short_name, partial(_hdf5_tables, file, options))


def _hdf5_columns(stored: Any, file: SourceFile, options: ImportOptions) -> ArrayColumns:
    arrays = own_arrays(stored, file.name, options.max_expansion)
    discrete = stored.attrs.get("discrete_action")
    declared = Declared(choices=bool(discrete) if isinstance(discrete, np.bool_) else None)
    return ArrayColumns(interpreted(Steps(arrays, options, declared), file.name), file.name)


def _hdf5_tables(file: SourceFile, options: ImportOptions) -> Iterator[pa.Table]:
    with open_hdf5(file.path) as stored:
        yield from _hdf5_columns(stored, file, options).tables()


def _described(columns: ArrayColumns, name: str, short_name: str, read: Any) -> _Opened:
    sheet = ArrayStream(name, short_name, columns.nbytes, read, rows=columns.rows)
    if not len(columns.steps.final_rows) and len(columns.final_rows) > 1:
        sheet = replace(sheet, place=partial(_step_row, columns.final_rows))
    return _Opened(sheet, replace(columns.steps, arrays={}), columns.signature())


def _step_row(final_rows: Array, row: int) -> str:
    return f"row {row - np.searchsorted(final_rows, row)} (of the observations, {row})"
