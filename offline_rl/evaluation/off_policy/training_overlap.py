"""Detects leakage: finds logged steps that were trained on by hashing their observations and actions."""

import numpy as np
from numpy.typing import NDArray

from offline_rl.episodes.spaces import Array

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_MAX_COLLISION_RATE = 0.05
_CHANCE_FACTOR = 5
"""Matches count as leakage only at this many times the number expected by chance."""
_TOLERATED_COINCIDENCES = 4
_MAX_RUN_LENGTH = 64
_MAX_COPIES = 3
_MIN_COPY_LENGTH = 4
_MAX_REPEATED_SHARE = 0.1


def row_hashes(values: NDArray[np.float32]) -> Hashes:
    """[rows]: a 64-bit hash of each row of [rows, values]."""
    words = (values + np.float32(0)).view(np.uint32).astype(np.uint64)
    words = (words + np.random.default_rng(0).integers(2**64, size=values.shape[1], dtype=np.uint64)) * _MIXER
    return np.asarray(((words ^ (words >> np.uint64(29))) * _MIXER).sum(axis=1))


def _doubled(hashes: Hashes, length: int) -> Hashes:
    """Combines the hashes of runs of `length` steps into hashes of runs twice as long."""
    first = hashes[:-length]
    return np.asarray((first ^ (first >> np.uint64(31))) * _MIXER + hashes[length:])


def repeated_steps(evaluated: Hashes, earlier: Hashes, trained: Mask) -> Mask:
    """A mask of the `evaluated` steps that repeat an `earlier` step that was `trained` on. Both are in stored order.

    Where single steps collide by chance, as with categories, ever longer runs of steps are compared.
    """
    repeated = np.zeros(len(evaluated), bool)
    length = 1
    while True:
        matches, sources = _matches(evaluated, earlier, trained[: len(earlier)], length)
        for offset in range(length):
            repeated[matches + offset] |= trained[sources + offset]
        if length == _MAX_RUN_LENGTH or min(len(earlier), len(evaluated)) <= length:
            return repeated
        evaluated, earlier = _doubled(evaluated, length), _doubled(earlier, length)
        length *= 2


def repeated_trajectories(repeated: Mask, lengths: Array) -> Mask:
    """[trajectories]: those with more than a few of the `repeated` steps."""
    counts = np.add.reduceat(repeated, np.cumsum(lengths) - lengths, dtype=int)
    return np.asarray(counts > _MAX_REPEATED_SHARE * lengths)


def _matches(evaluated: Hashes, earlier: Hashes, trained: Mask, length: int) -> tuple[Indices, Indices]:
    """The indices of equal runs in the two arrays. Empty unless there are many more than chance would give."""
    order = np.argsort(~trained, kind="stable")
    values, first_indices, counts = np.unique(earlier[order], return_index=True, return_counts=True)
    nearest = np.searchsorted(values, evaluated).clip(max=len(values) - 1)
    occurrences = np.where(values[nearest] == evaluated, counts[nearest], 0)
    # The Good-Turing estimate of how often new data would hit a value that occurs once.
    collision_rate = 2 * np.count_nonzero(counts == 2) / len(earlier)
    # One coincidence makes several overlapping runs equal.
    expected = _CHANCE_FACTOR * collision_rate * len(evaluated) + _TOLERATED_COINCIDENCES * (length - 1)
    distinctive = collision_rate <= _MAX_COLLISION_RATE and np.count_nonzero(counts == 1) >= len(earlier) / 2
    if not distinctive or np.count_nonzero(occurrences == 1) <= expected:
        return order[:0], order[:0]
    matches = np.flatnonzero((occurrences > 0) & (occurrences <= _MAX_COPIES))
    return matches, order[first_indices[nearest[matches]]]


def copied_episodes(digests: Array, lengths: Array, trained: Mask) -> Mask:
    """A mask of one dataset's trajectories that duplicate a trained one, as after merging overlapping logs.

    Short trajectories repeat by chance, so they are ignored. So are all, if any long one has many copies.
    """
    _, digest_codes, counts = np.unique(digests, return_inverse=True, return_counts=True)
    long_enough = lengths >= _MIN_COPY_LENGTH
    if counts[digest_codes][long_enough].max(initial=0) > _MAX_COPIES:
        return np.zeros(len(lengths), bool)
    return np.asarray(long_enough & (np.bincount(digest_codes, trained) > 0)[digest_codes])
