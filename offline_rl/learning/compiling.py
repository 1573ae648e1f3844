"""Compiles a traced graph into few kernels. At these sizes a GPU's time goes by their number, not by the arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from offline_rl.learning.tracing import trace
from offline_rl.private_apis import torch_private

aten = torch.ops.aten
_THIN = 8
_MOST_BATCHED_NUMBERS = 2**18
_OPTIONS = {"deterministic": True, "shape_padding": False}
"""No kernel that rounds differently is chosen by timing, so that a run repeats."""


def compiled(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """For inputs with these shapes and strides."""
    rewritten = {aten.addmm.default: _addmm, aten.mm.default: _mm, aten.bmm.default: _mm}
    graph = trace(torch.func.functionalize(function), inputs, decomposition_table=rewritten)
    return torch_private.inductor_compile(batch_products(graph), inputs, _OPTIONS)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """Apart from the product, the bias fuses with the activation."""
    return left.mm(right) + bias if beta == alpha == 1 else NotImplemented


def _mm(left: Tensor, right: Tensor) -> Any:
    """A thin product, as a sum, fuses with its neighbours."""
    if min(*left.shape[-2:], right.shape[-1]) >= _THIN or left.dtype != torch.float32:
        return NotImplemented
    return (left[..., None] * right[..., None, :, :]).sum(dim=-2)


def batch_products(module: fx.GraphModule) -> fx.GraphModule:
    """Makes one batched product of those that have the same shape and are equally deep, as in critics and targets.

    The graph may change tensors in place only by copying to its inputs at the end.
    """
    depths: dict[fx.Node, int] = {}
    groups: defaultdict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in module.graph.nodes:
        is_product = node.target is aten.mm.default
        depths[node] = max((depths[source] for source in node.all_input_nodes), default=0) + is_product
        if is_product:
            operands = [operand.meta["val"] for operand in node.args]
            if max(tensor.numel() for tensor in (*operands, node.meta["val"])) <= _MOST_BATCHED_NUMBERS:
                groups[depths[node], *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in operands)].append(
                    node
                )
    batches = {node: group for group in groups.values() if len(group) > 1 for node in group}

    def position(node: fx.Node) -> tuple[int, ...]:
        comes_last = node.op == "output", node.target is aten.copy_.default
        return node.op != "placeholder", *comes_last, depths[node], node.target is not aten.mm.default

    graph = fx.Graph()
    copies: dict[Any, fx.Node] = {}

    def stacked(operands: Sequence[Any]) -> fx.Node:
        transposed = operands[0].meta["val"].stride(1) != 1
        parts = [
            graph.call_function(aten.t.default, (copies[node],)) if transposed else copies[node] for node in operands
        ]
        stack = graph.call_function(aten.stack.default, (parts,))
        return graph.call_function(aten.transpose.int, (stack, 1, 2)) if transposed else stack

    for node in sorted(module.graph.nodes, key=position):
        if node not in batches:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node not in copies:
            sides = zip(*(member.args for member in batches[node]), strict=True)
            product = graph.call_function(aten.bmm.default, tuple(map(stacked, sides)))
            for number, member in enumerate(batches[node]):
                copies[member] = graph.call_function(aten.select.int, (product, 0, number))
    return fx.GraphModule(module, graph)
