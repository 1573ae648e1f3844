"""Any action space as the network sees it: some choices, then some real numbers."""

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

    Choices count from 0. A single choice has no last axis.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        found = leaves(space, "action")
        self._discrete = {name: leaf for name, leaf in found.items() if not isinstance(leaf, Box)}
        self._continuous = {name: leaf for name, leaf in found.items() if isinstance(leaf, Box)}
        self.choices = category_counts(space)
        """How many values each choice has."""
        self.dimensions = sum(math.prod(shape_of(leaf)) for leaf in self._continuous.values())
        self.width = len(self.choices) + self.dimensions
        self.within_unit_box = all(
            (leaf.low == -1).all() and (leaf.high == 1).all() for leaf in self._continuous.values()
        )

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Of a packed action: two of [width]."""
        boxes = [leaf for leaf in self._continuous.values() if isinstance(leaf, Box)]
        low = [0] * len(self.choices) + [float(own) for box in boxes for own in box.low.flat]
        high = [count - 1 for count in self.choices] + [float(own) for box in boxes for own in box.high.flat]
        return torch.tensor(low, dtype=torch.float32), torch.tensor(high, dtype=torch.float32)

    def join(self, choices: Tensor | None, numbers: Tensor | None) -> Tensor:
        if numbers is not None:
            return numbers if choices is None else torch.cat([choices.to(numbers.dtype), numbers], dim=-1)
        assert choices is not None
        return choices.squeeze(-1) if self.width == 1 else choices

    def split(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """int64 [..., choices] and [..., dimensions]."""
        if self.width == 1 and self.choices:
            packed = packed.unsqueeze(-1)
        return packed[..., : len(self.choices)].long(), packed[..., len(self.choices) :]

    def pack(self, action: Any) -> Tensor:
        """From nested [trajectories, time, ...]."""
        flat = {
            name: leaf.reshape(*leaf.shape[:2], -1) for name, leaf in to_leaves(self.space, action, "action").items()
        }
        choices = [
            flat[name].long() - torch.as_tensor(categories(leaf)[1], device=flat[name].device)
            for name, leaf in self._discrete.items()
        ]
        numbers = [flat[name].float() for name in self._continuous]
        return self.join(torch.cat(choices, -1) if choices else None, torch.cat(numbers, -1) if numbers else None)

    def unpack(self, packed: Tensor) -> Any:
        tensors = {}
        groups: tuple[Mapping[str, Leaf], ...] = (self._discrete, self._continuous)
        for group, values in zip(groups, self.split(packed), strict=True):
            start = 0
            for name, leaf in group.items():
                own = values[..., start : (start := start + math.prod(shape_of(leaf)))]
                if not isinstance(leaf, Box):
                    own = own + torch.as_tensor(categories(leaf)[1], device=own.device)
                tensors[name] = own.reshape(own.shape[:-1] + shape_of(leaf))
        return from_leaves(self.space, tensors, "action")
