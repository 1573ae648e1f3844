"""A hash of a dataset's content that ignores order, file boundaries and ids."""

import hashlib
import json
from typing import Any

import numpy as np

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.spaces import Array

DIGEST_BYTES = 32


def trajectory_digests(block: EpisodeBlock) -> list[bytes]:
    """SHA-256 of each trajectory's agent, end, and the columns in which it has any value."""
    agents = block.labels["agent"].to_pylist()
    hashers = [
        hashlib.sha256(f"{agent}\0{end}\0".encode()) for agent, end in zip(agents, block.ends.tolist(), strict=True)
    ]
    bounds = block.offsets.tolist()
    for name, column in sorted(block.columns.items()):
        dtype, shape = column.kind
        header = json.dumps([name, dtype, shape]).encode()
        values, present = np.ascontiguousarray(column.values), np.ascontiguousarray(column.present)
        for trajectory in np.flatnonzero(np.logical_or.reduceat(present, block.offsets[:-1])).tolist():
            rows = slice(bounds[trajectory], bounds[trajectory + 1])
            hashers[trajectory].update(header + present[rows].tobytes())
            hashers[trajectory].update(
                json.dumps(values[rows].tolist()).encode() if dtype == "object" else values[rows].data
            )
    return [hasher.digest() for hasher in hashers]


def fingerprint(spaces: dict[str, Any], episode_digests: Array) -> str:
    """Hashes the spaces, which are keyed by agent, and the sorted digests. The source's column names are left out."""
    unnamed = {agent: {key: value for key, value in pair.items() if key != "columns"} for agent, pair in spaces.items()}
    ordered = episode_digests[np.lexsort(episode_digests.T)]
    return hashlib.sha256(json.dumps(unnamed, sort_keys=True).encode() + ordered.tobytes()).hexdigest()
