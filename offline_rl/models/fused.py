"""A perceptron as one differentiable operation on oneDNN, for the CPUs on which that is faster than torch's layers."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_FEWEST_ROWS = 64
"""Below this, as when acting, there is nothing to gain."""


@cache
def _pays(dtype: torch.dtype) -> bool:
    """Decided by the hardware and never by timing, so that a run is repeated bit for bit."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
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
        and torch._C._get_mkldnn_enabled()
        and _pays(_precision())
    )


def perceptron(values: Tensor, layers: Sequence[nn.Linear]) -> Tensor:
    """ReLU after each layer but the last, which is computed in float32."""
    parameters, dtype = [own for layer in layers for own in (layer.weight, layer.bias)], _precision()
    with nullcontext() if dtype == torch.float32 else torch.autocast("cpu", enabled=False):
        outputs: Tensor = _Perceptron.apply(dtype, values, *parameters)  # type: ignore[no-untyped-call]
    return outputs


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(values, weight, bias, activation, [], "")
    return outputs


class _Perceptron(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, values: Tensor, *parameters: Tensor) -> Tensor:
        hidden = [own.to(dtype) for own in parameters[:-2]]
        ctx.weights, inputs = hidden[::2], [values.to(dtype)]
        for weight, bias in zip(hidden[::2], hidden[1::2], strict=True):
            inputs.append(_linear(inputs[-1], weight, bias, "relu"))
        last = inputs[-1].float()
        ctx.save_for_backward(values, *parameters, *inputs, last)
        return nn.functional.linear(last, *parameters[-2:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        given, (*inputs, last) = ctx.saved_tensors[: len(wanted)], ctx.saved_tensors[len(wanted) :]
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(given, wanted, gradient)
        found: list[Tensor | None] = [None] * len(wanted)
        if wanted[-2] or wanted[-1]:
            found[-2:] = gradient.t() @ last, gradient.sum(dim=0)
        gradient, weight = gradient.to(inputs[0].dtype), given[-2].to(inputs[0].dtype)
        gradient = gradient * weight if weight.shape[0] == 1 else gradient @ weight
        for layer in reversed(range(len(ctx.weights))):
            torch.ops.aten.threshold_backward.grad_input(gradient, inputs[layer + 1], 0, grad_input=gradient)
            if wanted[(at := 1 + 2 * layer)] or wanted[at + 1]:
                found[at : at + 2] = gradient.t() @ inputs[layer], gradient.sum(dim=0)
            if layer or wanted[0]:
                gradient = _linear(gradient, ctx.weights[layer].t(), None, "none")
        found[0] = gradient if wanted[0] else None
        return None, *found


def _differentiable_gradients(given: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
    """For a loss that holds a gradient, as a gradient penalty does."""
    values = given[0].float()
    for weight, bias in zip(given[1:-2:2], given[2:-2:2], strict=True):
        values = nn.functional.linear(values, weight, bias).relu()
    asked = [needed and own.requires_grad for own, needed in zip(given, wanted, strict=True)]
    sources = [own for own, needed in zip(given, asked, strict=True) if needed]
    found = iter(torch.autograd.grad(nn.functional.linear(values, *given[-2:]), sources, gradient, create_graph=True))
    return [next(found) if needed else None for needed in asked]
