"""Packs any action space into one tensor: the discrete components ("choices"), then the continuous dimensions."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Box
from torch import Tensor

from offline_rl.episodes.spaces import (
    Leaf,
    Space,
    categories,
    category_counts,
    from_leaves,
    leaves,
    shape_of,
    to_leaves,
)


class ActionLayout:
    """A packed action is [..., choices + dimensions]: int64 if there are only choices, else float32.

    Choices are zero-based indices. An action that is a single choice has no last axis.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        action_leaves = leaves(space, "action")
        self._discrete = {name: leaf for name, leaf in action_leaves.items() if not isinstance(leaf, Box)}
        self._continuous = {name: leaf for name, leaf in action_leaves.items() if isinstance(leaf, Box)}
        self.choices = category_counts(space)
        """How many values each choice has."""
        self.starts = [int(start) for leaf in self._discrete.values() for start in categories(leaf)[1]]
        """Each choice's first value."""
        self.dimensions = sum(math.prod(shape_of(leaf)) for leaf in self._continuous.values())
        self.width = len(self.choices) + self.dimensions
        self.within_unit_box = all(
            (leaf.low == -1).all() and (leaf.high == 1).all() for leaf in self._continuous.values()
        )

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lower and upper bounds of a packed action, each [width]."""
        boxes = [leaf for leaf in self._continuous.values() if isinstance(leaf, Box)]
        low = [0] * len(self.choices) + [float(bound) for box in boxes for bound in box.low.flat]
        high = [count - 1 for count in self.choices] + [float(bound) for box in boxes for bound in box.high.flat]
        return torch.tensor(low, dtype=torch.float32), torch.tensor(high, dtype=torch.float32)

    def repeated(self, steps: int) -> "ActionLayout":
        """That of a chunk: `steps` packed continuous actions, one after another."""
        if steps == 1:
            return self
        low, high = (bound.repeat(steps).numpy() for bound in self.bounds())
        return ActionLayout(Box(low, high))

    def join(self, choices: Tensor | None, continuous: Tensor | None) -> Tensor:
        if continuous is not None:
            return continuous if choices is None else torch.cat([choices.to(continuous.dtype), continuous], dim=-1)
        assert choices is not None
        return choices.squeeze(-1) if self.width == 1 else choices

    def split(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `join`: int64 choices [..., choices] and continuous values [..., dimensions]."""
        if self.width == 1 and self.choices:
            packed = packed.unsqueeze(-1)
        return packed[..., : len(self.choices)].long(), packed[..., len(self.choices) :]

    def pack(self, action: Any) -> Tensor:
        """Packs a nested action whose leaves are [trajectories, time, ...]."""
        flat = {
            name: leaf.reshape(*leaf.shape[:2], -1) for name, leaf in to_leaves(self.space, action, "action").items()
        }
        choices = [
            flat[name].long() - torch.as_tensor(categories(leaf)[1], device=flat[name].device)
            for name, leaf in self._discrete.items()
        ]
        continuous = [flat[name].float() for name in self._continuous]
        return self.join(torch.cat(choices, -1) if choices else None, torch.cat(continuous, -1) if continuous else None)

    def unpack(self, packed: Tensor) -> Any:
        tensors = {}
        groups: tuple[Mapping[str, Leaf], ...] = (self._discrete, self._continuous)
        for group, values in zip(groups, self.split(packed), strict=True):
            start = 0
            for name, leaf in group.items():
                stop = start + math.prod(shape_of(leaf))
                tensor = values[..., start:stop]
                if not isinstance(leaf, Box):
                    tensor = tensor + torch.as_tensor(categories(leaf)[1], device=tensor.device)
                tensors[name] = tensor.reshape(tensor.shape[:-1] + shape_of(leaf))
                start = stop
        return from_leaves(self.space, tensors, "action")


def added_choices(known: ActionLayout, wider: ActionLayout) -> list[tuple[int, int]]:
    """For each choice, how many values `wider` has before those that are `known`, and how many after them."""
    return [
        (start - wider_start, wider_start + wider_count - start - count)
        for start, count, wider_start, wider_count in zip(
            known.starts, known.choices, wider.starts, wider.choices, strict=True
        )
    ]
