"""Importance sampling and the doubly robust estimator, on flat arrays of concatenated episodes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.results import Estimator
from offline_rl.evaluation.statistics import Interval, SplitErrors, bootstrap, cross_fitting_splits

_NEGLIGIBLE_DISCOUNT = 0.05
_MAX_LOG_WEIGHT = 200
"""Far above any useful importance weight, yet low enough that the weight's square is finite."""


@dataclass(frozen=True)
class EpisodeSteps:
    """The rewards of concatenated episodes."""

    lengths: Array
    rewards: Array
    """[steps]"""
    discount: float

    @cached_property
    def first_rows(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    @cached_property
    def last_rows(self) -> Array:
        return np.asarray(self.first_rows + self.lengths - 1)

    @cached_property
    def steps(self) -> Array:
        """[steps]: each step's index within its episode."""
        return np.asarray(np.arange(len(self.rewards)) - np.repeat(self.first_rows, self.lengths))

    def discounted_sum(self, values: Array) -> Array:
        """[episodes]: the discounted sum of [steps]."""
        return np.add.reduceat(self.discount**self.steps * values, self.first_rows)

    @cached_property
    def returns(self) -> Array:
        return self.discounted_sum(self.rewards)

    def with_discount(self, discount: float) -> Self:
        return replace(self, discount=discount)

    @property
    def reward_bounds(self) -> tuple[float, float]:
        """The range of the logged rewards, extended to 0, which is what a step after the end pays."""
        return min(0.0, float(self.rewards.min())), max(0.0, float(self.rewards.max()))

    @property
    def return_bounds(self) -> tuple[float, float]:
        """The range of returns possible at the longest logged length. Terminal-only rewards count once."""
        terminal_only = np.count_nonzero(self.rewards) == np.count_nonzero(self.rewards[self.last_rows])
        steps = 1.0 if terminal_only else float(np.sum(self.discount ** np.arange(self.lengths.max())))
        return self.reward_bounds[0] * steps, self.reward_bounds[1] * steps

    @property
    def gain_bounds(self) -> tuple[float, float]:
        logged_value = float(self.returns.mean())
        return self.return_bounds[0] - logged_value, self.return_bounds[1] - logged_value

    def weights(self, log_ratios: Array) -> Array:
        """[steps]: importance weights, the cumulative product of each episode's ratios. A log ratio may be -inf."""

        def episode_cumsum(values: Array) -> Array:
            sums = np.cumsum(values)
            return np.asarray(sums - np.repeat((sums - values)[self.first_rows], self.lengths))

        impossible = np.isneginf(log_ratios)
        bounded = np.where(impossible, 0, log_ratios).clip(-2 * _MAX_LOG_WEIGHT, 2 * _MAX_LOG_WEIGHT)
        weights = np.exp(episode_cumsum(bounded.astype(float)).clip(max=_MAX_LOG_WEIGHT))
        return np.asarray(weights * ~(episode_cumsum(impossible) > 0))


def ordinary(episodes: EpisodeSteps, weights: Array) -> Array:
    """[episodes]: terms whose mean is the IS estimate. Dividing that by the mean final weight gives WIS."""
    return np.asarray(weights[episodes.last_rows] * episodes.returns)


def per_decision(episodes: EpisodeSteps, weights: Array) -> Array:
    """[episodes]: terms of per-decision IS, where a reward's weight covers only the actions up to it."""
    return episodes.discounted_sum(weights * episodes.rewards)


def doubly_robust(episodes: EpisodeSteps, weights: Array, q_values: Array, values: Array) -> Array:
    """[episodes]: terms of the estimate, from Q of the logged action and the state value V, both [steps].

    Jiang and Li 2016, "Doubly Robust Off-policy Value Evaluation for Reinforcement Learning".
    """
    previous_weights = np.where(episodes.steps == 0, 1, np.roll(weights, 1))
    return episodes.discounted_sum(weights * (episodes.rewards - q_values) + previous_weights * values)


def effective_sample_size(weights: Array) -> float:
    scaled = np.abs(weights) / (np.abs(weights).max() or 1)
    return float(scaled.sum() ** 2 / (np.square(scaled).sum() or 1))


class WeightedTerms(NamedTuple):
    """An estimate as sum(values) / sum(divisors). `weights` give its effective sample size. All are [episodes]."""

    values: Array
    weights: Array
    divisors: Array | None = None


def weighted_terms(
    episodes: EpisodeSteps, weights: Array, q_and_v: tuple[Array, Array] | None
) -> dict[Estimator, WeightedTerms]:
    """The doubly robust estimator needs `q_and_v`: Q of the logged action and the state value V, both [steps]."""
    final_weights = weights[episodes.last_rows]
    horizon_weights = _weights_at_horizon(episodes, weights)
    weighted_returns = ordinary(episodes, weights)
    terms: dict[Estimator, WeightedTerms] = {
        "is": WeightedTerms(weighted_returns, final_weights),
        "wis": WeightedTerms(weighted_returns, final_weights, final_weights),
        "pdis": WeightedTerms(per_decision(episodes, weights), horizon_weights),
    }
    if q_and_v is not None:
        terms["dr"] = WeightedTerms(doubly_robust(episodes, weights, *q_and_v), horizon_weights)
    return terms


def _weights_at_horizon(episodes: EpisodeSteps, weights: Array) -> Array:
    """[episodes]: the weight at the last step, or at the discount's effective horizon if that comes first."""
    if episodes.discount == 1:
        return np.asarray(weights[episodes.last_rows])
    horizon = math.ceil(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(episodes.discount)) if episodes.discount else 0
    return np.asarray(weights[np.minimum(episodes.last_rows, episodes.first_rows + horizon)])


def _ratio(sums: Array, divisors: Array, otherwise: float) -> Array:
    """sums / divisors, or `otherwise` for a resample in which every weight is 0."""
    return np.asarray(np.where(divisors > 0, sums / np.where(divisors > 0, divisors, 1), otherwise))


def with_intervals(values: Array, returns: Array, weights: Array | None = None) -> tuple[Interval, Interval]:
    """Bootstrap intervals, over episodes, of sum(values) / sum(weights) and of its gain over the mean return."""
    ones = np.ones(len(values))
    divisors = ones if weights is None else weights

    def value_and_gain(sums: Array) -> Array:
        value = _ratio(sums[0], sums[1], values.sum() / divisors.sum())
        return np.stack([value, value - sums[2] / sums[3]])

    value, gain = bootstrap(np.stack([values, divisors, returns, ones]), value_and_gain)
    return value, gain


def errors_of(values: Array, weights: Array | None = None) -> SplitErrors:
    """The errors of sum(values) / sum(weights), from its value on each half of the cross-fitting splits."""
    halves = cross_fitting_splits(len(values))
    divisors = np.ones(len(values)) if weights is None else weights
    return SplitErrors.from_halves(_ratio(halves @ values, halves @ divisors, values.sum() / (divisors.sum() or 1)))
