"""The episode index: one row per agent's trajectory."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.block import LABELS, EpisodeBlock
from offline_rl.episodes.episode import ENDS
from offline_rl.episodes.spaces import Array
from offline_rl.storage.columns import from_binary, to_binary
from offline_rl.storage.fingerprint import DIGEST_BYTES, trajectory_digests
from offline_rl.storage.manifest import Statistics, SummaryStatistics

INDEX_SCHEMA = pa.schema(
    [
        *LABELS,
        ("length", pa.int64()),
        ("env_steps", pa.int64()),
        ("return", pa.float64()),
        ("end", pa.string()),
        ("final_observation", pa.bool_()),
        ("file", pa.string()),
        ("row", pa.int64()),
        ("digest", pa.binary(DIGEST_BYTES)),
    ]
)


def index_rows(block: EpisodeBlock, file: str) -> pa.Table:
    """The index rows for a block that is stored as the whole of `file`."""
    columns = {
        "length": block.lengths,
        "env_steps": block.columns["env_step"].values[block.closing_rows - 1] + 1,
        "return": pa.array(block.returns(), from_pandas=True),
        "end": pa.array(ENDS).take(block.ends),
        "final_observation": block.observed[block.closing_rows],
        "file": pa.repeat(file, len(block)),
        "row": block.offsets[:-1],
        "digest": pa.array(trajectory_digests(block), pa.binary(DIGEST_BYTES)),
    }
    return pa.table({name: block.labels[name] for name in LABELS.names} | columns, INDEX_SCHEMA)


def codes(column: pa.ChunkedArray) -> Array:
    """An integer code for each row. Distinct values are numbered in the order of their first appearance."""
    indices: Array = pc.dictionary_encode(column.combine_chunks()).indices.to_numpy()
    return indices


def episode_digests(index: pa.Table) -> Array:
    """One digest per episode, as [episodes, 4] in the order of `codes`: the sum of its agents' digests.

    Summing makes the order of the agents irrelevant.
    """
    episode_codes = codes(index["episode_id"])
    sums = np.zeros((episode_codes.max() + 1, DIGEST_BYTES // 8), "<u8")
    np.add.at(sums, episode_codes, from_binary(index["digest"].combine_chunks(), sums.dtype, sums.shape[1:]))
    return sums


def content_hash(index: pa.Table) -> str:
    """A hash of the episodes' steps, groups, times and tags, but not of their ids."""
    digests = episode_digests(index)[codes(index["episode_id"])]
    order = np.lexsort(digests.T)
    digest = hashlib.sha256(digests[order].tobytes())
    for name in ("group", "start_time", "end_time", "tags"):
        if index[name].null_count < len(index):
            digest.update("\0".join(index[name].cast(pa.string()).fill_null("").take(order).to_pylist()).encode())
    return digest.hexdigest()


def repeated_episodes(index: pa.Table) -> Array:
    """Per trajectory, whether its episode duplicates an earlier one.

    One-step episodes never count, since they repeat by chance.
    """
    content_codes = codes(pa.chunked_array([to_binary(episode_digests(index))]))
    repeats = np.concatenate([[False], content_codes[1:] <= np.maximum.accumulate(content_codes)[:-1]])
    episode_codes = codes(index["episode_id"])
    is_multi_step = np.bincount(episode_codes, index["env_steps"].to_numpy() > 1) > 0
    return np.asarray(repeats & is_multi_step)[episode_codes]


def episode_returns(index: pa.Table) -> Array:
    """The return of each episode that has rewards, summed over its agents."""
    rewarded = index.select(["episode_id", "return"]).drop_null()
    return np.bincount(codes(rewarded["episode_id"]), rewarded["return"].to_numpy())


def episode_table(index: pa.Table) -> pa.Table:
    """One row per episode, in the order of `codes`, aggregated over its agents."""
    aggregations = [
        ("return", "sum"),
        ("env_steps", "max"),
        ("start_time", "min"),
        ("repeated", "any"),
        ("number", "min"),
    ]
    rows = index.append_column("repeated", pa.array(repeated_episodes(index)))
    rows = rows.append_column("number", pa.array(codes(index["episode_id"])))
    grouped = rows.group_by("episode_id").aggregate(aggregations)
    names = {f"{column}_{function}": "length" if column == "env_steps" else column for column, function in aggregations}
    return grouped.rename_columns(names).sort_by("number")


def statistics(index: pa.Table) -> Statistics:
    episode_codes = codes(index["episode_id"])
    lengths = np.zeros(episode_codes.max() + 1, np.int64)
    np.maximum.at(lengths, episode_codes, index["env_steps"].to_numpy())
    returns = episode_returns(index)
    ends = {end: pc.equal(index["end"], end).to_numpy() for end in ENDS}
    return Statistics(
        episodes=len(lengths),
        steps=int(lengths.sum()),
        agent_steps=int(index["length"].to_numpy().sum()),
        returns=_summarise(returns) if len(returns) else None,
        lengths=_summarise(lengths),
        ends={end: int(flags.sum()) for end, flags in ends.items()},
        steps_without_successor=int((~ends["terminated"] & ~index["final_observation"].to_numpy()).sum()),
    )


def _summarise(values: Array) -> SummaryStatistics:
    return SummaryStatistics(
        mean=float(values.mean()),
        std=float(values.std()),
        min=float(values.min()),
        median=float(np.median(values)),
        max=float(values.max()),
    )
