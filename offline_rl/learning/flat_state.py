"""The state of one or more learners in a few flat tensors, so that one kernel can update all of it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl.learning.learner import Learner

BLOCK = 64
"""Every tensor starts at a multiple of this many elements, since matmuls are faster on aligned memory."""


class Untraceable(Exception):
    """The objective must be trained eagerly. The message says why."""


class TensorLayout:
    """Where named tensors lie in a vector of whole blocks."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.blocks: dict[str, range] = {}
        self.size = 0
        for name, tensor in tensors.items():
            self.blocks[name] = range(self.size, self.size + math.ceil(tensor.numel() / BLOCK))
            self.size = self.blocks[name].stop

    def views(self, blocks: Tensor) -> dict[str, Tensor]:
        """Each named tensor as a view of `blocks`, which is [blocks, BLOCK]."""
        vector = blocks.view(-1)
        return {
            name: vector.narrow(0, self.blocks[name].start * BLOCK, shape.numel()).view(shape)
            for name, shape in self.shapes.items()
        }

    def per_block(self, values: Mapping[str, float], like: Tensor, dtype: torch.dtype) -> Tensor:
        """Spreads one value per tensor over its blocks, as [blocks] on the device of `like`."""
        return like.new_tensor([values[name] for name, blocks in self.blocks.items() for _ in blocks], dtype=dtype)


class OptimizedState(NamedTuple):
    """Weights, Adam's state and targets. Each is [learners, blocks, BLOCK], but `steps` is [learners, parameters]."""

    weights: Tensor
    first_moments: Tensor
    second_moments: Tensor
    steps: Tensor
    targets: Tensor


class TargetLink(NamedTuple):
    """A target network's parameter is Polyak-averaged towards `source` at `rate`, once in `every` updates."""

    source: str
    rate: float
    every: int


class FlatState:
    """The learners' tensors become views of it, so that they can still update, save and restore themselves.

    The learners must have the same networks and settings.
    """

    def __init__(self, learners: Sequence[Learner]) -> None:
        first = learners[0]
        parameters = dict(first.objective.named_parameters())
        names = {tensor: name for name, tensor in _tensors_of(first).items()}
        self.trained_names = [names[parameter] for parameter in first.trained_parameters]
        self.target_links = {
            names[target_parameter]: TargetLink(names[source_parameter], rate, every)
            for target, source, rate, every in first.objective.target_pairs
            for target_parameter, source_parameter in zip(target.parameters(), source.parameters(), strict=True)
        }
        self.buffer_sources = {names[target]: names[source] for target, source in first.target_buffer_pairs}
        sources = [link.source for link in self.target_links.values()]
        if self.target_links.keys() & {*sources, *self.trained_names}:
            raise Untraceable("one of its target networks is trained or has a target of its own")
        self.weights = TensorLayout({name: parameters[name] for name in (*self.trained_names, *sources)})
        self.targets = TensorLayout({name: parameters[name] for name in self.target_links})
        laid_out = self.weights.shapes | self.targets.shapes
        if any(parameters[name].dtype != torch.float32 for name in laid_out):
            raise Untraceable("not all of its parameters are float32")

        def zeros(*shape: int) -> Tensor:
            return first.trained_parameters[0].new_zeros(len(learners), *shape)

        weights, first_moments, second_moments = (zeros(self.weights.size, BLOCK) for _ in range(3))
        steps, targets = zeros(len(self.weights.shapes)), zeros(self.targets.size, BLOCK)
        self.optimized = OptimizedState(weights, first_moments, second_moments, steps, targets)
        self.buffers = {
            name: tensor.new_zeros(len(learners), *tensor.shape)
            for tensor, name in names.items()
            if name not in laid_out
        }
        """The buffers, and the parameters that are neither trained nor targets."""
        for row, learner in enumerate(learners):
            self._move_into_views(learner, row)

    def _move_into_views(self, learner: Learner, row: int) -> None:
        state = OptimizedState(*(stacked[row] for stacked in self.optimized))
        views = self.weights.views(state.weights) | self.targets.views(state.targets)
        views |= {name: buffer[row] for name, buffer in self.buffers.items()}
        pairs = [(tensor, views[name]) for name, tensor in _tensors_of(learner).items()]
        first_moments, second_moments = (
            self.weights.views(state.first_moments),
            self.weights.views(state.second_moments),
        )
        for index, (name, moments) in enumerate(zip(self.trained_names, learner.optimizer.moments, strict=True)):
            pairs += zip(moments, (state.steps[index], first_moments[name], second_moments[name]), strict=True)
        for tensor, view in pairs:
            tensor.data = view.copy_(tensor.data)

    def tensors(self) -> list[Tensor]:
        return [*self.optimized, *self.buffers.values()]

    def copy(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.tensors()]

    def restore(self, copies: Sequence[Tensor]) -> None:
        for tensor, copy in zip(self.tensors(), copies, strict=True):
            tensor.copy_(copy)


def _tensors_of(learner: Learner) -> dict[str, Tensor]:
    return dict(learner.objective.named_parameters()) | dict(learner.objective.named_buffers())
