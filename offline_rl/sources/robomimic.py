"""The HDF5 files of robomimic and Isaac Lab, and of tools that follow them: a group `data/demo_N` for each episode."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile, natural_order
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.robots.recording import (
    AbsentValue,
    Entry,
    Fetch,
    Frames,
    Key,
    Recording,
    UnreadableKey,
    as_text,
)
from offline_rl.sources.robots.splits import parse_split
from offline_rl.sources.robots.stored_arrays import RowReader, array_key
from offline_rl.sources.untrusted_hdf5 import each_checked_array, open_hdf5, text_names

_TASK = "task"
_UNUSED_ATTRIBUTES = ("num_samples", "model_file", "ep_meta", "camera_info")
_ANNOTATIONS = ("initial_state/", "obs/datagen_info/", "obs/subtask_term_signals/")
"""Isaac Lab's notes for replaying and generating demonstrations. A policy does not see them."""
_LIBERO_WARNING = (
    "LIBERO records each observation after the action in its row, not before it. The rows are kept as they are, since "
    "LIBERO's own training pairs them so."
)


@dataclass(frozen=True)
class _Demo:
    entry: Entry
    keys: dict[str, Key]
    rows: dict[str, int]


def is_robomimic(file: SourceFile) -> bool:
    if not h5py.is_hdf5(file.path):
        return False
    with open_hdf5(file.path, file.name) as hdf5:
        # The file has not been checked yet, so no link in it is followed.
        if not isinstance(hdf5.get("data", getlink=True), h5py.HardLink) or not isinstance(hdf5["data"], h5py.Group):
            return False
        data = hdf5["data"]
        return "env_args" in data.attrs or any(re.fullmatch(r"demo_\d+", name) for name in text_names(data))


def open_robomimic(files: Sequence[SourceFile], options: ImportOptions) -> Recording:
    demos: list[_Demo] = []
    versions = {}
    is_libero = False
    for file in files:
        with open_hdf5(file.path, file.name) as hdf5:
            demos += _demos_of(hdf5, file, f"{file.short_name}:" if len(files) > 1 else "", options)
            versions[str(hdf5.attrs.get("format_version", 0))] = file.name
            is_libero |= "problem_info" in hdf5["data"].attrs
    if len(versions) > 1:
        first, second, *_ = versions.values()
        raise InputError(
            f"{first} and {second} have different values of format_version, which Isaac Lab changed with the order of "
            "its quaternions. Convert the older file, or import each under a name of its own."
        )
    # Isaac Lab writes a group for an episode that was reset before its first step.
    empty = [demo.entry.id for demo in demos if not any(demo.rows.values())]
    demos = [demo for demo in demos if any(demo.rows.values())]
    keys = _common_keys(demos)
    warnings = [f"Demonstrations without rows, left out: {len(empty):,} (first: {empty[0]})."] if empty else []
    if is_libero and not any(name.startswith("next_obs") for name in keys):
        warnings.append(_LIBERO_WARNING)
    return Recording(
        "robomimic",
        keys,
        [demo.entry for demo in demos],
        partial(_read, keys),
        lambda: sum(file.path.stat().st_size for file in files),
        conventions={"format_version": next(iter(versions))},
        warnings=warnings,
    )


