"""Finds logged steps that were trained on by their observations and actions, whatever file they came from."""

import numpy as np
from numpy.typing import NDArray

from offline_rl.episodes.spaces import Array

Hashes = NDArray[np.uint64]
Flags = NDArray[np.bool_]
Places = NDArray[np.intp]

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_MOST_CHANCE, _ABOVE_CHANCE, _OVERLAPPING, _LONGEST_RUN = 0.05, 5, 4, 64
_MOST_COPIES, _SHORTEST_COPY = 3, 4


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
    found, length = np.zeros(len(judged), bool), 1
    while True:
        matches, sources = _matches(judged, earlier, trained[: len(earlier)], length)
        for offset in range(length):
            found[matches + offset] |= trained[sources + offset]
        if length == _LONGEST_RUN or min(len(earlier), len(judged)) <= length:
            return found
        judged, earlier, length = _doubled(judged, length), _doubled(earlier, length), 2 * length


def _matches(judged: Hashes, earlier: Hashes, trained: Flags, length: int) -> tuple[Places, Places]:
    """The places of equal runs in the two, if there are many more than chance would give."""
    order = np.argsort(~trained, kind="stable")
    values, firsts, counts = np.unique(earlier[order], return_index=True, return_counts=True)
    nearest = np.searchsorted(values, judged).clip(max=len(values) - 1)
    occurrences = np.where(values[nearest] == judged, counts[nearest], 0)
    # Good and Turing's estimate of how often new data would hit a value that occurs once.
    chance = 2 * np.count_nonzero(counts == 2) / len(earlier)
    # One coincidence makes several overlapping runs equal.
    expected = _ABOVE_CHANCE * chance * len(judged) + _OVERLAPPING * (length - 1)
    telling = chance <= _MOST_CHANCE and np.count_nonzero(counts == 1) >= len(earlier) / 2
    if not telling or np.count_nonzero(occurrences == 1) <= expected:
        return order[:0], order[:0]
    matches = np.flatnonzero((occurrences > 0) & (occurrences <= _MOST_COPIES))
    return matches, order[firsts[nearest[matches]]]


def copied_episodes(digests: Array, lengths: Array, trained: Flags) -> Flags:
    """Which trajectories of one dataset are copies of ones that were trained on, as after merging overlapping logs.

    Short ones repeat by chance, and so may all of them if any has many copies.
    """
    _, numbers, counts = np.unique(digests, return_inverse=True, return_counts=True)
    long_enough = lengths >= _SHORTEST_COPY
    if counts[numbers][long_enough].max(initial=0) > _MOST_COPIES:
        return np.zeros(len(lengths), bool)
    return np.asarray(long_enough & (np.bincount(numbers, trained) > 0)[numbers])
