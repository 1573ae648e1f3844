"""Value normalisation by an offset (`level`) and a scale (`unit`), so that the units of the rewards do not matter."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_EPSILON = 1e-6
_CONSTANT_REWARD_TOLERANCE = 0.01
"""Rewards count as constant if their standard deviation is below this fraction of their mean."""
_MIN_RELATIVE_SPREAD = 0.1
"""`reward_spread` is computed from at least this fraction of the mean reward."""


class RewardScale(nn.Module):
    """Normalises values: in the user's units, a value is `level + unit * prediction`. Unfitted, it is the identity.

    The offset `level` is the constant value with a mean TD error of zero, and the scale `unit` is the standard
    deviation of that error. Subtracting a constant from Q, unlike subtracting one from the rewards,
    leaves the optimal policy unchanged where episodes terminate.
    """

    level: Tensor
    unit: Tensor
    counting: Tensor
    """1 if every step pays the same and that reward serves as `unit`, so that predictions count steps; else 0."""
    span: Tensor
    """The typical magnitude of values, apart from their variation around the level, over `unit`. 0 until fitted."""
    reward_spread: Tensor
    """The standard deviation of one step's reward, over `unit`. Below 1 where rare terminations dominate the unit."""

    def __init__(self, *, counts_steps: bool = False, return_share: float = 0.0) -> None:
        """With `counts_steps`, a task that pays a constant reward until termination is scaled by that reward alone.

        The unit is at least `return_share` times the standard deviation of a sum of independent rewards over the
        effective horizon.
        """
        super().__init__()
        self._counts_steps, self._return_share = counts_steps, return_share
        for name, value in (("level", 0.0), ("unit", 1.0), ("counting", 0.0), ("span", 0.0), ("reward_spread", 1.0)):
            self.register_buffer(name, torch.tensor(value))

    def fit(self, targets: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fits the buffers to chunks of rewards and discounts, both [rows]."""
        count = terminals = 0
        # The running mean and scatter matrix of (reward, 1 - discount).
        mean = torch.zeros(2, dtype=torch.float64)
        scatter = torch.zeros(2, 2, dtype=torch.float64)
        for rewards, discounts in targets:
            rows = len(rewards)
            if rows == 0:
                continue
            chunk = torch.stack([rewards.cpu().double(), 1 - discounts.cpu().double()])
            shift = chunk.mean(dim=1) - mean
            scatter += chunk.cov(correction=0) * rows + shift.outer(shift) * count * rows / (count + rows)
            count += rows
            terminals += int((discounts == 0).sum())
            mean += shift * rows / count

        mean_reward, mean_decay = mean.tolist()
        reward_size = abs(mean_reward)
        reward_std = math.sqrt(scatter[0, 0] / max(count, 1))
        some_terminate = 0 < terminals < count
        # With a discount of 1 and no termination, no constant value fits.
        horizon = 1 / mean_decay if mean_decay > _EPSILON else 0.0
        level = mean_reward * horizon
        # The TD error of that constant value is reward - level * (1 - discount).
        coefficients = torch.tensor([1.0, -level], dtype=torch.float64)
        error_std = float((coefficients @ scatter @ coefficients / max(count, 1)).clamp(min=0).sqrt())
        unit = error_std if error_std > _EPSILON * reward_size else (reward_size or 1.0)
        unit = max(unit, self._return_share * math.sqrt(horizon) * reward_std)

        counting = self._counts_steps and some_terminate and reward_std < _CONSTANT_REWARD_TOLERANCE * reward_size
        if counting:
            level, unit = 0.0, reward_size
        self.counting.fill_(float(counting))
        self.level.fill_(level)
        self.unit.fill_(unit)
        # Where some steps terminate, the mean reward acts as a survival bonus. Elsewhere it must have no effect.
        if some_terminate:
            self.span.fill_(horizon * max(reward_std, reward_size) / unit)
            spread = max(reward_std, _MIN_RELATIVE_SPREAD * reward_size) / unit
            self.reward_spread.fill_(1 if spread == 0 else min(spread, 1))
        else:
            self.span.fill_(horizon)
            self.reward_spread.fill_(1)

    def target(self, rewards: Tensor, discounts: Tensor, next_predictions: Tensor) -> Tensor:
        """The normalised TD target, `reward + discount * next value`. All [rows]; the discount is 0 at a terminal."""
        return (rewards + (discounts - 1) * self.level) / self.unit + discounts * next_predictions

    def value(self, predictions: Tensor) -> Tensor:
        """Converts normalised predictions to the user's units."""
        return self.level + self.unit * predictions
