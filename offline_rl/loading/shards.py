"""Shards, the units in which a dataset is read: row groups of whole trajectories, or segments of long ones."""

import math
from dataclasses import dataclass
from itertools import pairwise

from offline_rl.episodes.spaces import Array
from offline_rl.storage.reader import ReadUnit


@dataclass(frozen=True)
class SampleContext:
    """How many steps a job reads around the step at which a sample starts."""

    back: int
    ahead: int
    length: int
    """A sample starts at every step that is a multiple of this."""
    needs_final_obs: bool
    """Whether a sample also needs the last observation of a trajectory that did not terminate."""


@dataclass(frozen=True)
class Shard:
    """Row numbers are relative to the read unit, and skip the rows of other modules' agents."""

    unit: ReadUnit
    owned: range
    """The rows that this shard serves. Every row is owned by exactly one shard."""
    loaded: range
    """The owned rows, and for a segment also the context around them."""
    samples: int
    """How many samples start in the owned rows."""
    is_segment: bool = False
    cut: int | None = None
    """In a segment that stops short of its trajectory's end, the row from which the next one must supply returns."""
    tail: range = range(0)
    """The trajectory's last rows, which are loaded after the others."""

    @property
    def rows(self) -> int:
        return len(self.loaded) + len(self.tail)


def whole_shard(unit: ReadUnit, lengths: Array, context: SampleContext) -> Shard:
    """`lengths` are those of the unit's trajectories that are used."""
    rows = range(int((lengths + 1).sum()))
    return Shard(unit, rows, rows, int((-(-lengths // context.length)).sum()))


def split_into_segments(shard: Shard, target_rows: int, context: SampleContext) -> list[Shard]:
    """Splits a shard that is one trajectory in several row groups into segments of about `target_rows` rows."""
    unit, rows = shard.unit, shard.rows
    group_size = unit.group_rows[0]
    size = math.ceil(max(target_rows, 4 * (context.back + context.ahead)) / group_size) * group_size
    # Shifted, so that a segment's look-back starts with a row group and not in the one before.
    bounds = [0, *range(size + context.back, rows - size // 2, size), rows]
    if len(unit.group_rows) == 1 or len(bounds) == 2:
        return [shard]
    needs_tail = context.needs_final_obs and unit.trajectories["end"][0].as_py() != "terminated"
    segments = []
    for start, stop in pairwise(bounds):
        # Returns must be right as far as a sample reads, and the pieces that make their rewards read ahead again.
        cut = stop + context.ahead
        loaded = range(max(0, start - context.back), min(cut + context.ahead + 1, rows))
        samples = math.ceil(min(stop, rows - 1) / context.length) - math.ceil(start / context.length)
        if loaded.stop == rows:
            segments.append(Shard(unit, range(start, stop), loaded, samples, is_segment=True))
        else:
            tail = range(max(0, rows - context.back - 2), rows) if needs_tail else range(0)
            segments.append(Shard(unit, range(start, stop), loaded, samples, is_segment=True, cut=cut, tail=tail))
    return segments
