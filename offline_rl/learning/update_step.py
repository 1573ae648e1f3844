"""Noise and means for one update: the only code that knows over which rows, and whose, a mean is taken."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Literal

import torch
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective
from offline_rl.connectors.batch import Batch
from offline_rl.errors import InputError
from offline_rl.learning.collectives import Collectives
from offline_rl.learning.noise import NoiseRequest

Precision = Literal["float32", "bfloat16"]
Metrics = tuple[tuple[str, ...], Tensor]
"""Names, and a mean for each."""


class UpdateStep:
    def __init__(
        self, update: int, rows: Tensor, draw: Callable[[NoiseRequest, int], Tensor], peers: Collectives
    ) -> None:
        self._update, self._rows, self._draw, self._peers = update, rows, draw, peers
        self._logged: dict[str, Loss] = {}
        self._requests = 0
        self.told_update = False

    @property
    def update(self) -> int:
        self.told_update = True
        return self._update

    def normal(self, *shape: int) -> Tensor:
        return self._noise("normal", shape)

    def uniform(self, *shape: int) -> Tensor:
        return self._noise("uniform", shape) * 2 - 1

    def _noise(self, kind: Literal["normal", "uniform"], shape: tuple[int, ...]) -> Tensor:
        """Each learner draws for the whole batch and keeps its rows, so a row's noise is the same with any number."""
        peers, rows = self._peers, len(self._rows)
        noise = self._draw(NoiseRequest(self._requests, kind, (peers.rows or rows, *shape)), self._update)
        self._requests += 1
        return noise[peers.first_row : peers.first_row + rows]

    def _counted(self, values: Tensor, mask: Tensor | None) -> Tensor:
        if values.shape != self._rows.shape:
            raise InputError(
                f"Losses and logged values must have one number per row, shape {tuple(self._rows.shape)}, "
                f"but one has shape {tuple(values.shape)}. The learner takes the mean."
            )
        return self._rows if mask is None else self._rows & mask

    def _means(self, values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """Over the last axis and all learners, with the counts that they were divided by."""
        sums = torch.stack([torch.where(counted, values.float(), 0.0), counted]).sum(dim=-1)
        totals, counts = self._peers.add_up(sums).unbind()
        counts = counts.clamp(min=1)
        return totals / counts, counts

    def mean(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._means(values.detach(), self._counted(values, mask))[0]

    def log(self, name: str, values: Tensor, mask: Tensor | None = None) -> None:
        values = values.detach().to(self._rows.device, copy=True)
        self._logged[name] = Loss(values.expand(self._rows.shape) if values.ndim == 0 else values, mask)

    def run(self, objective: Objective, batch: Batch, precision: Precision) -> tuple[list[Tensor], Metrics]:
        """Terms whose gradients are this learner's part of the mean losses', and the metrics of the whole batch."""
        lowered = precision == "bfloat16"
        with torch.autocast(self._rows.device.type, torch.bfloat16, cache_enabled=False) if lowered else nullcontext():
            losses = objective.losses(batch, self)
        if not (isinstance(losses, dict) and losses and all(isinstance(loss, Loss) for loss in losses.values())):
            raise InputError(f"{type(objective).__name__}.losses must return a dict of offline_rl.Loss by name.")
        named = {f"loss/{name}": loss for name, loss in losses.items()} | self._logged
        with torch.no_grad():
            counted = torch.stack([self._counted(*own) for own in named.values()])
            means, counts = self._means(torch.stack([own.values for own in named.values()]), counted)
            weights = counted / counts[:, None]
        terms = [
            loss.values.float().dot(weights[at]) for at, loss in enumerate(losses.values()) if loss.values.requires_grad
        ]
        return terms, (tuple(named), means)
