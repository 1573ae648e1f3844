"""Recognises a running log: a log of a continuing task, whose episodes are only periods cut from it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.spaces import Array
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes

_MAX_TERMINATED_FRACTION = 0.1
_MAX_GAP_IN_STEPS = 1.5


def is_running_log(dataset: Dataset, presumed: bool = False) -> bool:
    """Whether few episodes terminate, and there is a sign of a continuing task.

    The signs: the caller has `presumed` so, the import cut the episodes by time, or most begin as another ends.
    """
    index = dataset.index
    options = dataset.manifest.origin.get("options") or {}
    if pc.equal(index["end"], "terminated").to_numpy().mean() > _MAX_TERMINATED_FRACTION:
        return False
    # A subset or a merge of running logs may have lost the signs below, so its origin records the fact.
    if presumed or dataset.manifest.origin.get("running"):
        return True
    if options.get("episode_every") == "file":
        return False
    if options.get("episode_every") not in (None, "row") or options.get("max_gap") is not None:
        return True
    if index["start_time"].null_count or index["end_time"].null_count:
        return False
    lengths = index["length"].to_numpy()
    columns = options.get("columns")
    if columns and "episode" not in columns and len(set(group_codes(index))) == len(index):
        # Only the group divides the rows, so each group is one unbroken episode.
        return bool(np.median(lengths) > 1)
    starts, ends = (index[name].cast(pa.int64()).to_numpy() for name in ("start_time", "end_time"))
    order = in_time_order(index)
    before, after = order[:-1], order[1:]
    gap = starts[after] - ends[before]
    step_duration = ((ends - starts) / np.maximum(lengths - 1, 1))[before]
    groups = group_codes(index)
    follows = (groups[before] == groups[after]) & (gap >= 0) & (gap < _MAX_GAP_IN_STEPS * step_duration)
    return bool(follows.sum() >= len(index) / 2)


def group_codes(index: pa.Table) -> Array:
    """An integer code for each row's group."""
    return codes(index["group"].cast(pa.string()).fill_null(""))


def in_time_order(index: pa.Table) -> Array:
    """The indices that sort an episode index by group, and then by start time."""
    return np.lexsort((index["start_time"].cast(pa.int64()).fill_null(0).to_numpy(), group_codes(index)))
