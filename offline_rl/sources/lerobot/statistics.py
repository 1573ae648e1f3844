"""The statistics by which LeRobot normalises a feature."""

from collections.abc import Sequence

import numpy as np

from offline_rl.episodes.spaces import Array

Statistics = dict[str, Array]

_LEVELS = np.arange(256) / 255


def of_numbers(values: Array) -> Statistics:
    rows = values.astype(np.float64).reshape(len(values), *(values.shape[1:] or (1,)))
    moments = {"min": rows.min(axis=0), "max": rows.max(axis=0), "mean": rows.mean(axis=0), "std": rows.std(axis=0)}
    return moments | {"count": np.array([len(rows)])}


def of_images(frames: Array) -> Statistics:
    """Per channel, from 0 to 1, and shaped [3, 1, 1]. A histogram spares a copy of the frames as floats."""
    counts = sum(
        np.array([np.bincount(frame[..., channel].ravel(), minlength=256) for channel in range(3)]) for frame in frames
    )
    shares = counts / np.sum(counts, axis=1, keepdims=True)
    mean = shares @ _LEVELS
    moments = {
        "min": np.where(shares > 0, _LEVELS, 1).min(axis=1),
        "max": np.where(shares > 0, _LEVELS, 0).max(axis=1),
        "mean": mean,
        "std": np.sqrt((shares * (_LEVELS - mean[:, None]) ** 2).sum(axis=1)),
    }
    return {name: values.reshape(3, 1, 1) for name, values in moments.items()} | {"count": np.array([len(frames)])}


def combined(parts: Sequence[Statistics]) -> Statistics:
    stacked = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    counts = stacked["count"][:, 0]
    mean = np.average(stacked["mean"], axis=0, weights=counts)
    variance = np.average(stacked["std"] ** 2 + (stacked["mean"] - mean) ** 2, axis=0, weights=counts)
    extremes = {"min": stacked["min"].min(axis=0), "max": stacked["max"].max(axis=0)}
    return extremes | {"mean": mean, "std": np.sqrt(variance), "count": np.array([counts.sum()])}
