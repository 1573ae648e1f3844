"""Tells time limits from terminals, where a source has one flag for both."""

from functools import partial

import numpy as np
import pyarrow as pa

from offline_rl.distributed.engine import TaskRunner
from offline_rl.episodes.block import TERMINATED
from offline_rl.storage.quality_checks import likely_time_limit
from offline_rl.storage.source_interface import Source, SourcePart

_OUTCOME_FACTOR = 3
"""A final change of reward this many times the usual one suggests that the episode ended in an outcome."""
_ENDINGS = pa.schema(
    {"length": pa.int64(), "terminated": pa.bool_(), "last_change": pa.float64(), "mean_change": pa.float64()}
)


def find_time_limit(source: Source, runner: TaskRunner) -> int | None:
    """Returns the episode length that looks like a time limit, if there is one.

    Returns None if the longest episodes end in an outcome, as a course of treatment does: those are real terminals.
    """
    parts = source.reward_parts or source.parts
    tables = runner.run([partial(_endings, part) for part in parts], source.bytes_for_engine)
    table = pa.concat_tables([_ENDINGS.empty_table(), *tables])
    lengths, terminated, last_change, mean_change = (table[name].to_numpy() for name in _ENDINGS.names)
    if not len(lengths) or (limit := likely_time_limit(lengths, terminated)) is None:
        return None
    at_limit = terminated & (lengths == limit)
    return None if last_change[at_limit].mean() > _OUTCOME_FACTOR * mean_change[at_limit].mean() else limit


def _endings(part: SourcePart) -> pa.Table:
    """For each trajectory, how much the reward changes at its last step, and on average at those before."""
    tables = [_ENDINGS.empty_table()]
    for block, _ in part().blocks:
        rewards = block.columns["reward"].values if "reward" in block.columns else np.zeros(block.rows)
        changes = np.abs(np.diff(rewards, prepend=0)) * ((block.step > 0) & block.columns["env_step"].present)
        last_change = changes[block.offsets[1:] - 2]
        mean_change = (np.add.reduceat(changes, block.offsets[:-1]) - last_change) / np.maximum(block.lengths - 2, 1)
        tables.append(
            pa.table([block.lengths.astype(np.int64), block.ends == TERMINATED, last_change, mean_change], _ENDINGS)
        )
    return pa.concat_tables(tables)
