"""Target pieces: rewards, returns and bootstrapped targets."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import torch
from pydantic import FiniteFloat, PositiveInt
from torch import Tensor

from offline_rl.code_references import checked
from offline_rl.connectors.moments import Moments
from offline_rl.connectors.piece import EpisodePiece, Setup, TargetPiece
from offline_rl.connectors.window import Window
from offline_rl.errors import InputError

_KEYS_FROM_REWARDS = frozenset({"next_obs", "returns"})


class RewardScaling(TargetPiece, built_in="reward_scaling"):
    """Learns from `reward * scale + shift`. A scale of `std` divides by the rewards' standard deviation."""

    needed_for = _KEYS_FROM_REWARDS

    @checked
    def __init__(self, scale: FiniteFloat | Literal["std"] = "std", shift: FiniteFloat = 0.0) -> None:
        super().__init__()
        self.scale, self.shift = scale, shift
        self.moments = Moments(())

    def fit(self, windows: Callable[[], Iterable[Window]]) -> None:
        if self.scale != "std":
            return
        for window in windows():
            self.moments.add(window["reward"][window["acted"]])

    def forward(self, window: Window) -> None:
        deviation = self.moments.deviation.float()
        scale = torch.where(deviation > 0, 1 / deviation, 1) if isinstance(self.scale, str) else self.scale
        window["reward"] = window["reward"] * scale + self.shift


class RewardClipping(TargetPiece, built_in="reward_clipping"):
    """Clips rewards to between `low` and `high`."""

    needed_for = _KEYS_FROM_REWARDS

    @checked
    def __init__(self, low: FiniteFloat = -1.0, high: FiniteFloat = 1.0) -> None:
        super().__init__()
        if low >= high:
            raise InputError(f"{self.name}: low ({low}) must be below high ({high}).")
        self.low, self.high = low, high

    def forward(self, window: Window) -> None:
        window["reward"] = window["reward"].clamp(self.low, self.high)


class OutcomePenalty(TargetPiece, built_in="outcome_penalty"):
    """Learns from `reward - weight * column`, where `column` is a stored one, as in `Dataset.outcomes`."""

    needed_for = _KEYS_FROM_REWARDS

    @checked
    def __init__(self, column: str, weight: FiniteFloat) -> None:
        super().__init__()
        self.column, self.weight = column, weight
        self.reads = (column,)

    def forward(self, window: Window) -> None:
        window["reward"] = window["reward"] - self.weight * window[self.column].float()


def discounted_sums(values: Tensor, discounts: Tensor) -> Tensor:
    """`sums[t] = values[t] + discounts[t] * sums[t + 1]`, all [rows, ...]. A zero discount ends a sum.

    A parallel scan: each pass doubles the number of rows that every sum covers, so n rows take log2(n) passes.
    """
    sums, discounts = values.clone(), discounts.clone()
    stride = 1
    while stride < len(sums) and discounts.any():
        sums[:-stride] += discounts[:-stride] * sums[stride:]
        discounts[:-stride] = discounts[:-stride] * discounts[stride:]
        discounts[-stride:] = 0
        stride *= 2
    return sums


class Returns(EpisodePiece, built_in="returns"):
    """The discounted return-to-go up to the last known observation, and the discount for bootstrapping from it."""

    needed_for = frozenset({"returns"})
    inputs = ("reward", "has_target", "terminated")

    def build(self, setup: Setup) -> None:
        self.discount = setup.discount

    def over_trajectories(self, columns: Mapping[str, Tensor], cut: Tensor) -> dict[str, Tensor]:
        included = columns["has_target"] & ~cut
        discounts = (included & ~columns["terminated"]).double() * self.discount
        values = torch.stack([columns["reward"].double() * included, (~included & ~cut).double(), cut.double()], dim=1)
        sums = discounted_sums(values, discounts[:, None]).float().unbind(1)
        return dict(zip(("returns", "final_discount", "onward"), sums, strict=True))


class NStep(TargetPiece, built_in="n_step"):
    """Sums up to `steps` discounted rewards, and points at the observation from which to bootstrap after them.

    With action chunks, `steps` counts decisions, each of as many steps as a chunk plays.
    """

    needed_for = frozenset({"next_obs"})

    @checked
    def __init__(self, steps: PositiveInt = 1) -> None:
        super().__init__()
        self.steps = self.look_ahead = steps

    def build(self, setup: Setup) -> None:
        self.discount = setup.discount
        self.look_ahead = self.steps * setup.chunk.executed

    def forward(self, window: Window) -> None:
        shifts = range(self.look_ahead)
        has_target = window.view("has_target", shifts)
        terminated = window.view("terminated", shifts).any(dim=2)
        powers = self.discount ** torch.arange(self.look_ahead, device=has_target.device)
        later_rewards = (window.view("reward", shifts) * has_target * powers)[..., 1:].sum(dim=2)
        window["successor"] = window.view("mask", range(1, self.look_ahead + 1)).sum(dim=2)
        window["discount"] = self.discount ** has_target.sum(dim=2) * (has_target[..., 0] & ~terminated)
        window["reward"] = window["reward"] + later_rewards
