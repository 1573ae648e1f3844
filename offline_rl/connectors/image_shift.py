"""An input piece that augments images in training."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from offline_rl.code_references import checked
from offline_rl.connectors.feature_kinds import channel_axis, is_image, map_leaves
from offline_rl.connectors.piece import InputPiece, Setup
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Leaf, Space, describe, leaves
from offline_rl.errors import InputError


class RandomShift(InputPiece, built_in="random_shift"):
    """In training, moves each image by up to `pixels` each way, and repeats its edge. Otherwise it does nothing.

    The frames that one camera has in a sample move together, so that the shift does not look like motion.
    Kostrikov et al. 2020, "Image Augmentation Is All You Need".
    """

    @checked
    def __init__(self, pixels: PositiveInt = 4) -> None:
        super().__init__()
        self.pixels = pixels

    def build(self, setup: Setup) -> Space:
        self._space = setup.observation_space
        if not any(map(is_image, leaves(self._space, "obs").values())):
            raise InputError(f"{self.name}: the observation has no image. It is {describe(self._space)}.")
        return self._space

    def forward(self, window: Window) -> None:
        if (rng := window.rng) is None:
            return

        def shift(index: int, leaf: Leaf, images: Tensor) -> Tensor:
            if not is_image(leaf):
                return images
            for axis in (-3, -2) if channel_axis(leaf) == -1 else (-2, -1):
                offsets = rng.integers(-self.pixels, self.pixels, len(images), endpoint=True)
                images = shifted(images, axis, torch.from_numpy(offsets).to(images.device))
            return images

        window["obs"] = map_leaves(shift, self._space, window["obs"])


def shifted(images: Tensor, axis: int, offsets: Tensor) -> Tensor:
    """Reads each of [samples, ...] from `offsets` [samples] further along the axis, and beyond an edge from that."""
    size = images.shape[axis]
    sources = (torch.arange(size, device=images.device) + offsets[:, None]).clamp(0, size - 1)
    shape = [len(images)] + [1] * (images.ndim - 1)
    shape[axis] = size
    return images.gather(axis, sources.view(shape).expand_as(images))
