"""A small model of the policy that made a log."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.episodes.spaces import Leaf
from offline_rl.models.distributions import ActionDistribution, per_choice
from offline_rl.models.embedding import CategoryEmbedding
from offline_rl.models.mlp import MLP

_HIDDEN = (64, 64)
_SMALLEST_LOG_STD = -5.0


class BehaviourClone(nn.Module):
    """Standardised features to a distribution over actions. The linear term carries a trend on beyond the data."""

    def __init__(self, size: int, layout: ActionLayout, embedded: Sequence[Leaf] = ()) -> None:
        """After the `size` features come the values of the `embedded` categories."""
        super().__init__()
        self._size, self.embedding = size, CategoryEmbedding(embedded) if embedded else None
        size += 0 if self.embedding is None else self.embedding.size
        self._layout, self._widths = layout, [sum(layout.choices), layout.dimensions]
        self.linear = nn.Linear(size, sum(self._widths))
        self.mlp = MLP([size, *_HIDDEN], sum(self._widths))
        self.log_std = nn.Parameter(torch.full((layout.dimensions,), -1.0))
        for parameter in (*self.linear.parameters(), *self.mlp.output.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, action_mask: Tensor | None = None) -> ActionDistribution:
        if self.embedding is not None:
            features = torch.cat([features[:, : self._size], self.embedding(features[:, self._size :])], dim=1)
        layout, outputs = self._layout, self.linear(features) + self.mlp(features)
        scores, mean = outputs[:, : self._widths[0]], outputs[:, self._widths[0] :]
        logits = per_choice(scores, layout.choices, action_mask) if layout.choices else None
        log_std = self.log_std.clamp(min=_SMALLEST_LOG_STD)[None] if layout.dimensions else None
        return ActionDistribution(layout, logits, mean, log_std, False)
