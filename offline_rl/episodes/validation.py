"""Validates episodes' values against their spaces, with errors that say where a bad value is."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.outcomes import OUTCOME_PREFIX
from offline_rl.episodes.spaces import Array, Leaf, categories, leaves
from offline_rl.errors import InputError

Locate = Callable[[int], str]
"""Says where a block's row came from, in the user's terms."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_leaf_values(name: str, leaf: Leaf, values: Any, locate: Locate = "row {}".format) -> Array:
    """Casts rows of values to the leaf's stored dtype. A cast to an integer type must change no value."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} must be an array of numbers, but its parts differ in shape.") from None
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise InputError(f"{name} must be an array of numbers, got {array.dtype} of shape {array.shape}.")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(stored_dtype(leaf), copy=False)
    if cast.dtype.kind != "f" and cast is not array and (row := first_row(cast != array)) is not None:
        raise InputError(f"{name} is {array[row]} at {locate(row)}, which {leaf} cannot hold.")
    return cast


def finite_numbers(value: Any, shape: tuple[int, ...], description: str) -> Array:
    try:
        array = np.asarray(value, np.float32).reshape(shape)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not np.isfinite(array).all():
        raise InputError(f"{description} is {value!r}, but a connector piece needs finite numbers of shape {shape}.")
    return array


def stored_dtype(leaf: Leaf) -> np.dtype[Any]:
    """The manifest records a dtype only for a Box. Discrete spaces use Gymnasium's default."""
    if isinstance(leaf, Box):
        return np.dtype(leaf.dtype)
    return np.dtype(np.int8 if isinstance(leaf, MultiBinary) else np.int64)


def any_in_row(flags: Array) -> Array:
    return np.asarray(flags.any(axis=tuple(range(1, flags.ndim))))


def first_row(flags: Array) -> int | None:
    """The first row in which any flag is set."""
    return int(any_in_row(flags).argmax()) if flags.any() else None


def locate_by_episode(block: EpisodeBlock) -> Locate:
    """A `Locate` that describes a row by its step and episode id."""
    return lambda row: f"step {block.step[row]} of episode {block.labels['episode_id'][int(block.trajectory[row])]}"


def validate(block: EpisodeBlock, locate: Locate) -> None:
    space_columns = block.spaces.columns()
    for name, column in block.columns.items():
        values = column.values
        leaf = space_columns.get(name)
        is_outcome = name.startswith(OUTCOME_PREFIX)
        if is_outcome and (values.ndim > 1 or (column.present != block.columns["env_step"].present).any()):
            raise InputError(f"{name} is an outcome, so every step of every episode needs one number for it.")
        # Learners work in float32, where a larger number is infinite too.
        must_be_finite = leaf is not None or is_outcome or name in ("reward", "action_logp")
        is_checked = must_be_finite and values.dtype.kind == "f"
        if is_checked and (row := first_row(~(np.abs(values) <= np.float64(_FLOAT32_MAX)))) is not None:
            problem = "NaN" if np.isnan(values[row]).any() else "infinite"
            raise InputError(f"{name} is {problem} at {locate(row)}. Mend or remove that step, then try again.")
        if leaf is not None and not isinstance(leaf, Box):
            counts, starts = categories(leaf)
            flat = values.reshape(block.rows, -1) - starts
            if (row := first_row(((flat < 0) | (flat >= counts)) & column.present[:, None])) is not None:
                raise InputError(f"{name} is {values[row]} at {locate(row)}, which is outside {leaf}.")
    if "action_mask" in block.columns:
        masks = block.columns["action_mask"]
        allowed = np.take_along_axis(masks.values, mask_positions(block), axis=1)
        has_mask_and_action = masks.present & block.columns["env_step"].present
        if (row := first_row(~allowed & has_mask_and_action[:, None])) is not None:
            raise InputError(f"The action at {locate(row)} is one that its action mask forbids.")


def mask_positions(block: EpisodeBlock) -> Array:
    """The index of each recorded discrete choice in the action mask, as [rows, discrete elements]."""
    positions = [np.zeros((block.rows, 0), np.int64)]
    offset = 0
    for name, leaf in leaves(block.spaces.action, "action").items():
        if not isinstance(leaf, Box):
            counts, starts = categories(leaf)
            choices = np.clip(block.columns[name].values.reshape(block.rows, -1) - starts, 0, counts - 1)
            positions.append(choices + offset + np.cumsum(counts) - counts)
            offset += int(counts.sum())
    return np.concatenate(positions, axis=1)


def tensor_dtype(leaf: Leaf) -> np.dtype[Any]:
    """The type in which a leaf reaches the connectors. torch has few operations on wide unsigned integers."""
    dtype = stored_dtype(leaf)
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype
