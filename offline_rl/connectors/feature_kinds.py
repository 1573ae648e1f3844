"""Classifies a space's leaves as images, embedded categories or vectors, and flattens the last kind."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from offline_rl.episodes.spaces import Leaf, Space, categories, from_leaves, leaves, shape_of, to_leaves

_MIN_IMAGE_SIDE = 8


class StackedImages(Box):
    """A space of stacked frames. It records its channel axis, which the stacked shape can make ambiguous."""

    channel_axis: int


def channel_axis(leaf: Leaf) -> int | None:
    """-1 or -3 for an image with channels last or first, 0 for one without channels, None for any other leaf."""
    shape = shape_of(leaf)
    if isinstance(leaf, StackedImages):
        return leaf.channel_axis
    if not isinstance(leaf, Box):
        return None
    if len(shape) == 2:
        return 0 if leaf.dtype == np.uint8 and min(shape) >= _MIN_IMAGE_SIDE else None
    if len(shape) != 3:
        return None
    channels_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
    if min(shape[1:] if channels_first else shape[:2]) < _MIN_IMAGE_SIDE:
        return None
    return -3 if channels_first else -1


def is_image(leaf: Leaf) -> bool:
    return channel_axis(leaf) is not None


def is_embedded(leaf: Leaf, one_hot_up_to: int | None) -> bool:
    is_category = isinstance(leaf, Discrete | MultiDiscrete)
    return is_category and one_hot_up_to is not None and int(categories(leaf)[0].max()) > one_hot_up_to


def vector_space(size: int) -> Box:
    return Box(-np.inf, np.inf, (size,), np.float32)


def vector_size(leaf: Leaf) -> int:
    return math.prod(shape_of(leaf)) if isinstance(leaf, Box | MultiBinary) else int(categories(leaf)[0].sum())


def as_vector(leaf: Leaf, values: Tensor) -> Tensor:
    """[..., *leaf shape] to floats [..., vector_size], with categories one-hot. float64 keeps its precision."""
    flat = values.reshape(*values.shape[: values.ndim - len(shape_of(leaf))], math.prod(shape_of(leaf)))
    if isinstance(leaf, Box | MultiBinary):
        return flat if flat.dtype == torch.float64 else flat.float()
    counts, starts = categories(leaf)
    one_hots = [
        flat[..., element, None] == torch.arange(start, start + count, device=flat.device)
        for element, (count, start) in enumerate(zip(counts.tolist(), starts.tolist(), strict=True))
    ]
    return torch.cat(one_hots, dim=-1).float()


def map_leaves(function: Any, space: Space, value: Any) -> Any:
    """Calls `function(leaf index, leaf space, tensor)` on each leaf, and returns the results in the same structure."""
    tensors = to_leaves(space, value, "")
    results = {
        name: function(index, leaf, tensors[name]) for index, (name, leaf) in enumerate(leaves(space, "").items())
    }
    return from_leaves(space, results, "")
