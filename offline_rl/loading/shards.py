"""The parts in which a dataset enters a pool: row groups of whole trajectories, and segments of long ones."""

import math
from dataclasses import dataclass
from itertools import pairwise

from offline_rl.episodes.spaces import Array
from offline_rl.storage.reader import ReadUnit


@dataclass(frozen=True)
class SampleContext:
    """What a job reads around the step at which a sample starts."""

    back: int
    ahead: int
    length: int
    """A sample starts at every step that is a multiple of this."""
    final: bool
    """Whether it also reads the last observation of a trajectory that did not terminate."""


@dataclass(frozen=True)
class Shard:
    """Rows count within the unit, leaving out those of other modules' agents."""

    unit: ReadUnit
    own: range
    """The rows that are this part's to serve."""
    loaded: range
    """Those, and for a segment the steps around them."""
    samples: int
    """How many start in its own rows."""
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


def split_into_segments(part: Shard, wanted_rows: int, context: SampleContext) -> list[Shard]:
    """Segments of about `wanted_rows` rows, in order, if the part is one trajectory in several row groups."""
    unit, rows = part.unit, part.rows
    group = unit.group_rows[0]
    size = math.ceil(max(wanted_rows, 4 * (context.back + context.ahead)) / group) * group
    # Shifted, so that a segment's look-back starts with a row group and not in the one before.
    bounds = [0, *range(size + context.back, rows - size // 2, size), rows]
    if len(unit.group_rows) == 1 or len(bounds) == 2:
        return [part]
    needs_tail = context.final and unit.trajectories["end"][0].as_py() != "terminated"
    parts = []
    for start, stop in pairwise(bounds):
        # Returns must be right as far as a sample reads, and the pieces that make their rewards read ahead again.
        cut = stop + context.ahead
        loaded = range(max(0, start - context.back), min(cut + context.ahead + 1, rows))
        samples = math.ceil(min(stop, rows - 1) / context.length) - math.ceil(start / context.length)
        if loaded.stop == rows:
            parts.append(Shard(unit, range(start, stop), loaded, samples, True))
        else:
            tail = range(max(0, rows - context.back - 2), rows) if needs_tail else range(0)
            parts.append(Shard(unit, range(start, stop), loaded, samples, True, cut, tail))
    return parts
