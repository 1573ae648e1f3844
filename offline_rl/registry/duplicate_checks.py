"""Refuses imports and appends whose files duplicate or overlap each other or the stored episodes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.errors import InputError
from offline_rl.storage.index import codes

_MAX_TOLERATED_REPEATS = 20


def refuse_repeated_rows(index: pa.Table, stored_count: int) -> None:
    """Refuses overlapping exports, which would put the same rows on both sides of a holdout.

    For episodes whose ids start with their file's name. The first `stored_count` rows of `index` are the parent's.
    """
    files = pc.replace_substring_regex(index["episode_id"], r":[^:]*$|^[^:]*$", "")
    is_new = np.arange(len(index)) >= stored_count
    # A file's stored episodes and its new ones count as two sources.
    sources = 2 * codes(files).astype(np.int64) + is_new
    if not len(sources) or sources.min() == sources.max():
        return
    times = codes(index["start_time"].cast(pa.int64()).fill_null(0)).astype(np.int64)
    _, first_rows, content_codes = np.unique(
        times * len(index) + codes(index["digest"]), return_index=True, return_inverse=True
    )
    first_in_source = np.zeros(len(index), bool)
    first_in_source[np.unique(sources * len(index) + content_codes, return_index=True)[1]] = True
    # If a file repeats its own rows, as low-cardinality data does, repeats between files prove nothing.
    repeats_within = np.bincount(sources, ~first_in_source)
    sizes = np.bincount(sources).astype(float)
    # Rare coincidences add up too, as each new row is compared with ever more stored ones.
    chance_per_pair = (repeats_within.sum() + 1) / max((sizes * (sizes - 1) / 2).sum(), 1)
    chance_allowance = 10 * repeats_within + 3 * chance_per_pair * sizes * (len(index) - sizes)
    seen_elsewhere = first_in_source & (sources[first_rows[content_codes]] != sources) & is_new
    repeats_across = np.bincount(sources, seen_elsewhere)
    suspects = repeats_across > _MAX_TOLERATED_REPEATS + chance_allowance
    if suspects.any():
        row = int((seen_elsewhere & (sources == suspects.argmax())).argmax())
        raise InputError(
            f"{int(repeats_across[sources[row]]):,} episodes of one file repeat earlier ones exactly, as "
            f"{index['episode_id'][row]} does {index['episode_id'][int(first_rows[content_codes[row]])]}. "
            "The exports overlap: remove those rows, or import only the file that holds them all."
        )


def refuse_overlaps(index: pa.Table, stored_count: int) -> None:
    """Refuses new episodes of a running log that overlap in time with another of the same group and agent.

    The first `stored_count` rows of `index` are the parent's.
    """
    timelines = codes(pc.binary_join_element_wise(index["group"].fill_null(""), index["agent"], "\0"))
    starts, stops = (index[name].cast(pa.int64()).fill_null(0).to_numpy() for name in ("start_time", "end_time"))
    order = np.lexsort([starts, timelines])
    before, after = order[:-1], order[1:]
    clashes = (
        (timelines[before] == timelines[after])
        & (starts[after] <= stops[before])
        & ((before >= stored_count) | (after >= stored_count))
    )
    if clashes.any():
        stored, new = (index["episode_id"][int(row)] for row in sorted([before[clashes][0], after[clashes][0]]))
        raise InputError(
            f"The new episode {new} overlaps in time with {stored}. Remove the rows that are stored already."
        )
