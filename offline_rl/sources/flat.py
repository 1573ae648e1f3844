"""Arrays with one row per step: D4RL's layout and that of d3rlpy 1.x, in an HDF5 file or in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.episodes.block import Column, EpisodeBlock, cut_by_size, label_table
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.spaces import AgentSpaces, Array, Space, child_name, shape_of
from offline_rl.episodes.validation import as_leaf_values, first_row
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.boundaries import DIFFERENT_SUCCESSOR, end_kinds, flagged_ends
from offline_rl.sources.hdf5 import open_hdf5
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.screening import screen_arrays
from offline_rl.sources.spaces import action_leaf, observation_leaf, settle_spaces
from offline_rl.sources.spellings import FLAGS, end_flags, read_flags, with_usual_names
from offline_rl.storage.notes import Notes
from offline_rl.storage.source import FILE_BYTES, Content, Source

Arrays = Mapping[str, Any]
"""NumPy arrays or HDF5 datasets, by name."""

_LOG_PROBABILITIES, _SUCCESSORS = "infos/action_log_probs", "next_observations"
_CORE = ("observations", "actions", "rewards", _SUCCESSORS, *FLAGS)
_SCREENED = {"observations": "obs", _SUCCESSORS: "obs", "actions": "action", "rewards": "reward"}
_ABOUT_THE_FILE = ("version", "discrete_action", "metadata", "episode_returns")


@dataclass(frozen=True)
class _Layout:
    """All that a worker needs in order to read any run of episodes."""

    name: str
    spaces: AgentSpaces
    columns: dict[str, str]
    """The array that fills each of our columns."""


def read_flat(
    arrays: Arrays, name: str, options: ImportOptions, *, path: Path | None = None, action_space: Space | None = None
) -> Source:
    """With `path`, the arrays are those of that HDF5 file, and each part reads its own rows from it."""
    arrays = with_usual_names(arrays)
    is_d3rlpy = options.format == "d3rlpy" or (options.format != "d4rl" and "episode_terminals" in arrays)
    if is_d3rlpy:
        options.refuse_all_but(["placeholders"], "d3rlpy's files")
    else:
        options.refuse_all_but(["boundaries", "placeholders"], "arrays of steps")
    rows = _check_arrays(arrays, name, is_d3rlpy)
    stops, ends, warnings = _boundaries(arrays, name, is_d3rlpy, options)
    screened = [(column, key, arrays[key]) for key, column in _SCREENED.items() if key in arrays]
    warnings += screen_arrays(screened, name, options)
    actions, observations = arrays["actions"][()], arrays["observations"]
    discrete = bool(arrays["discrete_action"][()]) if "discrete_action" in arrays else actions.dtype.kind in "biu"
    declared = action_space is not None and action_space.shape == actions.shape[1:]
    action = action_space if action_space is not None and declared else action_leaf(actions, discrete)
    found = AgentSpaces(observation_leaf(observations.dtype, observations.shape[1:]), action)
    spaces, guesses = settle_spaces(options, found, declared=declared)
    columns, skipped = _columns(arrays, rows)
    if extras := [key for column, key in columns.items() if column.startswith("extra.")]:
        warnings.append(f"These arrays have no role, and are kept as extra columns: {listing(extras)}.")
    if "rewards" not in arrays:
        warnings.append("There is no 'rewards' array, so the data can only be cloned.")
    if skipped:
        warnings.append(f"These arrays are not numbers with one row per step, and were left out: {listing(skipped)}.")

    layout, offsets, parts = _Layout(name, spaces, columns), np.concatenate([[0], stops]), []
    keys = [*columns.values(), *([_SUCCESSORS] if _SUCCESSORS in arrays else [])]
    decoded_bytes = sum(arrays[key].nbytes for key in columns.values())
    for first, stop in cut_by_size(offsets, FILE_BYTES * rows // decoded_bytes):
        own = slice(int(offsets[first]), int(offsets[stop]))
        fetch = (
            partial(_fetch, path, {key: arrays[key].name for key in keys}, own)
            if path
            else partial(dict, {key: arrays[key][own] for key in keys})
        )
        parts.append(partial(_read_part, layout, fetch, first, offsets[first : stop + 1], ends[first:stop]))
    origin = {"format": "d3rlpy" if is_d3rlpy else "d4rl"}
    one_flag = arrays.keys().isdisjoint({"terminals", "timeouts", "episode_terminals"})
    return Source(
        parts, decoded_bytes, origin, warnings=warnings + guesses, one_end_flag=one_flag, spaces={SINGLE_AGENT: spaces}
    )


def _fetch(path: Path, keys: dict[str, str], rows: slice) -> dict[str, Array]:
    with open_hdf5(path) as file:
        return {key: file[stored][rows] for key, stored in keys.items()}


def _check_arrays(arrays: Arrays, name: str, is_d3rlpy: bool) -> int:
    if missing := [key for key in ["observations", "actions"] + ["episode_terminals"] * is_d3rlpy if key not in arrays]:
        raise InputError(
            f"{name} has no {missing[0]!r} array, which the {'d3rlpy' if is_d3rlpy else 'd4rl'} layout needs. "
            f"It holds: {listing(list(arrays), 20) or 'nothing'}."
        )
    if not is_d3rlpy and not arrays.keys() & {*FLAGS[:-1], _SUCCESSORS}:
        raise InputError(f"{name} has neither 'terminals' nor 'timeouts', so nothing says where its episodes end.")
    rows = (arrays["observations"].shape or (0,))[0]
    if rows == 0:
        raise InputError(f"{name} holds no steps.")
    for key in (key for key in _CORE if key in arrays):
        array = arrays[key]
        if not _is_per_step(array, rows):
            raise InputError(
                f"{name}: {key!r} must be numbers with {rows:,} rows, one per observation, "
                f"but is {array.dtype} of shape {array.shape}."
            )
        if key in ("rewards", *FLAGS) and array.size != rows:
            raise InputError(f"{name}: {key!r} must have one number per step, but has shape {array.shape}.")
        if key == _SUCCESSORS and array.shape != arrays["observations"].shape:
            raise InputError(f"{name}: {key!r} has shape {array.shape}, unlike 'observations'.")
    return int(rows)


def _is_per_step(array: Any, rows: int) -> bool:
    return bool(array.dtype.kind in "biuf" and array.shape and array.shape[0] == rows and array.size)


def _boundaries(arrays: Arrays, name: str, is_d3rlpy: bool, options: ImportOptions) -> tuple[Array, Array, list[str]]:
    """The row after each episode, how each ended, and warnings."""
    terminals, timeouts = end_flags(arrays, name)
    if is_d3rlpy:
        timeouts = read_flags(arrays, "episode_terminals", name)
    notes, locate, continues = Notes(), "row {}".format, np.arange(len(terminals)) < len(terminals) - 1
    # d3rlpy 1.x marks every end in its own flag, and its files set `terminals` on rows that end nothing.
    flagged = flagged_ends(
        terminals, timeouts, continues, "timeouts" if is_d3rlpy else options.boundaries, notes, locate
    )
    breaks = _breaks(arrays, flagged, name) if _SUCCESSORS in arrays else np.zeros_like(flagged)
    notes.add_rows(DIFFERENT_SUCCESSOR, breaks, locate)
    lasts = np.flatnonzero(flagged | breaks | ~continues)
    return lasts + 1, end_kinds(terminals[lasts], timeouts[lasts]), notes.warnings()


def _breaks(arrays: Arrays, flagged: Array, name: str) -> Array:
    observations, successors = arrays["observations"], arrays[_SUCCESSORS]
    breaks = np.zeros_like(flagged)
    chunk = max(1, FILE_BYTES * len(flagged) // observations.nbytes)
    for start in range(0, len(flagged), chunk):
        stored = successors[start : start + chunk]
        if (row := first_row(~np.isfinite(stored))) is not None:
            raise InputError(f"{name}: {_SUCCESSORS!r} is NaN or infinite at row {start + row}.")
        following = observations[start + 1 : start + chunk + 1]
        differs = stored[: len(following)].astype(following.dtype) != following
        breaks[start : start + len(following)] = differs.any(axis=tuple(range(1, differs.ndim)))
    return breaks & ~flagged


def _columns(arrays: Arrays, rows: int) -> tuple[dict[str, str], list[str]]:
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
            columns[reduce(child_name, rest, "info")] = key
        else:
            columns[f"extra.{key}"] = key
    return columns, skipped


def _read_part(
    layout: _Layout, fetch: Callable[[], dict[str, Array]], first_episode: int, bounds: Array, ends: Array
) -> Content:
    """`bounds` are rows of the source: where each episode starts, and where the last one stops."""
    start, stop, count = int(bounds[0]), int(bounds[-1]), len(ends)
    offsets = bounds - start + np.arange(count + 1)
    step_rows = np.delete(np.arange(offsets[-1]), offsets[1:] - 1)
    leaves, arrays = layout.spaces.columns(), fetch()

    def convert(name: str, values: Array) -> Array:
        if name in leaves:
            cast = as_leaf_values(name, leaves[name], values, lambda row: f"row {start + row} of {layout.name}")
            return cast.reshape(len(values), *shape_of(leaves[name]))
        if name in ("reward", "action_logp"):
            return values.astype(np.float64).ravel()
        return values.astype(values.dtype.newbyteorder("="), copy=False)

    def locate(row: int) -> str:
        return f"row {start + np.searchsorted(step_rows, row, side='right') - 1} of {layout.name}"

    values = {name: convert(name, arrays[key]) for name, key in layout.columns.items()}
    values["env_step"] = np.arange(start, stop) - np.repeat(bounds[:-1], np.diff(bounds))
    columns = {name: Column.scatter(int(offsets[-1]), step_rows, rows) for name, rows in values.items()}
    if _SUCCESSORS in arrays:
        columns["obs"].values[offsets[1:] - 1] = convert("obs", arrays[_SUCCESSORS])[bounds[1:] - start - 1]
        columns["obs"].present[:] = True
    labels = label_table(episode_id=np.arange(count) + first_episode, agent=pa.repeat(SINGLE_AGENT, count))
    return Content([(EpisodeBlock(layout.spaces, columns, offsets, ends, labels), locate)])
