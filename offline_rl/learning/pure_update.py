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
from offline_rl.learning.traced_collectives import TracedCollectives
from offline_rl.learning.tracing import trace, trace_gradients


class _Constants(NamedTuple):
    has_gradient: Tensor
    """bool [parameters]"""
    parameter_indices: Tensor
    """[blocks]: the parameter that each block belongs to."""
    rates: Tensor
    """[blocks]: learning rates."""
    weight_decays: Tensor
    """[blocks]"""
    source_blocks: Tensor
    """[target blocks]: the block of weights that each target block tracks."""
    target_rates: Tensor
    target_periods: Tensor


class PureUpdate:
    """The update for one phase of the objective. Every tensor's first axis is over the learners."""

    def __init__(self, learner: Learner, state: FlatState, batch: Batch, update: int) -> None:
        self._state = state
        self._settings = learner.settings
        self._collectives = learner.collectives
        self._broadcast = [buffer for name, buffer in state.buffers.items() if name in learner.broadcast_names]
        self._has_weight_decay = bool(learner.objective.weight_decays)
        self._planned_updates = learner.planned_updates
        self._traced = trace_gradients(learner, state, batch, update)
        self.requests = self._traced.requests
        weights = state.optimized.weights
        self._constants = _constants(learner, state, self._traced.gradient_names)
        self._padding = self._gradient_padding()
        self._sums = weights.new_zeros(len(weights), len(self._traced.metrics), dtype=torch.float64)
        self._not_finite_at = torch.full_like(self._sums, math.inf)
        self.count = 0
        """How many updates are in the metric sums. The caller increments it, since a graph replay runs no Python."""
        self._gradients: Callable[..., Any] = self._batched_gradients
        self._optimize: Callable[..., Any] = self._optimize_in_place

    def prepare(self, update: Tensor, inputs: Sequence[Tensor], compile: bool) -> None:
        """Traces over all learners, and compiles if asked, for arguments shaped like these."""
        metrics = self._sums.float()
        gradient = torch.zeros_like(self._state.optimized.weights)
        if len(metrics) > 1:
            self._gradients = trace(self._gradients, self._gradient_inputs(inputs))
        if compile:
            from offline_rl.learning.compiling import compiled

            self._gradients = compiled(self._gradients, self._gradient_inputs(inputs))
            self._optimize = compiled(self._optimize_in_place, self._optimizer_inputs(update, metrics, gradient))

    @torch.no_grad()
    def __call__(self, update: Tensor, inputs: Sequence[Tensor]) -> None:
        """Runs update number `update`. `inputs` are the batch's tensors, followed by the noise for each request."""
        metrics, *gradients = self._gradients(*self._gradient_inputs(inputs))
        # Concatenated outside the compiled functions, since the compiler would launch a kernel for each piece.
        pieces = [piece for pair in zip(self._padding, gradients, strict=False) for piece in pair] + self._padding[-1:]
        gradient = torch.cat([piece for piece in pieces if piece.numel()], dim=1).view_as(self._state.optimized.weights)
        if not self._collectives.is_alone:
            metrics = self._all_reduce(gradient, metrics)
        self._optimize(*self._optimizer_inputs(update, metrics.contiguous(), gradient))

    def _all_reduce(self, gradient: Tensor, totals: Tensor) -> Tensor:
        """Exchanges the gradient, the metrics' sums and counts, and the buffers at once. Returns the metrics' means."""
        TracedCollectives.like(self._collectives).synchronise([gradient, totals], self._broadcast)
        sums, counts = totals[:, 0], totals[:, 1].clamp(min=1)
        if self._traced.shared_count is not None:
            gradient /= counts[0, self._traced.shared_count]
        return sums / counts

    def _gradient_inputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [self._state.optimized.weights, self._state.optimized.targets, *self._state.buffers.values(), *inputs]

    def _optimizer_inputs(self, update: Tensor, metrics: Tensor, gradient: Tensor) -> list[Tensor]:
        return [update, metrics, gradient, self._sums, self._not_finite_at, *self._state.optimized, *self._constants]

    def _batched_gradients(self, *inputs: Tensor) -> Sequence[Tensor]:
        graph = self._traced.graph
        if len(self._sums) > 1:
            outputs: Sequence[Tensor] = torch.vmap(torch.func.functionalize(graph))(*inputs)
            return outputs
        return [output[None] for output in graph(*(tensor[0] for tensor in inputs))]

    def _gradient_padding(self) -> list[Tensor]:
        """The zeros before, between and after the gradients that make them one vector in the weights' layout."""
        layout = self._state.weights
        weights = self._state.optimized.weights
        starts = [layout.blocks[name].start * BLOCK for name in self._traced.gradient_names]
        stops = [
            start + layout.shapes[name].numel() for start, name in zip(starts, self._traced.gradient_names, strict=True)
        ]
        gaps = zip([0, *stops], [*starts, layout.size * BLOCK], strict=True)
        return [weights.new_zeros(len(weights), stop - start) for start, stop in gaps]

    def _optimize_in_place(
        self, update: Tensor, metrics: Tensor, gradient: Tensor, sums: Tensor, not_finite_at: Tensor, *tensors: Tensor
    ) -> tuple[()]:
        """Clipping, Adam, the target update and the metric sums: what `Learner.update` does after the backward pass."""
        fields = len(OptimizedState._fields)
        state = OptimizedState(*tensors[:fields])
        constants = _Constants(*tensors[fields:])
        max_norm = self._settings.max_gradient_norm
        if max_norm is not None:
            gradient = gradient * (max_norm / (gradient.square().sum((1, 2), keepdim=True).sqrt() + 1e-6)).clamp(max=1)
        rates = constants.rates
        if self._settings.schedule == "cosine":
            # (1 + cos) / 2, written as a squared sine, which stays accurate towards the end in float32.
            angle = (self._planned_updates - update).float() * (math.pi / 2 / self._planned_updates)
            rates = rates * angle.sin() ** 2
        state.steps.add_(constants.has_gradient)
        steps = state.steps.index_select(1, constants.parameter_indices)[..., None]
        means = state.first_moments.lerp(gradient, 1 - BETAS[0])
        squares = state.second_moments.lerp(gradient.square(), 1 - BETAS[1])
        if gradient.is_cpu:
            means, squares = (torch.where(moment.abs() < NEGLIGIBLE, 0, moment) for moment in (means, squares))
        bias_correction1, bias_correction2 = (-(steps * math.log(beta)).expm1() for beta in BETAS)
        step_sizes = rates[:, None] / bias_correction1
        weights = state.weights - step_sizes * means / ((squares / bias_correction2).sqrt() + EPSILON)
        if self._has_weight_decay:
            weights = weights * (1 - rates * constants.weight_decays)[:, None]
        all_have_gradients = len(self._traced.gradient_names) == len(self._state.weights.shapes)
        has_gradient = constants.has_gradient[constants.parameter_indices][:, None]
        for tensor, value in ((state.weights, weights), (state.first_moments, means), (state.second_moments, squares)):
            tensor.copy_(value if all_have_gradients else torch.where(has_gradient, value, tensor))
        if self._state.target_links:
            polyak_rates = constants.target_rates * (update % constants.target_periods == 0)
            state.targets.lerp_(state.weights.index_select(1, constants.source_blocks), polyak_rates[:, None])
        sums.add_(metrics)
        not_finite_at.copy_(not_finite_at.minimum(torch.where(metrics.isfinite(), math.inf, update.double())))
        return ()

    def move_metrics(self, totals: Sequence[MetricTotals]) -> None:
        """Adds the metric sums to each learner's totals, and clears them."""
        if self.count:
            for learner_totals, sums, not_finite_at in zip(
                totals, self._sums.tolist(), self._not_finite_at.tolist(), strict=True
            ):
                learner_totals.add(self._traced.metrics, sums, self.count, not_finite_at)
        self.clear_metrics()

    def clear_metrics(self) -> None:
        self._sums.zero_()
        self._not_finite_at.fill_(math.inf)
        self.count = 0


def _constants(learner: Learner, state: FlatState, gradient_names: Sequence[str]) -> _Constants:
    like = state.optimized.weights
    weights, targets, links = state.weights, state.targets, state.target_links
    indices = {name: index for index, name in enumerate(weights.shapes)}
    rates = dict.fromkeys(weights.shapes, 0.0) | dict(zip(state.trained_names, learner.parameter_rates, strict=True))
    parameters = dict(learner.objective.named_parameters())
    decays = {name: learner.objective.weight_decays.get(parameters[name], 0.0) for name in weights.shapes}
    source_blocks = [block for link in links.values() for block in weights.blocks[link.source]]
    return _Constants(
        has_gradient=like.new_tensor([name in gradient_names for name in weights.shapes], dtype=torch.bool),
        parameter_indices=weights.per_block(indices, like, torch.long),
        rates=weights.per_block(rates, like, torch.float32),
        weight_decays=weights.per_block(decays, like, torch.float32),
        source_blocks=like.new_tensor(source_blocks, dtype=torch.long),
        target_rates=targets.per_block({name: link.rate for name, link in links.items()}, like, torch.float32),
        target_periods=targets.per_block({name: link.every for name, link in links.items()}, like, torch.long),
    )
