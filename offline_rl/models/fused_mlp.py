"""An MLP as one fused autograd function on oneDNN, for the CPUs on which that is faster than torch's layers."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.private_apis import torch_private

_MIN_ROWS = 64
"""Fusing gains nothing on smaller batches, such as those when acting."""
_TILE_ROWS = 1024


@cache
def _is_faster(dtype: torch.dtype) -> bool:
    """Decided by the hardware and never by timing, so that runs are bit-for-bit reproducible."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if dtype == torch.bfloat16:
        return torch_private.onednn_has_bfloat16()
    # torch's float32 matmul uses Intel's MKL, which leaves AVX-512 unused on AMD's processors.
    with suppress(OSError):
        return dtype == torch.float32 and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def _compute_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def applies_to(values: Tensor) -> bool:
    return (
        type(values) is Tensor
        and values.is_cpu
        and not torch.compiler.is_compiling()
        and values.ndim == 2
        and values.shape[0] >= _MIN_ROWS
        and values.dtype != torch.float64
        and torch_private.onednn_enabled()
        and _is_faster(_compute_dtype())
    )


def forward(values: Tensor, layers: Sequence[nn.Linear]) -> Tensor:
    """ReLU after each layer but the last, which is computed in float32."""
    parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
    dtype = _compute_dtype()
    with nullcontext() if dtype == torch.float32 else torch.autocast("cpu", enabled=False):
        outputs: Tensor = _FusedMLP.apply(dtype, values, *parameters)  # type: ignore[no-untyped-call]
    return outputs


class _FusedMLP(torch.autograd.Function):
    """Runs a large batch through all layers one tile of rows at a time, so that activations stay in the CPU cache."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, values: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(values, *parameters)
        hidden = parameters[:-2] if dtype == torch.float32 else [parameter.to(dtype) for parameter in parameters[:-2]]
        ctx.weights, biases = hidden[::2], hidden[1::2]
        ctx.tiles = []
        outputs = []
        for tile in _tiles(values.detach().to(dtype)):
            activations = [tile]
            for weight, bias in zip(ctx.weights, biases, strict=True):
                activations.append(torch_private.onednn_linear(activations[-1], weight, bias, "relu"))
            ctx.tiles.append(activations)
            outputs.append(nn.functional.linear(activations[-1].float(), *parameters[-2:]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Both are ordered as the input, then each layer's weight and bias.
        saved, needs_grad = ctx.saved_tensors, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(saved, needs_grad, output_gradient)
        totals: list[Any] = [None] * len(needs_grad)

        def accumulate(layer: int, gradient: Tensor, layer_input: Tensor) -> None:
            """Adds one tile's share to the gradients of a layer's weight and bias."""
            weight_index = 1 + 2 * layer
            if needs_grad[weight_index] or needs_grad[weight_index + 1]:
                shares = _transposed_product(gradient, layer_input), gradient.sum(dim=0)
                for index, share in enumerate(shares, weight_index):
                    totals[index] = share.float() if totals[index] is None else totals[index].add_(share)

        output_weight = saved[-2].to(ctx.tiles[0][0].dtype)
        input_gradients = []
        for gradient, activations in zip(_tiles(output_gradient.contiguous()), ctx.tiles, strict=True):
            if needs_grad[-2] or needs_grad[-1]:
                accumulate(len(ctx.weights), gradient, activations[-1].float())
            gradient = gradient.to(output_weight.dtype)
            gradient = gradient * output_weight if output_weight.shape[0] == 1 else gradient @ output_weight
            for layer in reversed(range(len(ctx.weights))):
                torch.ops.aten.threshold_backward.grad_input(gradient, activations[layer + 1], 0, grad_input=gradient)
                accumulate(layer, gradient, activations[layer])
                if layer or needs_grad[0]:
                    gradient = torch_private.onednn_linear(gradient, ctx.weights[layer].t(), None, "none")
            if needs_grad[0]:
                input_gradients.append(gradient)
        totals[0] = torch.cat(input_gradients) if needs_grad[0] else None
        return None, *totals


def _transposed_product(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ right. The matmul is twice as fast if the result's longer side is its columns."""
    return left.t() @ right if left.shape[1] <= right.shape[1] else (right.t() @ left).t()


def _tiles(values: Tensor) -> Sequence[Tensor]:
    return values.split(_TILE_ROWS) if values.shape[0] > _TILE_ROWS else [values]


def _differentiable_gradients(
    saved: Sequence[Tensor], needs_grad: Sequence[bool], output_gradient: Tensor
) -> list[Tensor | None]:
    """A backward pass that can itself be differentiated, as a gradient penalty needs."""
    values = saved[0].float()
    for weight, bias in zip(saved[1:-2:2], saved[2:-2:2], strict=True):
        values = nn.functional.linear(values, weight, bias).relu()
    differentiate = [needed and tensor.requires_grad for tensor, needed in zip(saved, needs_grad, strict=True)]
    sources = [tensor for tensor, needed in zip(saved, differentiate, strict=True) if needed]
    gradients = iter(
        torch.autograd.grad(nn.functional.linear(values, *saved[-2:]), sources, output_gradient, create_graph=True)
    )
    return [next(gradients) if needed else None for needed in differentiate]
