"""Records an objective's forward and backward pass as a graph of tensor operations, with no Python left in it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from offline_rl.algorithms.base import Objective
from offline_rl.connectors.batch import Batch, map_tensors, tensors_in
from offline_rl.learning.flat_state import FlatState, Untraceable
from offline_rl.learning.learner import Learner
from offline_rl.learning.noise import NoiseRequest
from offline_rl.learning.traced_collectives import TracedCollectives
from offline_rl.learning.update_step import Metrics, UpdateStep
from offline_rl.private_apis import torch_private


@dataclass(frozen=True)
class TracedGradients:
    graph: fx.GraphModule
    """(weights, targets, *buffers, *batch, *noise) to (metrics, *gradients). It changes buffers in place."""
    requests: tuple[NoiseRequest, ...]
    metrics: tuple[str, ...]
    gradient_names: tuple[str, ...]
    """The parameters that get a gradient."""
    shared_count: int | None
    """With several ranks, see `UpdateStep.run_unreduced`."""


def trace(function: Callable[..., Any], inputs: Sequence[Tensor], **options: Any) -> fx.GraphModule:
    """Traces on fake tensors, so that nothing is computed, and a branch on a tensor's value is an error."""
    graph = torch_private.trace_on_fake_tensors(lambda *arguments: function(*arguments), inputs, **options)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


class _Losses(nn.Module):
    """Wraps an objective's losses as `forward`, the only method that `functional_call` can call."""

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.objective = copy.deepcopy(learner.objective)
        self._precision, self._collectives = learner.precision, learner.collectives

    def new_step(self, update: int, batch: Batch, draw: Callable[[NoiseRequest, int], Tensor]) -> UpdateStep:
        return UpdateStep(update, batch["mask"], draw, TracedCollectives.like(self._collectives))

    def forward(self, batch: Batch, step: UpdateStep) -> tuple[list[Tensor], Metrics]:
        run = step.run if self._collectives.is_alone else step.run_unreduced
        return run(self.objective, batch, self._precision)


def trace_gradients(learner: Learner, state: FlatState, batch: Batch, update: int) -> TracedGradients:
    """Traces one learner's forward and backward pass. The graph serves every update with the same `phase`."""
    losses = _Losses(learner)
    noise = _requested_noise(losses, batch, update)
    metrics: list[str] = []
    gradient_names: list[str] = []
    shared_count: int | None = None

    def gradients(weights: Tensor, targets: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        nonlocal shared_count
        remaining_inputs = iter(inputs)
        buffers = {name: next(remaining_inputs) for name in state.buffers}
        columns = map_tensors(lambda _: next(remaining_inputs), batch)
        noise_inputs = dict(zip(noise, remaining_inputs, strict=True))
        tensors = state.weights.views(weights) | state.targets.views(targets) | buffers
        trained = {name: tensors[name].detach().requires_grad_() for name in state.trained_names}
        named = {f"objective.{name}": tensor for name, tensor in (tensors | trained).items()}
        step = losses.new_step(update, columns, lambda request, _: noise_inputs[request])
        terms, (metric_names, means) = torch.func.functional_call(losses, named, (columns, step))
        metrics[:] = metric_names
        shared_count = step.shared_count
        parameters = list(trained.values())
        all_gradients = torch.autograd.grad(terms, parameters, allow_unused=True) if terms else [None] * len(trained)
        with torch.no_grad():
            for name, buffer in buffers.items():
                latest = named[f"objective.{state.buffer_sources.get(name, name)}"]
                if latest is not buffer:
                    buffer.copy_(latest)
        by_name = {
            name: gradient for name, gradient in zip(trained, all_gradients, strict=True) if gradient is not None
        }
        gradient_names[:] = by_name
        return means, *(gradient.reshape(-1) for gradient in by_name.values())

    stacked = (state.optimized.weights, state.optimized.targets, *state.buffers.values())
    inputs = [*(tensor[0] for tensor in stacked), *tensors_in(batch), *noise.values()]
    with _without_fused_rnns(losses), torch.enable_grad():
        graph = trace(gradients, [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs])
    if any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.graph.nodes):
        raise Untraceable("a network draws random numbers that do not come from `step`, as nn.Dropout does")
    return TracedGradients(graph, tuple(noise), tuple(metrics), tuple(gradient_names), shared_count)


def _requested_noise(losses: _Losses, batch: Batch, update: int) -> dict[NoiseRequest, Tensor]:
    """Runs the losses to find their noise requests, and returns zeros for each.

    Raises `Untraceable` if the objective has Python state that a trace would miss.
    """
    noise: dict[NoiseRequest, Tensor] = {}
    device = batch["mask"].device
    attributes = []

    def draw(request: NoiseRequest, _: int) -> Tensor:
        return noise.setdefault(request, torch.zeros(request.shape, device=device))

    # Twice, since the first call may fill a cache.
    for _ in range(2):
        step = losses.new_step(update, batch, draw)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            losses(batch, step)
        attributes.append(_python_state(losses.objective))
    if step.update_was_read and losses.objective.phase(update) is None:
        raise Untraceable("it reads step.update and has no phase(update)")
    for name, value in attributes[1].items():
        if attributes[0].get(name) != value:
            raise Untraceable(f"its attribute {name} changes in Python. A buffer can hold such a value")
    return noise


def _python_state(objective: Objective) -> dict[str, Any]:
    def summary(value: Any) -> Any:
        if isinstance(value, list | dict):
            return [summary(element) for element in (value.values() if isinstance(value, dict) else value)]
        if isinstance(value, Tensor):
            return id(value), torch_private.in_place_changes(value)
        return value if isinstance(value, int | float | str) else id(value)

    return {
        f"{prefix}.{name}".lstrip("."): summary(value)
        for prefix, module in objective.named_modules()
        for name, value in torch_private.plain_attributes(module).items()
    }


@contextmanager
def _without_fused_rnns(module: nn.Module) -> Iterator[None]:
    """Turns off cuDNN and oneDNN inside RNNs, whose fused kernels read weight addresses that fake tensors lack.

    They stay on elsewhere, since convolutions must keep cuDNN's memory layout.
    """
    original = torch.backends.cudnn.enabled, torch_private.onednn_enabled()

    def enable(cudnn: bool, mkldnn: bool) -> None:
        torch_private.set_cudnn_enabled(cudnn)
        torch_private.set_onednn_enabled(mkldnn)

    for submodule in module.modules():
        if isinstance(submodule, nn.RNNBase):
            submodule.register_forward_pre_hook(lambda *_: enable(False, False))
            submodule.register_forward_hook(lambda *_: enable(*original))
    try:
        yield
    finally:
        enable(*original)
