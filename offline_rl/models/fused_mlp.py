"""A perceptron as one differentiable operation on oneDNN, for the CPUs on which that is faster than torch's layers."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.private_apis import torch_private

_FEWEST_ROWS = 64
"""Below this, as when acting, there is nothing to gain."""
_TILE_ROWS = 1024


@cache
def _pays(dtype: torch.dtype) -> bool:
    """Decided by the hardware and never by timing, so that a run is repeated bit for bit."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if dtype == torch.bfloat16:
        return torch_private.onednn_has_bfloat16()
    # torch's own float32 product is Intel's, which leaves AVX-512 unused on AMD's processors.
    with suppress(OSError):
        return dtype == torch.float32 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def _precision() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def applies_to(values: Tensor) -> bool:
    return (
        type(values) is Tensor
        and values.is_cpu
        and not torch.compiler.is_compiling()
        and values.ndim == 2
        and values.shape[0] >= _FEWEST_ROWS
        and values.dtype != torch.float64
        and torch_private.onednn_enabled()
        and _pays(_precision())
    )


def forward(values: Tensor, layers: Sequence[nn.Linear]) -> Tensor:
    """ReLU after each layer but the last, which is computed in float32."""
    parameters, dtype = [own for layer in layers for own in (layer.weight, layer.bias)], _precision()
    with nullcontext() if dtype == torch.float32 else torch.autocast("cpu", enabled=False):
        outputs: Tensor = _FusedMLP.apply(dtype, values, *parameters)  # type: ignore[no-untyped-call]
    return outputs


class _FusedMLP(torch.autograd.Function):
    """Many rows go through all the layers a tile at a time, so that each layer finds its input in the cache."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, values: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(values, *parameters)
        hidden = parameters[:-2] if dtype == torch.float32 else [own.to(dtype) for own in parameters[:-2]]
        ctx.weights, ctx.tiles, outputs = hidden[::2], [], []
        for tile in _tiles(values.detach().to(dtype)):
            inputs = [tile]
            for weight, bias in zip(ctx.weights, hidden[1::2], strict=True):
                inputs.append(torch_private.onednn_linear(inputs[-1], weight, bias, "relu"))
            ctx.tiles.append(inputs)
            outputs.append(nn.functional.linear(inputs[-1].float(), *parameters[-2:]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        given, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(given, wanted, gradients)
        found: list[Any] = [None] * len(wanted)

        def add_to_layer(number: int, gradient: Tensor, inputs: Tensor) -> None:
            if wanted[at := 1 + 2 * number] or wanted[at + 1]:
                for place, own in enumerate((_outer_sum(gradient, inputs), gradient.sum(dim=0)), at):
                    found[place] = own.float() if found[place] is None else found[place].add_(own)

        last, of_values = given[-2].to(ctx.tiles[0][0].dtype), []
        for gradient, inputs in zip(_tiles(gradients.contiguous()), ctx.tiles, strict=True):
            if wanted[-2] or wanted[-1]:
                add_to_layer(len(ctx.weights), gradient, inputs[-1].float())
            gradient = gradient.to(last.dtype)
            gradient = gradient * last if last.shape[0] == 1 else gradient @ last
            for number in reversed(range(len(ctx.weights))):
                torch.ops.aten.threshold_backward.grad_input(gradient, inputs[number + 1], 0, grad_input=gradient)
                add_to_layer(number, gradient, inputs[number])
                if number or wanted[0]:
                    gradient = torch_private.onednn_linear(gradient, ctx.weights[number].t(), None, "none")
            if wanted[0]:
                of_values.append(gradient)
        found[0] = torch.cat(of_values) if wanted[0] else None
        return None, *found


def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right. The product is twice as fast with its longer side as columns."""
    return left.t() @ right if left.shape[1] <= right.shape[1] else (right.t() @ left).t()


def _tiles(values: Tensor) -> Sequence[Tensor]:
    return values.split(_TILE_ROWS) if values.shape[0] > _TILE_ROWS else [values]


def _differentiable_gradients(given: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
    """For a loss that holds a gradient, as a gradient penalty does."""
    values = given[0].float()
    for weight, bias in zip(given[1:-2:2], given[2:-2:2], strict=True):
        values = nn.functional.linear(values, weight, bias).relu()
    asked = [needed and own.requires_grad for own, needed in zip(given, wanted, strict=True)]
    sources = [own for own, needed in zip(given, asked, strict=True) if needed]
    found = iter(torch.autograd.grad(nn.functional.linear(values, *given[-2:]), sources, gradient, create_graph=True))
    return [next(found) if needed else None for needed in asked]
