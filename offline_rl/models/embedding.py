"""Embeddings for categories that have too many values to be one-hot."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.episodes.spaces import Leaf, categories

_EMBEDDING_SIZE = 16
_INITIAL_STD = 0.05
"""Small, so that a rare value's embedding starts near zero, and not as a random code that the network can memorise."""


class CategoryEmbedding(nn.Module):
    """Embeds each element of these leaves, in order, and concatenates the results: [rows, elements] to [rows, size]."""

    starts: Tensor
    lasts: Tensor
    """Each element's largest zero-based index."""
    offsets: Tensor

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        counts, starts = map(np.concatenate, zip(*map(categories, leaves), strict=True))
        for name, values in (("starts", starts), ("lasts", counts - 1), ("offsets", np.cumsum(counts) - counts)):
            self.register_buffer(name, torch.from_numpy(values), persistent=False)
        self.weight = nn.Parameter(_INITIAL_STD * torch.randn(int(counts.sum()), _EMBEDDING_SIZE))
        self.size = _EMBEDDING_SIZE * len(counts)

    def forward(self, values: Tensor) -> Tensor:
        # Padding, and a word that an exported policy does not know, may lie outside the space.
        indices = torch.minimum((values.long() - self.starts).clamp(min=0), self.lasts)
        return nn.functional.embedding(indices + self.offsets, self.weight).flatten(1)
