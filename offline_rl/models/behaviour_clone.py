"""A small model of the behaviour policy, the one that recorded the data."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.episodes.spaces import Leaf
from offline_rl.models.distributions import ActionDistribution, per_choice
from offline_rl.models.embedding import CategoryEmbedding
from offline_rl.models.mlp import MLP

_HIDDEN = (64, 64)
_MIN_LOG_STD = -5.0


class BehaviourClone(nn.Module):
    """Standardised features to an action distribution: an MLP, plus a linear term that extrapolates beyond the data."""

    def __init__(self, size: int, layout: ActionLayout, embedded: Sequence[Leaf] = ()) -> None:
        """An input row is `size` features, followed by the values of the `embedded` categories."""
        super().__init__()
        self._size = size
        self.embedding = CategoryEmbedding(embedded) if embedded else None
        if self.embedding is not None:
            size += self.embedding.size
        self._layout = layout
        self._output_sizes = [sum(layout.choices), layout.dimensions]
        self.linear = nn.Linear(size, sum(self._output_sizes))
        self.mlp = MLP([size, *_HIDDEN], sum(self._output_sizes))
        self.log_std = nn.Parameter(torch.full((layout.dimensions,), -1.0))
        for parameter in (*self.linear.parameters(), *self.mlp.output.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, action_mask: Tensor | None = None) -> ActionDistribution:
        if self.embedding is not None:
            features = torch.cat([features[:, : self._size], self.embedding(features[:, self._size :])], dim=1)
        layout = self._layout
        outputs = self.linear(features) + self.mlp(features)
        scores, mean = outputs[:, : self._output_sizes[0]], outputs[:, self._output_sizes[0] :]
        logits = per_choice(scores, layout.choices, action_mask) if layout.choices else None
        log_std = self.log_std.clamp(min=_MIN_LOG_STD)[None] if layout.dimensions else None
        return ActionDistribution(layout, logits, mean, log_std, squashed=False)
