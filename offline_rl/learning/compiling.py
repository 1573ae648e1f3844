"""Compiles a traced graph into few kernels. Small networks on a GPU are bound by kernel launches, not arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from offline_rl.learning.tracing import trace
from offline_rl.private_apis import torch_private

aten = torch.ops.aten
_MIN_MATMUL_SIZE = 8
_MAX_BATCHED_ELEMENTS = 2**18
_INDUCTOR_OPTIONS = {"deterministic": True, "shape_padding": False}
"""Autotuning must not choose between kernels that round differently, or runs would not be reproducible."""


def compiled(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Compiles the function with Inductor, for inputs of these shapes and strides."""
    decompositions = {aten.addmm.default: _addmm, aten.mm.default: _mm, aten.bmm.default: _mm}
    graph = trace(torch.func.functionalize(function), inputs, decomposition_table=decompositions)
    return torch_private.inductor_compile(batch_products(graph), inputs, _INDUCTOR_OPTIONS)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """Splits the bias from the matmul, so that it can fuse with the activation."""
    return left.mm(right) + bias if beta == alpha == 1 else NotImplemented


def _mm(left: Tensor, right: Tensor) -> Any:
    """Writes a matmul with a small dimension as multiply and sum, which can fuse with neighbouring operations."""
    if min(*left.shape[-2:], right.shape[-1]) >= _MIN_MATMUL_SIZE or left.dtype != torch.float32:
        return NotImplemented
    return (left[..., None] * right[..., None, :, :]).sum(dim=-2)


def batch_products(module: fx.GraphModule) -> fx.GraphModule:
    """Merges matmuls of the same shape and depth in the graph, as in twin critics and their targets, into one bmm.

    The graph's only in-place operations must be copies to its inputs at the end.
    """
    depths: dict[fx.Node, int] = {}
    groups: defaultdict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in module.graph.nodes:
        is_product = node.target is aten.mm.default
        depths[node] = max((depths[source] for source in node.all_input_nodes), default=0) + is_product
        if is_product:
            operands = [operand.meta["val"] for operand in node.args]
            if max(tensor.numel() for tensor in (*operands, node.meta["val"])) <= _MAX_BATCHED_ELEMENTS:
                layouts = ((tensor.shape, tensor.stride(), tensor.dtype) for tensor in operands)
                groups[depths[node], *layouts].append(node)
    group_of = {node: group for group in groups.values() if len(group) > 1 for node in group}

    def sort_key(node: fx.Node) -> tuple[int, ...]:
        comes_last = node.op == "output", node.target is aten.copy_.default
        return node.op != "placeholder", *comes_last, depths[node], node.target is not aten.mm.default

    graph = fx.Graph()
    copies: dict[Any, fx.Node] = {}

    def stacked(operands: Sequence[Any]) -> fx.Node:
        transposed = operands[0].meta["val"].stride(1) != 1
        matrices = [
            graph.call_function(aten.t.default, (copies[node],)) if transposed else copies[node] for node in operands
        ]
        stack = graph.call_function(aten.stack.default, (matrices,))
        return graph.call_function(aten.transpose.int, (stack, 1, 2)) if transposed else stack

    for node in sorted(module.graph.nodes, key=sort_key):
        if node not in group_of:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node not in copies:
            sides = zip(*(member.args for member in group_of[node]), strict=True)
            product = graph.call_function(aten.bmm.default, tuple(map(stacked, sides)))
            for index, member in enumerate(group_of[node]):
                copies[member] = graph.call_function(aten.select.int, (product, 0, index))
    return fx.GraphModule(module, graph)
