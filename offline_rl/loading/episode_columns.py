"""Columns that sum over the rest of a trajectory, as returns do, also where a pool holds only a segment of it."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from offline_rl.connectors.piece import EpisodePiece
from offline_rl.loading.batching import BatchMaker
from offline_rl.loading.parts import Part
from offline_rl.loading.pool import Pool

_RUN_ROWS = 2**16
"""Summing takes many times a column's memory, so it goes run by run."""


class EpisodeColumns:
    """One pass finds each segment's sums at the cut of the one before it. After that, any segment stands alone."""

    def __init__(self, maker: BatchMaker, parts: Sequence[Part]) -> None:
        self._maker, self._parts = maker, parts
        self._beyond: dict[int, dict[int, dict[str, float]]] = {}
        """By stage, then part: each column's value at the part's cut."""

    def _numbers(self, stages: int) -> list[int]:
        return [at for at, stage in enumerate(self._maker.stages[:stages]) if isinstance(stage.piece, EpisodePiece)]

    def survey(self, stages: int, pools: Callable[[], Iterator[Pool]]) -> None:
        """Readies the first `stages` stages, which must be fitted. `pools()` goes over every segment."""
        for number in self._numbers(stages):
            if number in self._beyond:
                continue
            at_cuts: dict[int, dict[str, float]] = {}
            for pool in pools():
                self.add_to(pool, number)
                sums = self._sums(pool, number)
                for part, shift in pool.segments.items():
                    if part and (cut := self._parts[part - 1].cut) is not None:
                        at_cuts[part - 1] = {name: float(own[shift + cut]) for name, own in sums.items()}
            beyond = self._beyond[number] = {}
            for part in sorted(at_cuts, reverse=True):
                onward, later = at_cuts[part].pop("onward"), beyond.get(part + 1, {})
                beyond[part] = {name: own + onward * later.get(name, 0) for name, own in at_cuts[part].items()}

    def add_to(self, pool: Pool, stages: int) -> None:
        for number in self._numbers(stages):
            sums = self._sums(pool, number)
            onward = sums.pop("onward")
            for part, shift in pool.segments.items():
                rows = slice(shift + self._parts[part].loaded.start, shift + self._parts[part].loaded.stop)
                for name, value in self._beyond[number].get(part, {}).items():
                    sums[name][rows] += onward[rows] * value
            pool.columns |= sums

    def _sums(self, pool: Pool, number: int) -> dict[str, Tensor]:
        """Up to each trajectory's end or cut."""
        earlier, piece = self._maker.stages[:number], self._maker.stages[number].piece
        assert isinstance(piece, EpisodePiece)
        cut = torch.zeros(pool.rows, dtype=torch.bool, device=pool.device)
        for at, shift in pool.segments.items():
            if (part := self._parts[at]).cut is not None:
                cut[shift + part.cut : shift + part.loaded.stop] = True
        sums: dict[str, Tensor] = {}
        for rows in pool.runs(_RUN_ROWS):
            if any(stage.piece.pipeline == "learner" for stage in earlier):
                windows = self._maker.steps(pool, torch.arange(rows.start, rows.stop, device=pool.device), earlier)
                chunks = [{name: window[name][:, 0].clone() for name in piece.inputs} for window in windows]
                columns = {name: torch.cat([chunk[name] for chunk in chunks]) for name in piece.inputs}
            else:
                columns = {name: pool.columns[name][rows] for name in piece.inputs}
            for name, own in piece.over_trajectories(columns, cut[rows]).items():
                if name not in sums:
                    sums[name] = own.new_zeros(pool.rows)
                sums[name][rows] = own
        return sums
