"""Detects that leaving out a policy's training episodes has skewed the returns of those that remain."""

from collections.abc import Iterable, Sequence

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.registry.datasets import open_pinned
from offline_rl.storage.dataset import Dataset

_FILTERS_BY_RESULT = frozenset({"min_return", "max_return", "top", "success"})
_STANDARD_ERRORS = 2


def is_biased(evaluated: Dataset, remaining: Array, overlaps: Sequence[tuple[Dataset, Array]]) -> bool:
    """`overlaps` has each training dataset, with a mask of the rows of `evaluated` that are left out for it.

    Different returns alone show no bias: in a growing log, the old episodes may come from another season.
    """
    overlaps = [(dataset, rows) for dataset, rows in overlaps if rows.any()]
    if not overlaps:
        return False
    filtered = _filtered_by_result([dataset for dataset, _ in overlaps], evaluated)
    by_result, otherwise = np.zeros((2, len(remaining)), bool)
    for dataset, rows in overlaps:
        if dataset.reference in filtered:
            by_result |= rows
        else:
            otherwise |= rows
    returns = evaluated.index["return"].to_numpy()
    rewarded = ~np.isnan(returns)
    return _means_differ(returns[by_result & ~otherwise & rewarded], returns[remaining & rewarded])


def _filtered_by_result(datasets: Iterable[Dataset], evaluated: Dataset) -> set[str]:
    """The references of the versions that derive from a filter on returns or success, which `evaluated` does not."""
    shared = _with_parents([evaluated])
    origins = {
        reference: dataset.manifest.origin
        for reference, dataset in _with_parents(datasets).items()
        if reference not in shared
    }
    found = {reference for reference, origin in origins.items() if _FILTERS_BY_RESULT & {*origin.get("filter", ())}}
    while children := {
        reference
        for reference in origins.keys() - found
        if any(parent["dataset"] in found for parent in origins[reference].get("parents", ()))
    }:
        found |= children
    return found


def _means_differ(first: Array, second: Array) -> bool:
    if not len(first) or not len(second):
        return False
    standard_error = np.concatenate([first, second]).std() * np.sqrt(1 / len(first) + 1 / len(second))
    return bool(abs(first.mean() - second.mean()) > _STANDARD_ERRORS * standard_error)


def _with_parents(datasets: Iterable[Dataset]) -> dict[str, Dataset]:
    """By reference: the datasets, and all that they were made from that still exist."""
    found = {dataset.reference: dataset for dataset in datasets}
    pending = list(found.values())
    while pending:
        for parent in pending.pop().manifest.origin.get("parents", ()):
            if parent["dataset"] in found:
                continue
            try:
                found[parent["dataset"]] = open_pinned(parent["dataset"], parent["fingerprint"])
            except InputError:
                continue
            pending.append(found[parent["dataset"]])
    return found
