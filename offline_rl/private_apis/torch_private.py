"""torch's private names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
fused_adam_: Callable[..., None] = torch._fused_adam_

# The public `torch.backends` flags cannot be set once a program has frozen them.
onednn_enabled = torch._C._get_mkldnn_enabled
set_onednn_enabled = torch._C._set_mkldnn_enabled
set_cudnn_enabled = torch._C._set_cudnn_enabled


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def in_place_changes(tensor: Tensor) -> int:
    """A counter that every in-place operation raises."""
    return tensor._version


def plain_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """A module's attributes, without the dicts in which torch keeps its parameters and buffers."""
    return {name: value for name, value in vars(module).items() if name not in ("_parameters", "_buffers")}


def onednn_has_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """A linear layer and its activation, "relu" or "none", in one kernel."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, activation, [], "")
    return outputs


def trace_on_fake_tensors(function: Callable[..., Any], inputs: Sequence[Tensor], **options: Any) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    graph: fx.GraphModule = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True, **options)(*inputs)
    return graph


def inductor_compile(graph: fx.GraphModule, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Callable[..., Any]:
    """Options that this version of torch lacks are left out."""
    from torch import _inductor

    known = _inductor.list_options()
    supported = {name: value for name, value in options.items() if name in known}
    compiled: Callable[..., Any] = _inductor.compile(graph, list(inputs), supported)
    return compiled