def _demos_of(hdf5: h5py.File, file: SourceFile, id_prefix: str, options: ImportOptions) -> list[_Demo]:
    """The counts in `total` and `num_samples` can be stale, so only the arrays are believed."""
    keys: defaultdict[str, dict[str, Key]] = defaultdict(dict)
    rows: defaultdict[str, dict[str, int]] = defaultdict(dict)
    masks = []
    for path, array in each_checked_array(hdf5, file.name, options.max_expansion):
        top, _, rest = path.partition("/")
        demo, _, name = rest.partition("/")
        if top == "mask":
            masks.append(rest)
        elif top == "data" and name and array.shape is not None and not name.startswith(_ANNOTATIONS[0]):
            key = array_key(array.dtype, array.shape[1:], per_episode=not array.shape)
            keys[demo][name] = replace(key, by_default=False) if name.startswith(_ANNOTATIONS) else key
            if array.shape:
                rows[demo][name] = array.shape[0]

    data = hdf5["data"]
    names = sorted((name for name in data if isinstance(data.get(name), h5py.Group)), key=natural_order)
    mask, chosen = parse_split(options.split, masks, file.name)
    if mask is not None:
        members = set(_mask_members(hdf5["mask"][mask], mask, file.name))
        if unknown := members.difference(names):
            raise InputError(
                f"mask/{mask} of {file.name} lists {min(unknown)!r}, which is not in data/. Mend the mask."
            )
        names = [name for name in names if name in members]
    demos = []
    for name in names[chosen]:
        if not isinstance(data.get(name, getlink=True), h5py.HardLink):
            raise InputError(f"data/{name} of {file.name} is only a link. Copy the demonstration there, or remove it.")
        attributes = {
            attribute: array_key(value.dtype, value.shape[1:], per_episode=True)
            for attribute, value in _attributes(data[name]).items()
        }
        entry = Entry(id_prefix + name, (file.path, file.name, name), file.name, file.place)
        demos.append(_Demo(entry, attributes | keys[name], rows[name]))
    return demos


def _mask_members(array: h5py.Dataset, mask: str, name: str) -> list[str]:
    try:
        return list(as_text(np.ravel(array[()])))
    except UnreadableKey:
        raise InputError(f"mask/{mask} of {name} does not list the names of demonstrations. Mend it.") from None


def _attributes(demo: h5py.Group) -> dict[str, Array]:
    """A demonstration's attributes, each as one row. RoboCasa and LIBERO keep the task's text in one, as JSON."""
    values = {name: demo.attrs[name] for name in text_names(demo.attrs) if name not in _UNUSED_ATTRIBUTES}
    for group, attribute, field in ((demo, "ep_meta", "lang"), (demo.parent, "problem_info", "language_instruction")):
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            if task := json.loads(group.attrs[attribute])[field]:
                values.setdefault(_TASK, "".join(task))
    return {name: np.asarray(value)[None] for name, value in values.items()}


def _common_keys(demos: Sequence[_Demo]) -> dict[str, Key]:
    """Every key of any demonstration. One that is not alike in all of them has a problem."""
    keys: dict[str, Key] = {}
    for demo in demos:
        keys = demo.keys | keys
    return {name: _common_key(name, keys[name], demos) for name in sorted(keys)}


def _common_key(name: str, key: Key, demos: Sequence[_Demo]) -> Key:
    for demo in demos:
        other, where = demo.keys.get(name), f"{demo.entry.address[2]} of {demo.entry.file}"
        if other is None and key.per_episode:
            continue
        if other is None:
            return replace(key, problem=f"is missing from {where}")
        if (other.shape, other.is_text, other.per_episode) != (key.shape, key.is_text, key.per_episode):
            return replace(key, problem=f"has rows of shape {other.shape} in {where}, but {key.shape} before")
        actions = demo.rows.get("actions")
        if not key.per_episode and actions is not None and demo.rows[name] - actions not in (0, 1):
            return replace(key, problem=f"has {demo.rows[name]:,} rows in {where}, but there are {actions:,} actions")
        key = replace(key, dtype=np.promote_types(key.dtype, other.dtype))
    return key


def _read(
    keys: Mapping[str, Key], addresses: Sequence[tuple[Path, str, str]], names: Collection[str]
) -> Iterator[Fetch]:
    for (path, file_name), group in groupby(addresses, lambda address: address[:2]):
        with open_hdf5(path, file_name) as hdf5:
            for *_, demo in group:
                yield partial(_fetch, hdf5["data"][demo], keys)


def _fetch(demo: h5py.Group, keys: Mapping[str, Key], name: str) -> Array | Frames:
    key = keys[name]
    array: Any = demo.get(name)
    if not key.per_episode:
        return RowReader(array, key, len(array)).episode(0, len(array))
    value = np.asarray(array[()])[None] if isinstance(array, h5py.Dataset) else _attributes(demo).get(name)
    if value is None:
        raise AbsentValue("is missing")
    return as_text(value.ravel()) if key.is_text else value
