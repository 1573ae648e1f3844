"""Finds logged steps that were trained on by their observations and actions, whatever file they came from."""

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_MOST_CHANCE, _ABOVE_CHANCE, _LONGEST_RUN = 0.002, 5, 64


def row_hashes(values: NDArray[np.float32]) -> Hashes:
    """[rows] from [rows, values]."""
    words = (values + np.float32(0)).view(np.uint32).astype(np.uint64)
    words = (words + np.random.default_rng(0).integers(2**64, size=values.shape[1], dtype=np.uint64)) * _MIXER
    return np.asarray(((words ^ (words >> np.uint64(29))) * _MIXER).sum(axis=1))


def _doubled(hashes: Hashes, length: int) -> Hashes:
    """From those of runs of `length` steps, those of runs twice as long."""
    first = hashes[:-length]
    return np.asarray((first ^ (first >> np.uint64(31))) * _MIXER + hashes[length:])


def repeated_steps(judged: Hashes, earlier: Hashes, trained: Flags) -> Flags:
    """Which of the judged steps are those of the `earlier` steps that were `trained` on. Both are in stored order.

    Where single steps repeat by chance, as with categories, runs of steps that are long enough not to are compared.
    """
    found, length, margin = np.zeros(len(judged), bool), 1, True
    while True:
        values, places, counts = np.unique(earlier, return_index=True, return_counts=True)
        # Good and Turing's estimate of how often new data would hit a value that occurs once.
        chance = 2 * np.count_nonzero(counts == 2) / len(earlier)
        if chance <= _MOST_CHANCE and np.count_nonzero(counts == 1) >= len(earlier) / 2:
            if margin:
                break
            margin = True
        else:
            margin = False
        if length == _LONGEST_RUN or min(len(earlier), len(judged)) <= length:
            return found
        judged, earlier, length = _doubled(judged, length), _doubled(earlier, length), 2 * length
    values, places = values[counts == 1], places[counts == 1]
    nearest = np.searchsorted(values, judged).clip(max=len(values) - 1)
    matches = np.flatnonzero(values[nearest] == judged)
    if len(matches) > _ABOVE_CHANCE * chance * len(judged):
        for offset in range(length):
            found[matches + offset] |= trained[places[nearest[matches]] + offset]
    return found
