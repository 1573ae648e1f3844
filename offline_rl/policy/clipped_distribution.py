"""The distribution of actions that are clipped to their bounds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.action_pieces import UnsquashActions
from offline_rl.connectors.module_pipelines import Connectors
from offline_rl.connectors.relative_actions import RelativeActions
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Space, leaves, shape_of
from offline_rl.models.distributions import ActionDistribution
from offline_rl.policy.fallback import SwitchedDistribution


def network_action_bounds(connectors: Connectors) -> tuple[Tensor, Tensor]:
    """The low and high bounds of packed actions. A half-bounded number is standardised, and its bound with it."""

    def shapes(space: Space) -> dict[str, tuple[int, ...]]:
        return {name: shape_of(leaf) for name, leaf in leaves(space, "action").items()}

    layout, recorded = connectors.layout, ActionLayout(connectors.setup.action_space)
    # The bounds of a relative action depend on the observation.
    is_relative = any(isinstance(piece, RelativeActions) for piece in connectors.module_to_env)
    if layout.within_unit_box or is_relative or shapes(layout.space) != shapes(recorded.space):
        return layout.bounds()
    window = Window({"mask": torch.ones(2, 1), "action": recorded.unpack(torch.stack(recorded.bounds())[:, None])})
    for piece in connectors.module_to_env:
        if isinstance(piece, UnsquashActions):
            piece.inverse(window)
    low, high = layout.pack(window["action"])[:, 0]
    return low, high


@dataclass(frozen=True)
class ClippedDistribution:
    """A draw beyond a bound has the probability of all that lies beyond it, as the estimators assume."""

    unclipped: ActionDistribution | SwitchedDistribution
    layout: ActionLayout
    bounds: tuple[Tensor, Tensor]

    def greedy(self) -> Tensor:
        return self.unclipped.greedy()

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        actions = self.unclipped.sample(noise)[0]
        return actions, self.log_prob(actions)

    def log_prob(self, actions: Tensor) -> Tensor:
        low, high = self.bounds
        choice_count = len(self.layout.choices)
        return self.unclipped.log_prob(actions.clamp(low, high), (low[choice_count:], high[choice_count:]))
