"""From one step's observation to a vector of features."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.connectors.features import as_vector, channel_axis, is_embedded, is_image
from offline_rl.episodes.spaces import Leaf, Space, from_leaves, leaves, shape_of, to_leaves
from offline_rl.episodes.validation import tensor_dtype
from offline_rl.errors import InputError
from offline_rl.models.embedding import CategoryEmbedding
from offline_rl.references import Spec, resolve

_SMALLEST_MAP = 6


class ImageEncoder(nn.Module):
    """Halves the image with strided convolutions until it is small, whatever its size was."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._axis = channel_axis(leaf)
        channels, height, width = self._channels_first(torch.zeros(1, *shape_of(leaf))).shape[1:]
        layers: list[nn.Module] = []
        for depth in range(int(np.ceil(np.log2(max(height, width) / _SMALLEST_MAP)))):
            layers += [nn.Conv2d(channels, channels := min(16 << depth, 64), 3, stride=2, padding=1), nn.ReLU()]
        self.convolutions = nn.Sequential(*layers, nn.Flatten())

    def _channels_first(self, images: Tensor) -> Tensor:
        return images[:, None] if self._axis == 0 else images.movedim(-1, 1) if self._axis == -1 else images

    def forward(self, images: Tensor) -> Tensor:
        scaled = images / 255 if images.dtype == torch.uint8 else images.float()
        features: Tensor = self.convolutions(self._channels_first(scaled))
        return features


class DefaultEncoder(nn.Module):
    """Images go through a CNN each, and large categories through an embedding; the other leaves are joined on."""

    def __init__(self, space: Space, one_hot_up_to: int | None) -> None:
        super().__init__()
        self._space, self._leaves = space, list(leaves(space, "obs").values())
        self.images = nn.ModuleDict(
            {str(at): ImageEncoder(leaf) for at, leaf in enumerate(self._leaves) if is_image(leaf)}
        )
        self.embeddings = nn.ModuleDict(
            {
                str(at): CategoryEmbedding([leaf])
                for at, leaf in enumerate(self._leaves)
                if is_embedded(leaf, one_hot_up_to)
            }
        )

    def _features(self, at: int, values: Tensor) -> Any:
        if str(at) in self.embeddings:
            return self.embeddings[str(at)](values[..., None].flatten(1))
        return self.images[str(at)](values) if str(at) in self.images else as_vector(self._leaves[at], values)

    def forward(self, observations: Any) -> Tensor:
        tensors = (
            [observations] if isinstance(observations, Tensor) else to_leaves(self._space, observations, "obs").values()
        )
        parts: list[Tensor] = [self._features(at, values) for at, values in enumerate(tensors)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def make_encoder(space: Space, spec: Spec | None, one_hot_up_to: int | None) -> tuple[nn.Module, int]:
    """An encoder, and how many features it puts out. A user's is made as `Class(space, **arguments)`."""
    encoder = DefaultEncoder(space, one_hot_up_to) if spec is None else _own_encoder(space, spec)
    zeros = {
        name: torch.from_numpy(np.zeros((2, *shape_of(leaf)), tensor_dtype(leaf)))
        for name, leaf in leaves(space, "").items()
    }
    zeros = {name: leaf.float() if leaf.is_floating_point() else leaf for name, leaf in zeros.items()}
    with torch.no_grad():
        features = encoder.eval()(from_leaves(space, zeros, ""))
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        raise InputError(f"The encoder {type(encoder).__name__} must return a tensor shaped [rows, features].")
    return encoder.train(), features.shape[1]


def _own_encoder(space: Space, spec: Spec) -> nn.Module:
    found, arguments = resolve(spec["type"]), {key: value for key, value in spec.items() if key != "type"}
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"The encoder {spec['type']!r} is not a subclass of torch.nn.Module.")
    try:
        inspect.signature(found).bind(space, **arguments)
    except TypeError as error:
        raise InputError(
            f"The encoder {spec['type']!r} is made as Class(observation_space, **arguments): {error}."
        ) from None
    return found(space, **arguments)
