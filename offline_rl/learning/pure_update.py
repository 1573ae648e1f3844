"""A whole update of any number of learners, as a function of tensors that reads nothing back from the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offline_rl.connectors.batch import Batch
from offline_rl.learning.adam import BETAS, EPSILON, NEGLIGIBLE
from offline_rl.learning.flat_state import BLOCK, FlatState, OptimizedState
from offline_rl.learning.learner import Learner
from offline_rl.learning.metrics import MetricTotals
from offline_rl.learning.tracing import trace, trace_gradients


class _Constants(NamedTuple):
    moving: Tensor
    """bool [parameters]: which have a gradient."""
    owners: Tensor
    """[blocks]: the parameter that each belongs to."""
    rates: Tensor
    """[blocks]"""
    sources: Tensor
    """[target blocks]: the block that each follows."""
    target_rates: Tensor
    target_periods: Tensor


class PureUpdate:
    """For one phase of the objective. All tensors have a first axis with one entry for each learner."""

    def __init__(self, learner: Learner, state: FlatState, batch: Batch, update: int) -> None:
        self._state, self._algorithm, self._planned_updates = state, learner.algorithm, learner.planned_updates
        self._traced = trace_gradients(learner, state, batch, update)
        self.requests = self._traced.requests
        weights = state.optimized.weights
        self._constants = _constants(learner, state, self._traced.moving)
        self._padding = self._padding_after_gradients()
        self._sums = weights.new_zeros(len(weights), len(self._traced.metrics), dtype=torch.float64)
        self._not_finite_at = torch.full_like(self._sums, math.inf)
        self.count = 0
        """How many updates are in the sums. Whoever runs them adds to it, since a replay runs no Python."""
        self._gradients: Callable[..., Any] = self._gradients_of_all
        self._optimize: Callable[..., Any] = self._optimize_in_place

    def prepare(self, update: Tensor, inputs: Sequence[Tensor], compile: bool) -> None:
        """For arguments like these."""
        metrics, gradient = self._sums.float(), torch.zeros_like(self._state.optimized.weights)
        if len(metrics) > 1:
            self._gradients = trace(self._gradients, self._gradient_inputs(inputs))
        if compile:
            from offline_rl.learning.compiling import compiled

            self._gradients = compiled(self._gradients, self._gradient_inputs(inputs))
            self._optimize = compiled(self._optimize_in_place, self._optimizer_inputs(update, metrics, gradient))

    @torch.no_grad()
    def __call__(self, update: Tensor, inputs: Sequence[Tensor]) -> None:
        """`update` is its number, and `inputs` are the batch's tensors and then the noise of each request."""
        metrics, *gradients = self._gradients(*self._gradient_inputs(inputs))
        # Between the two compiled parts, since the compiler would spend a kernel on each piece.
        pieces = [piece for pair in zip(self._padding, gradients, strict=False) for piece in pair] + self._padding[-1:]
        gradient = torch.cat([piece for piece in pieces if piece.numel()], dim=1).view_as(self._state.optimized.weights)
        self._optimize(*self._optimizer_inputs(update, metrics.contiguous(), gradient))

    def _gradient_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self._state.optimized.weights, self._state.optimized.targets, *self._state.buffers.values(), *inputs]

    def _optimizer_inputs(self, update: Tensor, metrics: Tensor, gradient: Tensor) -> list[Tensor]:
        return [update, metrics, gradient, self._sums, self._not_finite_at, *self._state.optimized, *self._constants]

    def _gradients_of_all(self, *inputs: Tensor) -> Sequence[Tensor]:
        graph = self._traced.graph
        if len(self._sums) > 1:
            outputs: Sequence[Tensor] = torch.vmap(torch.func.functionalize(graph))(*inputs)
            return outputs
        return [output[None] for output in graph(*(tensor[0] for tensor in inputs))]

    def _padding_after_gradients(self) -> list[Tensor]:
        """The zeros before, between and after the gradients that make them one vector in the weights' layout."""
        layout, weights = self._state.weights, self._state.optimized.weights
        starts = [layout.blocks[name].start * BLOCK for name in self._traced.moving]
        stops = [start + layout.shapes[name].numel() for start, name in zip(starts, self._traced.moving, strict=True)]
        gaps = zip([0, *stops], [*starts, layout.size * BLOCK], strict=True)
        return [weights.new_zeros(len(weights), stop - start) for start, stop in gaps]

    def _optimize_in_place(
        self, update: Tensor, metrics: Tensor, gradient: Tensor, sums: Tensor, not_finite_at: Tensor, *tensors: Tensor
    ) -> tuple[()]:
        """As `Learner.update` goes on from the gradients."""
        fields = len(OptimizedState._fields)
        state, constants = OptimizedState(*tensors[:fields]), _Constants(*tensors[fields:])
        if (most := self._algorithm.max_gradient_norm) is not None:
            gradient = gradient * (most / (gradient.square().sum((1, 2), keepdim=True).sqrt() + 1e-6)).clamp(max=1)
        rates = constants.rates
        if self._algorithm.schedule == "cosine":
            # cos², which unlike (1 + cos) / 2 stays exact towards the end in float32.
            rates = (
                rates * ((self._planned_updates - update).float() * (math.pi / 2 / self._planned_updates)).sin() ** 2
            )
        state.steps.add_(constants.moving)
        steps = state.steps.index_select(1, constants.owners)[..., None]
        means, squares = state.means.lerp(gradient, 1 - BETAS[0]), state.squares.lerp(gradient.square(), 1 - BETAS[1])
        if gradient.is_cpu:
            means, squares = (torch.where(moment.abs() < NEGLIGIBLE, 0, moment) for moment in (means, squares))
        first, second = (-(steps * math.log(beta)).expm1() for beta in BETAS)
        weights = state.weights - rates[:, None] / first * means / ((squares / second).sqrt() + EPSILON)
        all_move = len(self._traced.moving) == len(self._state.weights.shapes)
        moving = constants.moving[constants.owners][:, None]
        for tensor, value in ((state.weights, weights), (state.means, means), (state.squares, squares)):
            tensor.copy_(value if all_move else torch.where(moving, value, tensor))
        if self._state.links:
            shares = constants.target_rates * (update % constants.target_periods == 0)
            state.targets.lerp_(state.weights.index_select(1, constants.sources), shares[:, None])
        sums.add_(metrics)
        not_finite_at.copy_(not_finite_at.minimum(torch.where(metrics.isfinite(), math.inf, update.double())))
        return ()

    def move_metrics(self, totals: Sequence[MetricTotals]) -> None:
        """To each learner's totals."""
        if self.count:
            for learner, sums, updates in zip(totals, self._sums.tolist(), self._not_finite_at.tolist(), strict=True):
                learner.add(self._traced.metrics, sums, self.count, updates)
        self.clear_metrics()

    def clear_metrics(self) -> None:
        self._sums.zero_()
        self._not_finite_at.fill_(math.inf)
        self.count = 0


def _constants(learner: Learner, state: FlatState, moving: Sequence[str]) -> _Constants:
    like, weights, targets = state.optimized.weights, state.weights, state.targets
    rates = dict.fromkeys(weights.shapes, 0.0) | dict(zip(state.trained, learner.rates, strict=True))
    sources = [block for link in state.links.values() for block in weights.blocks[link.source]]
    return _Constants(
        moving=like.new_tensor([name in moving for name in weights.shapes], dtype=torch.bool),
        owners=weights.per_block({name: number for number, name in enumerate(weights.shapes)}, like, torch.long),
        rates=weights.per_block(rates, like, torch.float32),
        sources=like.new_tensor(sources, dtype=torch.long),
        target_rates=targets.per_block({name: link.rate for name, link in state.links.items()}, like, torch.float32),
        target_periods=targets.per_block({name: link.every for name, link in state.links.items()}, like, torch.long),
    )
