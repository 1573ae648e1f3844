"""Learned vectors for categories that have too many values to be one-hot."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.episodes.spaces import Leaf, categories

_WIDTH = 16
_FIRST_SPREAD = 0.05
"""Small, so that a rare value starts as no evidence, and not as a random code to be memorised."""


class CategoryEmbedding(nn.Module):
    """[rows, elements] to [rows, size], for the elements of these leaves in order."""

    starts: Tensor
    lasts: Tensor
    offsets: Tensor

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        counts, starts = map(np.concatenate, zip(*map(categories, leaves), strict=True))
        for name, values in (("starts", starts), ("lasts", counts - 1), ("offsets", np.cumsum(counts) - counts)):
            self.register_buffer(name, torch.from_numpy(values), persistent=False)
        self.weight = nn.Parameter(_FIRST_SPREAD * torch.randn(int(counts.sum()), _WIDTH))
        self.size = _WIDTH * len(counts)

    def forward(self, values: Tensor) -> Tensor:
        # Padding, and a word that an exported policy does not know, may lie outside the space.
        indices = torch.minimum((values.long() - self.starts).clamp(min=0), self.lasts)
        return nn.functional.embedding(indices + self.offsets, self.weight).flatten(1)
