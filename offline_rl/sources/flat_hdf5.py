"""HDF5 files with one row per step: D4RL's layout, and that of d3rlpy 1.x."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box

from offline_rl.episodes.block import TERMINATED, TRUNCATED, UNFINISHED, Column, EpisodeBlock, cut_by_size, label_table
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.spaces import AgentSpaces, Array, child_name, shape_of
from offline_rl.episodes.validation import Locate, as_leaf_values, first_row
from offline_rl.errors import InputError
from offline_rl.sources.options import ImportOptions, settle_spaces
from offline_rl.storage.manifest import EnvironmentSpec
from offline_rl.storage.source import FILE_BYTES, Source

_TIMEOUT_FLAGS = {"d4rl": "timeouts", "d3rlpy": "episode_terminals"}
_LOG_PROBABILITIES = "infos/action_log_probs"
_FLAGS = ("terminals", *_TIMEOUT_FLAGS.values())
_CORE = ("observations", "actions", "rewards", "next_observations", *_FLAGS)
_ABOUT_THE_FILE = ("version", "discrete_action", "metadata")


@dataclass(frozen=True)
class _Layout:
    """All that a worker needs in order to read any run of episodes."""

    path: Path
    spaces: AgentSpaces
    columns: dict[str, str]
    """The array that fills each of our columns."""
    has_next_observations: bool


def read_flat_hdf5(path: Path, options: ImportOptions) -> Source:
    with _open(path) as file:
        arrays = _arrays(file, path)
        layout_name = options.format or ("d3rlpy" if "episode_terminals" in arrays else "d4rl")
        rows = _check_arrays(arrays, path, layout_name)
        stops, ends, warnings = _boundaries(arrays, path, _TIMEOUT_FLAGS[layout_name])
        actions = arrays["actions"][()]
        declared = arrays.get("discrete_action")
        discrete = actions.dtype.kind in "biu" if declared is None else bool(declared[()])
        spaces, guesses = settle_spaces(options, _observation_space(arrays["observations"]), actions, discrete)
        columns, skipped = _columns(arrays, rows)
        decoded_bytes = sum(arrays[key].nbytes for key in columns.values())

    if skipped:
        warnings.append(f"These arrays are not numbers with one row per step, and were left out: {', '.join(skipped)}.")
    layout = _Layout(path.resolve(), spaces, columns, "next_observations" in arrays)
    offsets = np.concatenate([[0], stops])
    parts = [
        partial(_read_part, layout, first, offsets[first : stop + 1], ends[first:stop])
        for first, stop in cut_by_size(offsets, FILE_BYTES * rows // decoded_bytes)
    ]
    origin = {"source": str(layout.path), "format": layout_name, "options": options.model_dump(exclude_none=True)}
    environment = None if options.env is None else EnvironmentSpec(id=options.env)
    return Source(parts, decoded_bytes, origin, environment, warnings + guesses)


@contextmanager
def _open(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, RuntimeError, KeyError) as error:
        raise InputError(f"{path} is cut off, damaged or unreadable ({error}). Copy or download it again.") from None


def _arrays(file: h5py.File, path: Path) -> dict[str, h5py.Dataset]:
    """Every array, by path. Those that live in other files are refused: a source must not choose what else is read."""
    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    for name, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            raise InputError(f"{path}: {name!r} is a link to another file. Copy the data into this one.")
    arrays = {name: item for name in links if isinstance(item := file.get(name), h5py.Dataset)}
    for name, array in arrays.items():
        if array.is_virtual or array.external:
            raise InputError(f"{path}: {name!r} is stored in another file. Copy the data into this one.")
    return arrays


def _check_arrays(arrays: dict[str, h5py.Dataset], path: Path, layout_name: str) -> int:
    required = ["observations", "actions"] + ["episode_terminals"] * (layout_name == "d3rlpy")
    if missing := [key for key in required if key not in arrays]:
        raise InputError(
            f"{path} has no {missing[0]!r} array, which the {layout_name} layout needs. "
            f"It holds: {', '.join(list(arrays)[:20]) or 'nothing'}."
        )
    if not arrays.keys() & {"terminals", _TIMEOUT_FLAGS[layout_name]}:
        raise InputError(f"{path} has neither 'terminals' nor 'timeouts', so nothing says where its episodes end.")
    rows = (arrays["observations"].shape or (0,))[0]
    if rows == 0:
        raise InputError(f"{path} holds no steps.")
    for key in (key for key in _CORE if key in arrays):
        array = arrays[key]
        if not _is_per_step(array, rows):
            raise InputError(
                f"{path}: {key!r} must be numbers with {rows:,} rows, one per observation, "
                f"but is {array.dtype} of shape {array.shape}."
            )
        if key in ("rewards", *_FLAGS) and array.size != rows:
            raise InputError(f"{path}: {key!r} must have one number per step, but has shape {array.shape}.")
        if key == "next_observations" and array.shape != arrays["observations"].shape:
            raise InputError(f"{path}: {key!r} has shape {array.shape}, unlike 'observations'.")
    return int(rows)


def _is_per_step(array: h5py.Dataset, rows: int) -> bool:
    return bool(array.dtype.kind in "biuf" and array.shape and array.shape[0] == rows and array.size)


def _flags(arrays: dict[str, h5py.Dataset], key: str, path: Path) -> Array:
    if key not in arrays:
        return np.zeros(len(arrays["observations"]), bool)
    values: Array = arrays[key][()].ravel()
    if (row := first_row((values != 0) & (values != 1))) is not None:
        raise InputError(f"{path}: {key!r} is {values[row]} at row {row}; a flag must be 0 or 1.")
    return values.astype(bool)


def _boundaries(arrays: dict[str, h5py.Dataset], path: Path, timeout_key: str) -> tuple[Array, Array, list[str]]:
    """The row after each episode, how each ended, and warnings."""
    terminals, timeouts = _flags(arrays, "terminals", path), _flags(arrays, timeout_key, path)
    # d3rlpy 1.x marks every end in its own flag, and its files set `terminals` on rows that end nothing.
    flagged = timeouts if timeout_key == "episode_terminals" else terminals | timeouts
    breaks = _breaks(arrays, flagged, path) if "next_observations" in arrays else np.zeros_like(flagged)
    warnings = []
    if breaks.any():
        warnings.append(
            f"At {breaks.sum():,} rows with no end flag (first: row {breaks.argmax()}) the next observation differs "
            "from the following row's observation. An episode ends at each, as unfinished."
        )
    lasts = np.union1d(np.flatnonzero(flagged | breaks), [len(flagged) - 1])
    ends = np.where(terminals[lasts], TERMINATED, np.where(timeouts[lasts], TRUNCATED, UNFINISHED))
    return lasts + 1, ends, warnings


def _breaks(arrays: dict[str, h5py.Dataset], flagged: Array, path: Path) -> Array:
    observations, successors = arrays["observations"], arrays["next_observations"]
    breaks = np.zeros_like(flagged)
    chunk = max(1, FILE_BYTES * len(flagged) // observations.nbytes)
    for start in range(0, len(flagged), chunk):
        stored = successors[start : start + chunk]
        if (row := first_row(~np.isfinite(stored))) is not None:
            raise InputError(f"{path}: 'next_observations' is NaN or infinite at row {start + row}.")
        following = observations[start + 1 : start + chunk + 1]
        differs = stored[: len(following)].astype(following.dtype) != following
        breaks[start : start + len(following)] = differs.any(axis=tuple(range(1, differs.ndim)))
    return breaks & ~flagged


def _observation_space(observations: h5py.Dataset) -> Box:
    shape = observations.shape[1:] or (1,)
    if observations.dtype == np.uint8:
        return Box(0, 255, shape, np.uint8)
    return Box(-np.inf, np.inf, shape, np.float32 if np.can_cast(observations.dtype, np.float32) else np.float64)


def _columns(arrays: dict[str, h5py.Dataset], rows: int) -> tuple[dict[str, str], list[str]]:
    columns = {"obs": "observations", "action": "actions"} | ({"reward": "rewards"} if "rewards" in arrays else {})
    skipped = []
    for key, array in arrays.items():
        head, *rest = key.split("/")
        if key in _CORE or head in _ABOUT_THE_FILE:
            continue
        if not _is_per_step(array, rows):
            skipped.append(key)
        elif key == _LOG_PROBABILITIES and array.size == rows and np.isfinite(array[()]).all():
            columns["action_logp"] = key
        elif head == "infos" and rest:
            name = "info"
            for part in rest:
                name = child_name(name, part)
            columns[name] = key
        else:
            columns[f"extra.{key}"] = key
    return columns, skipped


def _read_part(layout: _Layout, first_episode: int, bounds: Array, ends: Array) -> tuple[EpisodeBlock, Locate]:
    """`bounds` are rows of the source: where each episode starts, and where the last one stops."""
    start, stop, count = int(bounds[0]), int(bounds[-1]), len(ends)
    offsets = bounds - start + np.arange(count + 1)
    step_rows = np.delete(np.arange(offsets[-1]), offsets[1:] - 1)
    leaves = layout.spaces.columns()

    def read(file: h5py.File, name: str, key: str) -> Array:
        values: Array = file[key][start:stop]
        if name in leaves:
            cast = as_leaf_values(name, leaves[name], values, lambda row: f"row {start + row} of {layout.path}")
            return cast.reshape(len(values), *shape_of(leaves[name]))
        if name in ("reward", "action_logp"):
            return values.astype(np.float64).ravel()
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def locate(row: int) -> str:
        return f"row {start + np.searchsorted(step_rows, row, side='right') - 1} of {layout.path}"

    with _open(layout.path) as file:
        values = {name: read(file, name, key) for name, key in layout.columns.items()}
        values["env_step"] = np.arange(start, stop) - np.repeat(bounds[:-1], np.diff(bounds))
        columns = {name: Column.scatter(int(offsets[-1]), step_rows, rows) for name, rows in values.items()}
        if layout.has_next_observations:
            columns["obs"].values[offsets[1:] - 1] = read(file, "obs", "next_observations")[bounds[1:] - start - 1]
            columns["obs"].present[:] = True
    labels = label_table(episode_id=np.arange(count) + first_episode, agent=pa.repeat(SINGLE_AGENT, count))
    return EpisodeBlock(layout.spaces, columns, offsets, ends, labels), locate
