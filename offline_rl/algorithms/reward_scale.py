"""The level and the unit in which values are learned, so that the units of the rewards do not matter."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_ROUNDING, _SAME_REWARD, _LEAST_SPREAD = 1e-6, 0.01, 0.1


class RewardScale(nn.Module):
    """A value in the user's units is `level + unit * prediction`. Until it is fitted, it changes nothing.

    For targets of the form `reward + discount * next value`, `level` is the constant value with a mean error of zero,
    and `unit` is the standard deviation of that error. Subtracting a constant from Q, unlike subtracting one from the
    rewards, leaves the best policy as it is where episodes terminate.
    """

    level: Tensor
    unit: Tensor
    counting: Tensor
    """1 if predictions count steps, and else 0."""
    span: Tensor
    """The size that values have beside their spread around the level, in the unit. It is 0 until fitted."""
    reward_spread: Tensor
    """How much one step's reward varies, in the unit. Below 1 where rare terminations make up most of the unit."""

    def __init__(self, *, counts_steps: bool = False, return_share: float = 0.0) -> None:
        """With `counts_steps`, a reward that every step pays until termination is the unit, and the level is 0.

        The unit is at least `return_share` of the deviation that a sum of independent rewards has over the horizon.
        """
        super().__init__()
        self._counts_steps, self._return_share = counts_steps, return_share
        for name, value in (("level", 0.0), ("unit", 1.0), ("counting", 0.0), ("span", 0.0), ("reward_spread", 1.0)):
            self.register_buffer(name, torch.tensor(value))

    def fit(self, targets: Iterable[tuple[Tensor, Tensor]]) -> None:
        """From chunks of rewards and discounts, both [rows]."""
        count, mean, scatter = 0, torch.zeros(2, dtype=torch.float64), torch.zeros(2, 2, dtype=torch.float64)
        terminals = 0
        for rewards, discounts in targets:
            if rows := len(rewards):
                chunk = torch.stack([rewards.cpu().double(), 1 - discounts.cpu().double()])
                shift = chunk.mean(dim=1) - mean
                scatter += chunk.cov(correction=0) * rows + shift.outer(shift) * count * rows / (count + rows)
                count, terminals = count + rows, terminals + int((discounts == 0).sum())
                mean += shift * rows / count
        reward, decay = mean.tolist()
        # With a discount of 1 and no termination, no constant fits.
        horizon = 1 / decay if decay > _ROUNDING else 0.0
        error = torch.tensor([1.0, -reward * horizon], dtype=torch.float64)
        deviation = float((error @ scatter @ error / max(count, 1)).clamp(min=0).sqrt())
        unit = deviation if deviation > _ROUNDING * abs(reward) else abs(reward) or 1.0
        spread, some_terminate = math.sqrt(scatter[0, 0] / max(count, 1)), 0 < terminals < count
        unit = max(unit, self._return_share * math.sqrt(horizon) * spread)
        counting = self._counts_steps and some_terminate and spread < _SAME_REWARD * abs(reward)
        self.counting.fill_(float(counting))
        self.level.fill_(0 if counting else reward * horizon)
        self.unit.fill_(unit := abs(reward) if counting else unit)
        # Where some steps terminate, the mean reward is what lasting is worth. Elsewhere it must have no effect.
        self.span.fill_(horizon * max(spread, abs(reward)) / unit if some_terminate else horizon)
        self.reward_spread.fill_(min(max(spread, _LEAST_SPREAD * abs(reward)) / unit or 1, 1) if some_terminate else 1)

    def target(self, rewards: Tensor, discounts: Tensor, next_predictions: Tensor) -> Tensor:
        """`reward + discount * next value`, as a prediction. All are [rows]; the discount is 0 after termination."""
        return (rewards + (discounts - 1) * self.level) / self.unit + discounts * next_predictions

    def value(self, predictions: Tensor) -> Tensor:
        """In the user's units."""
        return self.level + self.unit * predictions
