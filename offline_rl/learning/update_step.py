"""The `Step` that objectives get: noise and masked means. Only this code knows about padding and other ranks."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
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
        self, update: int, row_mask: Tensor, draw: Callable[[NoiseRequest, int], Tensor], collectives: Collectives
    ) -> None:
        self._update = update
        self._row_mask = row_mask
        self._draw = draw
        self._collectives = collectives
        self._logged: dict[str, Loss] = {}
        self._requests = 0
        self.update_was_read = False
        self.shared_count: int | None = None

    @property
    def update(self) -> int:
        self.update_was_read = True
        return self._update

    def normal(self, *shape: int) -> Tensor:
        return self._noise("normal", shape)

    def uniform(self, *shape: int) -> Tensor:
        return self._noise("uniform", shape) * 2 - 1

    def _noise(self, kind: Literal["normal", "uniform"], shape: tuple[int, ...]) -> Tensor:
        """Each rank draws for the global batch and keeps its rows, so a row's noise does not depend on world size."""
        rows = len(self._row_mask)
        global_rows = self._collectives.global_rows or rows
        noise = self._draw(NoiseRequest(self._requests, kind, (global_rows, *shape)), self._update)
        self._requests += 1
        first_row = self._collectives.first_row
        return noise[first_row : first_row + rows]

    def _valid_rows(self, values: Tensor, mask: Tensor | None) -> Tensor:
        if values.shape != self._row_mask.shape:
            raise InputError(
                f"Losses and logged values must have one number per row, shape {tuple(self._row_mask.shape)}, "
                f"but one has shape {tuple(values.shape)}. The learner takes the mean."
            )
        return self._row_mask if mask is None else self._row_mask & mask

    def _means(self, values: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Masked means over the last axis and all ranks, and the counts that they were divided by."""
        totals, counts = self._collectives.all_reduce(_sums_and_counts(values, valid)).unbind()
        counts = counts.clamp(min=1)
        return totals / counts, counts

    def mean(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._means(values.detach(), self._valid_rows(values, mask))[0]

    def log(self, name: str, values: Tensor, mask: Tensor | None = None) -> None:
        values = values.detach().to(self._row_mask.device, copy=True)
        self._logged[name] = Loss(values.expand(self._row_mask.shape) if values.ndim == 0 else values, mask)

    def run(self, objective: Objective, batch: Batch, precision: Precision) -> tuple[list[Tensor], Metrics]:
        """Computes the losses. Returns this rank's terms of the global mean losses, and the global batch's metrics."""
        named = self._losses_and_logs(objective, batch, precision)
        with torch.no_grad():
            values, valid = self._stacked(named)
            means, counts = self._means(values, valid)
            weights = valid / counts[:, None]
        return _weighted_terms(named, weights), (tuple(named), means)

    def run_unreduced(self, objective: Objective, batch: Batch, precision: Precision) -> tuple[list[Tensor], Metrics]:
        """As `run`, but the metrics are this rank's sums and counts, [2, names], to be all-reduced with the gradient.

        If all losses share one mask, the terms are sums too, and `shared_count` says which count divides the gradient.
        Otherwise each loss needs its own count before the backward pass, which takes an all-reduce.
        """
        named = self._losses_and_logs(objective, batch, precision)
        trained = {index: loss for index, loss in enumerate(named.values()) if loss.values.requires_grad}
        with torch.no_grad():
            values, valid = self._stacked(named)
            totals = _sums_and_counts(values, valid)
            if len({id(loss.mask) for loss in trained.values()}) == 1:
                self.shared_count = min(trained)
                weights = valid.float()
            else:
                weights = valid / self._collectives.all_reduce(totals[1].clone()).clamp(min=1)[:, None]
        return _weighted_terms(named, weights), (tuple(named), totals)

    def _losses_and_logs(self, objective: Objective, batch: Batch, precision: Precision) -> dict[str, Loss]:
        """By the names of their metrics. Logged values have no gradient."""
        with self._autocast(precision):
            losses = objective.losses(batch, self)
        if not (isinstance(losses, dict) and losses and all(isinstance(loss, Loss) for loss in losses.values())):
            raise InputError(f"{type(objective).__name__}.losses must return a dict of offline_rl.Loss by name.")
        return {f"loss/{name}": loss for name, loss in losses.items()} | self._logged

    def _autocast(self, precision: Precision) -> AbstractContextManager[object]:
        if precision == "float32":
            return nullcontext()
        return torch.autocast(self._row_mask.device.type, torch.bfloat16, cache_enabled=False)

    def _stacked(self, named: Mapping[str, Loss]) -> tuple[Tensor, Tensor]:
        """The values and the rows that count, both [names, rows]."""
        valid = torch.stack([self._valid_rows(*loss) for loss in named.values()])
        return torch.stack([loss.values for loss in named.values()]), valid


def _sums_and_counts(values: Tensor, valid: Tensor) -> Tensor:
    return torch.stack([torch.where(valid, values.float(), 0.0), valid]).sum(dim=-1)


def _weighted_terms(named: Mapping[str, Loss], weights: Tensor) -> list[Tensor]:
    return [
        loss.values.float().dot(weights[index])
        for index, loss in enumerate(named.values())
        if loss.values.requires_grad
    ]
