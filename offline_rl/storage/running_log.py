"""Recognises a running log: one of a plant that never stops, whose episodes are only periods cut from it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.spaces import Array
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes

_MOST_TERMINATED = 0.1
_SLACK_IN_STEPS = 1.5


def is_running_log(dataset: Dataset, presumed: bool = False) -> bool:
    """Few episodes terminate, and it is `presumed`, or the import cut them by time, or most begin as another ends."""
    index, options = dataset.index, dataset.manifest.origin.get("options") or {}
    if pc.equal(index["end"], "terminated").to_numpy().mean() > _MOST_TERMINATED:
        return False
    # A part or a merger of running logs may have lost the signs of one.
    if presumed or dataset.manifest.origin.get("running"):
        return True
    if options.get("episode_every") == "file":
        return False
    if options.get("episode_every") not in (None, "row") or options.get("max_gap") is not None:
        return True
    if index["start_time"].null_count or index["end_time"].null_count:
        return False
    lengths = index["length"].to_numpy()
    if "episode" not in (options.get("columns") or ["episode"]) and len(set(plants(index))) == len(index):
        # Nothing but the plant divides the rows, so each has one unbroken stretch.
        return bool(np.median(lengths) > 1)
    starts, ends = (index[name].cast(pa.int64()).to_numpy() for name in ("start_time", "end_time"))
    order = in_time_order(index)
    before, after = order[:-1], order[1:]
    pause, step = starts[after] - ends[before], ((ends - starts) / np.maximum(lengths - 1, 1))[before]
    follows = (plants(index)[before] == plants(index)[after]) & (pause >= 0) & (pause < _SLACK_IN_STEPS * step)
    return bool(follows.sum() >= len(index) / 2)


def plants(index: pa.Table) -> Array:
    """A number for each row's group."""
    return codes(index["group"].cast(pa.string()).fill_null(""))


def in_time_order(index: pa.Table) -> Array:
    """The rows of an index, by group and then by time."""
    return np.lexsort((index["start_time"].cast(pa.int64()).fill_null(0).to_numpy(), plants(index)))
