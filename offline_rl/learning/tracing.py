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
from offline_rl.learning.collectives import Collectives
from offline_rl.learning.flat_state import FlatState, Untraceable
from offline_rl.learning.learner import Learner
from offline_rl.learning.noise import NoiseRequest
from offline_rl.learning.update_step import Metrics, Precision, UpdateStep
from offline_rl.private_apis import torch_private


@dataclass(frozen=True)
class TracedGradients:
    graph: fx.GraphModule
    """(weights, targets, *buffers, *batch, *noise) to (metrics, *gradients). It changes buffers in place."""
    requests: tuple[NoiseRequest, ...]
    metrics: tuple[str, ...]
    moving: tuple[str, ...]
    """The parameters that get a gradient."""


def trace(function: Callable[..., Any], inputs: Sequence[Tensor], **options: Any) -> fx.GraphModule:
    """On fake tensors, so that nothing is computed, and a branch on a tensor's value is an error."""
    graph = torch_private.trace_on_fake_tensors(lambda *given: function(*given), inputs, **options)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


class _Losses(nn.Module):
    """`functional_call` can only call `forward`."""

    def __init__(self, objective: Objective, precision: Precision) -> None:
        super().__init__()
        self.objective, self._precision = objective, precision

    def forward(self, batch: Batch, step: UpdateStep) -> tuple[list[Tensor], Metrics]:
        return step.run(self.objective, batch, self._precision)


def trace_gradients(learner: Learner, state: FlatState, batch: Batch, update: int) -> TracedGradients:
    """For one learner, and for every update that has the same `phase` as this one."""
    losses = _Losses(copy.deepcopy(learner.objective), learner.precision)
    noise = _requested_noise(losses, batch, update)
    metrics: list[str] = []
    moving: list[str] = []

    def gradients(weights: Tensor, targets: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = iter(inputs)
        buffers = {name: next(given) for name in state.buffers}
        columns = map_tensors(lambda _: next(given), batch)
        drawn = dict(zip(noise, given, strict=True))
        tensors = state.weights.views(weights) | state.targets.views(targets) | buffers
        trained = {name: tensors[name].detach().requires_grad_() for name in state.trained}
        named = {f"objective.{name}": tensor for name, tensor in (tensors | trained).items()}
        step = UpdateStep(update, columns["mask"], lambda request, _: drawn[request], Collectives())
        terms, (metrics[:], means) = torch.func.functional_call(losses, named, (columns, step))
        found = torch.autograd.grad(terms, [*trained.values()], allow_unused=True) if terms else [None] * len(trained)
        with torch.no_grad():
            for name, buffer in buffers.items():
                latest = named[f"objective.{state.followed_buffers.get(name, name)}"]
                if latest is not buffer:
                    buffer.copy_(latest)
        by_name = {name: gradient for name, gradient in zip(trained, found, strict=True) if gradient is not None}
        moving[:] = by_name
        return means, *(gradient.reshape(-1) for gradient in by_name.values())

    stacked = (state.optimized.weights, state.optimized.targets, *state.buffers.values())
    inputs = [*(tensor[0] for tensor in stacked), *tensors_in(batch), *noise.values()]
    with _without_fused_rnns(losses), torch.enable_grad():
        graph = trace(gradients, [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs])
    if any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in graph.graph.nodes):
        raise Untraceable("a network draws random numbers that do not come from `step`, as nn.Dropout does")
    return TracedGradients(graph, tuple(noise), tuple(metrics), tuple(moving))


def _requested_noise(losses: _Losses, batch: Batch, update: int) -> dict[NoiseRequest, Tensor]:
    """Zeros for each request. It refuses an objective that would change in ways that a trace cannot see."""
    noise: dict[NoiseRequest, Tensor] = {}
    device, attributes = batch["mask"].device, []

    def draw(request: NoiseRequest, _: int) -> Tensor:
        return noise.setdefault(request, torch.zeros(request.shape, device=device))

    # Twice, since the first call may fill a cache.
    for _ in range(2):
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            losses(batch, step := UpdateStep(update, batch["mask"], draw, Collectives()))
        attributes.append(_python_state(losses.objective))
    if step.told_update and losses.objective.phase(update) is None:
        raise Untraceable("it reads step.update and has no phase(update)")
    for name, value in attributes[1].items():
        if attributes[0].get(name) != value:
            raise Untraceable(f"its attribute {name} changes in Python. A buffer can hold such a value")
    return noise


def _python_state(objective: Objective) -> dict[str, Any]:
    def summary(value: Any) -> Any:
        if isinstance(value, list | dict):
            return [summary(item) for item in (value.values() if isinstance(value, dict) else value)]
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
    """Those of cuDNN and oneDNN read their weights' addresses. Convolutions must keep cuDNN's memory layout."""
    usual = torch.backends.cudnn.enabled, torch_private.onednn_enabled()

    def enable(cudnn: bool, mkldnn: bool) -> None:
        torch_private.set_cudnn_enabled(cudnn)
        torch_private.set_onednn_enabled(mkldnn)

    for rnn in (part for part in module.modules() if isinstance(part, nn.RNNBase)):
        rnn.register_forward_pre_hook(lambda *_: enable(False, False))
        rnn.register_forward_hook(lambda *_: enable(*usual))
    try:
        yield
    finally:
        enable(*usual)
