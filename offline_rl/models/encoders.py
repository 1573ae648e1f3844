"""Encoders, which map one step's observation to a feature vector."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.code_references import Spec, resolve
from offline_rl.connectors.feature_kinds import as_vector, channel_axis, is_embedded, is_image
from offline_rl.episodes.spaces import Leaf, Space, from_leaves, leaves, shape_of, to_leaves
from offline_rl.episodes.validation import tensor_dtype
from offline_rl.errors import InputError
from offline_rl.models.embedding import CategoryEmbedding

_MAX_FINAL_MAP_SIDE = 6


class ImageEncoder(nn.Module):
    """A CNN for images of any size: stride-2 convolutions, repeated until the feature map is small."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._channel_axis = channel_axis(leaf)
        channels, height, width = self._channels_first(torch.zeros(1, *shape_of(leaf))).shape[1:]
        layers: list[nn.Module] = []
        for depth in range(int(np.ceil(np.log2(max(height, width) / _MAX_FINAL_MAP_SIDE)))):
            out_channels = min(16 << depth, 64)
            layers += [nn.Conv2d(channels, out_channels, 3, stride=2, padding=1), nn.ReLU()]
            channels = out_channels
        self.convolutions = nn.Sequential(*layers, nn.Flatten())

    def _channels_first(self, images: Tensor) -> Tensor:
        if self._channel_axis == 0:
            return images[:, None]
        return images.movedim(-1, 1) if self._channel_axis == -1 else images

    def forward(self, images: Tensor) -> Tensor:
        scaled = images / 255 if images.dtype == torch.uint8 else images.float()
        features: Tensor = self.convolutions(self._channels_first(scaled))
        return features


class DefaultEncoder(nn.Module):
    """Concatenates a CNN's features per image, an embedding per large category, and the other leaves as vectors."""

    def __init__(self, space: Space, one_hot_up_to: int | None) -> None:
        super().__init__()
        self._space = space
        self._leaves = list(leaves(space, "obs").values())
        self.images = nn.ModuleDict(
            {str(index): ImageEncoder(leaf) for index, leaf in enumerate(self._leaves) if is_image(leaf)}
        )
        self.embeddings = nn.ModuleDict(
            {
                str(index): CategoryEmbedding([leaf])
                for index, leaf in enumerate(self._leaves)
                if is_embedded(leaf, one_hot_up_to)
            }
        )

    def learned_size(self, index: int) -> int | None:
        """How many features an image or an embedded leaf has. None for a leaf that is passed on as a vector."""
        if str(index) not in self.images and str(index) not in self.embeddings:
            return None
        return int(self._features(index, torch.zeros(1, *shape_of(self._leaves[index]))).shape[1])

    def _features(self, index: int, values: Tensor) -> Any:
        if str(index) in self.embeddings:
            return self.embeddings[str(index)](values[..., None].flatten(1))
        if str(index) in self.images:
            return self.images[str(index)](values)
        return as_vector(self._leaves[index], values)

    def forward(self, observations: Any) -> Tensor:
        tensors = (
            [observations] if isinstance(observations, Tensor) else to_leaves(self._space, observations, "obs").values()
        )
        features: list[Tensor] = [self._features(index, values) for index, values in enumerate(tensors)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=-1)


def make_encoder(space: Space, spec: Spec | None, one_hot_up_to: int | None) -> tuple[nn.Module, int]:
    """An encoder and its output size. A user's encoder is created as `Class(space, **arguments)`."""
    encoder = DefaultEncoder(space, one_hot_up_to) if spec is None else _user_encoder(space, spec)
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


def _user_encoder(space: Space, spec: Spec) -> nn.Module:
    encoder_class = resolve(spec["type"])
    arguments = {key: value for key, value in spec.items() if key != "type"}
    if not (isinstance(encoder_class, type) and issubclass(encoder_class, nn.Module)):
        raise InputError(f"The encoder {spec['type']!r} is not a subclass of torch.nn.Module.")
    try:
        inspect.signature(encoder_class).bind(space, **arguments)
    except TypeError as error:
        raise InputError(
            f"The encoder {spec['type']!r} is made as Class(observation_space, **arguments): {error}."
        ) from None
    return encoder_class(space, **arguments)
