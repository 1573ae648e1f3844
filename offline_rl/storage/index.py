"""The episode index: one row per agent's trajectory."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.episode import ENDS
from offline_rl.episodes.spaces import Array
from offline_rl.storage.fingerprint import DIGEST_BYTES, trajectory_digests
from offline_rl.storage.manifest import Spread, Statistics


def index_rows(block: EpisodeBlock, file: str) -> pa.Table:
    """For a block that is the whole of one file."""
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
    return pa.table({name: block.labels[name] for name in block.labels.column_names} | columns)


def codes(column: pa.ChunkedArray) -> Array:
    """Numbers a column's distinct values in the order of their first appearance."""
    numbers: Array = pc.dictionary_encode(column.combine_chunks()).indices.to_numpy()
    return numbers


def episode_returns(index: pa.Table) -> Array:
    """Summed over the agents, for the episodes that have rewards."""
    rewarded = index.select(["episode_id", "return"]).drop_null()
    return np.bincount(codes(rewarded["episode_id"]), rewarded["return"].to_numpy())


def statistics(index: pa.Table) -> Statistics:
    numbers = codes(index["episode_id"])
    lengths = np.zeros(numbers.max() + 1, np.int64)
    np.maximum.at(lengths, numbers, index["env_steps"].to_numpy())
    returns = episode_returns(index)
    ends = {end: pc.equal(index["end"], end).to_numpy() for end in ENDS}
    return Statistics(
        episodes=len(lengths),
        steps=int(lengths.sum()),
        agent_steps=int(index["length"].to_numpy().sum()),
        returns=_spread(returns) if len(returns) else None,
        lengths=_spread(lengths),
        ends={end: int(flags.sum()) for end, flags in ends.items()},
        steps_without_successor=int((~ends["terminated"] & ~index["final_observation"].to_numpy()).sum()),
    )


def _spread(values: Array) -> Spread:
    return Spread(
        mean=float(values.mean()),
        std=float(values.std()),
        min=float(values.min()),
        median=float(np.median(values)),
        max=float(values.max()),
    )
