"""Columns that sum over the rest of a trajectory, as returns do, also where a pool holds only a segment of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from offline_rl.connectors.piece import EpisodePiece
from offline_rl.loading.batching import BatchMaker
from offline_rl.loading.episode_pool import EpisodePool
from offline_rl.loading.shards import Shard

_RUN_ROWS = 2**16
"""Summing takes many times a column's memory, so it goes run by run."""


@dataclass(frozen=True)
class TrajectorySums:
    """A segment's sums stop at its cut. Once the value at every cut is known, any segment can be read alone."""

    maker: BatchMaker
    shards: Sequence[Shard]
    at_cuts: Mapping[int, Mapping[int, Mapping[str, float]]] = field(default_factory=dict)
    """By stage, then shard: each column's value at the shard's cut."""

    def with_cuts_of(self, stage: int, pools: Iterable[EpisodePool]) -> Self:
        """Finds one more stage's values at the cuts. The stages up to it must be fitted, and `pools` every segment."""
        partial_sums: dict[int, dict[str, float]] = {}
        for pool in pools:
            self.add_to(pool, range(stage))
            sums = self._sums(pool, stage)
            for shard, shift in pool.segments.items():
                if shard and (cut := self.shards[shard - 1].cut) is not None:
                    partial_sums[shard - 1] = {name: float(column[shift + cut]) for name, column in sums.items()}
        totals: dict[int, dict[str, float]] = {}
        for shard in sorted(partial_sums, reverse=True):
            discount, later = partial_sums[shard].pop("onward"), totals.get(shard + 1, {})
            totals[shard] = {name: value + discount * later.get(name, 0) for name, value in partial_sums[shard].items()}
        return replace(self, at_cuts={**self.at_cuts, stage: totals})

    def add_to(self, pool: EpisodePool, stages: range) -> None:
        """Adds the columns of those of the stages that sum over trajectories."""
        for stage in stages:
            if not isinstance(self.maker.stages[stage].piece, EpisodePiece):
                continue
            sums = self._sums(pool, stage)
            discounts = sums.pop("onward")
            for shard, shift in pool.segments.items():
                rows = slice(shift + self.shards[shard].loaded.start, shift + self.shards[shard].loaded.stop)
                for name, value in self.at_cuts[stage].get(shard, {}).items():
                    sums[name][rows] += discounts[rows] * value
            pool.columns |= sums

    def _sums(self, pool: EpisodePool, number: int) -> dict[str, Tensor]:
        """Up to each trajectory's end or cut."""
        earlier, piece = self.maker.stages[:number], self.maker.stages[number].piece
        assert isinstance(piece, EpisodePiece)
        cut = torch.zeros(pool.rows, dtype=torch.bool, device=pool.device)
        for at, shift in pool.segments.items():
            if (part := self.shards[at]).cut is not None:
                cut[shift + part.cut : shift + part.loaded.stop] = True
        sums: dict[str, Tensor] = {}
        for rows in pool.runs(_RUN_ROWS):
            if any(stage.piece.pipeline == "learner" for stage in earlier):
                windows = self.maker.steps(pool, torch.arange(rows.start, rows.stop, device=pool.device), earlier)
                chunks = [{name: window[name][:, 0].clone() for name in piece.inputs} for window in windows]
                columns = {name: torch.cat([chunk[name] for chunk in chunks]) for name in piece.inputs}
            else:
                columns = {name: pool.columns[name][rows] for name in piece.inputs}
            for name, own in piece.over_trajectories(columns, cut[rows]).items():
                if name not in sums:
                    sums[name] = own.new_zeros(pool.rows)
                sums[name][rows] = own
        return sums
