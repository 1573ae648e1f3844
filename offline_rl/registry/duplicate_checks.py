"""Refuses files and appends that hold what another holds already."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.errors import InputError
from offline_rl.storage.index import codes

_FEW_REPEATS = 20


def refuse_repeated_rows(index: pa.Table, earlier: int) -> None:
    """For episodes that are named by their file. Exports that overlap would put a row on both sides of a holdout."""
    files = pc.replace_substring_regex(index["episode_id"], r":[^:]*$|^[^:]*$", "")
    sources = 2 * codes(files).astype(np.int64) + (np.arange(len(index)) >= earlier)
    if not len(sources) or sources.min() == sources.max():
        return
    times = codes(index["start_time"].cast(pa.int64()).fill_null(0)).astype(np.int64)
    _, firsts, content = np.unique(times * len(index) + codes(index["digest"]), True, True)
    first_in_source = np.zeros(len(index), bool)
    first_in_source[np.unique(sources * len(index) + content, True)[1]] = True
    # Where a file repeats its own rows, as one of a few categories does, repeats between files prove nothing.
    within, sizes = np.bincount(sources, ~first_in_source), np.bincount(sources).astype(float)
    # Rare coincidences add up too, as each new row is compared with ever more stored ones.
    chance_per_pair = (within.sum() + 1) / max((sizes * (sizes - 1) / 2).sum(), 1)
    by_chance = 10 * within + 3 * chance_per_pair * sizes * (len(index) - sizes)
    elsewhere = first_in_source & (sources[firsts[content]] != sources) & (np.arange(len(index)) >= earlier)
    counts = np.bincount(sources, elsewhere)
    if (suspects := counts > _FEW_REPEATS + by_chance).any():
        row = int((elsewhere & (sources == suspects.argmax())).argmax())
        raise InputError(
            f"{int(counts[sources[row]]):,} episodes of one file repeat earlier ones exactly, as "
            f"{index['episode_id'][row]} does {index['episode_id'][int(firsts[content[row]])]}. "
            "The exports overlap: remove those rows, or import only the file that holds them all."
        )


def refuse_overlaps(index: pa.Table, earlier: int) -> None:
    """A group of a running log is in one state at a time. The first `earlier` rows are the parent's."""
    owners = codes(pc.binary_join_element_wise(index["group"].fill_null(""), index["agent"], "\0"))
    starts, stops = (index[name].cast(pa.int64()).fill_null(0).to_numpy() for name in ("start_time", "end_time"))
    order = np.lexsort([starts, owners])
    before, after = order[:-1], order[1:]
    clashes = (
        (owners[before] == owners[after])
        & (starts[after] <= stops[before])
        & ((before >= earlier) | (after >= earlier))
    )
    if clashes.any():
        stored, new = (index["episode_id"][int(at)] for at in sorted([before[clashes][0], after[clashes][0]]))
        raise InputError(
            f"The new episode {new} overlaps in time with {stored}. Remove the rows that are stored already."
        )
