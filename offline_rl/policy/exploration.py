"""Epsilon-greedy exploration: a share of random actions, with the probability of whichever action is taken."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.errors import InputError
from offline_rl.models.distributions import ActionDistribution, per_choice
from offline_rl.policy.clipped_distribution import ClippedDistribution
from offline_rl.policy.fallback import SwitchedDistribution


class Exploration(NamedTuple):
    share: float
    is_random: Tensor
    """bool [rows], true with probability `share`."""


@dataclass(frozen=True)
class ExploringDistribution:
    """The policy's action, or in the random rows one that is uniform over the allowed actions."""

    policy: ActionDistribution | SwitchedDistribution | ClippedDistribution
    samples: bool
    """Whether the policy draws its action. If not, a continuous action has no density, and gets NaN."""
    has_density: bool
    """False for a flow, whose drawn actions get NaN too."""
    layout: ActionLayout
    action_mask: Tensor | None
    exploration: Exploration

    def greedy(self) -> Tensor:
        return self.policy.greedy()

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        share, is_random = self.exploration
        intended = self.policy.sample(noise)[0] if self.samples else self.policy.greedy()
        random, uniform_probability = self._uniform(noise)
        actions = torch.where(is_random if intended.ndim == 1 else is_random[:, None], random, intended)
        if self.samples and self.has_density:
            policy_probability = self.policy.log_prob(actions).exp()
            # An unsquashed Gaussian may draw beyond the bounds, where no random action lies.
            uniform_probability = uniform_probability * (self.layout.split(actions)[1].abs() < 1).all(dim=1)
        elif self.layout.dimensions:
            policy_probability = torch.full_like(uniform_probability, math.nan)
        else:
            policy_probability = (actions == intended).reshape(len(actions), -1).all(dim=1).float()
        return actions, ((1 - share) * policy_probability + share * uniform_probability).log()

    def _uniform(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Random actions from standard normal noise, and the probability that every allowed action has."""
        layout, choice_count = self.layout, len(self.layout.choices)
        if not layout.within_unit_box:
            raise InputError("explore draws actions between their bounds, but this policy's have none.")
        probability = torch.full((len(noise),), 0.5**layout.dimensions)
        choices = None
        if layout.choices:
            logits = per_choice(torch.zeros(len(noise), sum(layout.choices)), layout.choices, self.action_mask)
            cumulative = (logits == 0).cumsum(dim=2)
            allowed = cumulative[..., -1]
            rank = (torch.special.ndtr(noise[:, :choice_count]) * allowed).long().minimum(allowed - 1)
            choices = (cumulative <= rank[..., None]).sum(dim=2)
            probability = probability / allowed.prod(dim=1)
        continuous = 2 * torch.special.ndtr(noise[:, choice_count:]) - 1 if layout.dimensions else None
        return layout.join(choices, continuous), probability
