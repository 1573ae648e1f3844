"""Importance sampling and the doubly robust estimator, as arithmetic on steps that lie episode after episode."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.results import Estimator
from offline_rl.evaluation.statistics import Interval, SplitErrors, bootstrap, cross_fitting_splits

_NEGLIGIBLE_DISCOUNT = 0.05
_MOST_LOG_WEIGHT = 200
"""Far beyond any use, but its square is still finite."""


@dataclass(frozen=True)
class EpisodeSteps:
    lengths: Array
    rewards: Array
    """[steps]"""
    discount: float

    @cached_property
    def firsts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    @cached_property
    def lasts(self) -> Array:
        return np.asarray(self.firsts + self.lengths - 1)

    @cached_property
    def steps(self) -> Array:
        return np.asarray(np.arange(len(self.rewards)) - np.repeat(self.firsts, self.lengths))

    def total(self, values: Array) -> Array:
        """[episodes]: the discounted sum of [steps]."""
        return np.add.reduceat(self.discount**self.steps * values, self.firsts)

    @cached_property
    def returns(self) -> Array:
        return self.total(self.rewards)

    def with_discount(self, discount: float) -> Self:
        return replace(self, discount=discount)

    @property
    def reward_bounds(self) -> tuple[float, float]:
        """Those of the logged rewards, and 0, which is what a step after the end pays."""
        return min(0.0, float(self.rewards.min())), max(0.0, float(self.rewards.max()))

    @property
    def return_bounds(self) -> tuple[float, float]:
        """What an episode as long as the longest could earn. Rewards that come only at the end come once."""
        once = np.count_nonzero(self.rewards) == np.count_nonzero(self.rewards[self.lasts])
        steps = 1.0 if once else float(np.sum(self.discount ** np.arange(self.lengths.max())))
        return self.reward_bounds[0] * steps, self.reward_bounds[1] * steps

    @property
    def gain_bounds(self) -> tuple[float, float]:
        logged = float(self.returns.mean())
        return self.return_bounds[0] - logged, self.return_bounds[1] - logged

    def weights(self, log_ratios: Array) -> Array:
        """[steps]: the product of the ratios so far in each episode. A log ratio may be -inf."""

        def running(values: Array) -> Array:
            sums = np.cumsum(values)
            return np.asarray(sums - np.repeat((sums - values)[self.firsts], self.lengths))

        impossible = np.isneginf(log_ratios)
        bounded = np.where(impossible, 0, log_ratios).clip(-2 * _MOST_LOG_WEIGHT, 2 * _MOST_LOG_WEIGHT)
        return np.asarray(
            np.exp(running(bounded.astype(float)).clip(max=_MOST_LOG_WEIGHT)) * ~(running(impossible) > 0)
        )


def ordinary(episodes: EpisodeSteps, weights: Array) -> Array:
    """[episodes]. Their mean is the estimate; divided by the last weights' mean, it is the weighted one."""
    return np.asarray(weights[episodes.lasts] * episodes.returns)


def per_decision(episodes: EpisodeSteps, weights: Array) -> Array:
    """[episodes]. A reward is weighted by only the actions up to it."""
    return episodes.total(weights * episodes.rewards)


def doubly_robust(episodes: EpisodeSteps, weights: Array, q_values: Array, values: Array) -> Array:
    """[episodes], from Q of the logged action and the policy's mean of Q, both [steps].

    Jiang and Li 2016, "Doubly Robust Off-policy Value Evaluation for Reinforcement Learning".
    """
    before = np.where(episodes.steps == 0, 1, np.roll(weights, 1))
    return episodes.total(weights * (episodes.rewards - q_values) + before * values)


def effective_sample_size(weights: Array) -> float:
    scaled = np.abs(weights) / (np.abs(weights).max() or 1)
    return float(scaled.sum() ** 2 / (np.square(scaled).sum() or 1))


class WeightedTerms(NamedTuple):
    """An estimate as sum(values) / sum(divisors), with the weights that say how much it rests on. All [episodes]."""

    values: Array
    weights: Array
    divisors: Array | None = None


def weighted_terms(
    episodes: EpisodeSteps, weights: Array, fitted: tuple[Array, Array] | None
) -> dict[Estimator, WeightedTerms]:
    """The doubly robust estimator needs `fitted`: Q of the logged action and the policy's mean of Q."""
    last, mattering, plain = (
        weights[episodes.lasts],
        _weights_that_matter(episodes, weights),
        ordinary(episodes, weights),
    )
    terms: dict[Estimator, WeightedTerms] = {
        "is": WeightedTerms(plain, last),
        "wis": WeightedTerms(plain, last, last),
        "pdis": WeightedTerms(per_decision(episodes, weights), mattering),
    }
    if fitted is not None:
        terms["dr"] = WeightedTerms(doubly_robust(episodes, weights, *fitted), mattering)
    return terms


def _weights_that_matter(episodes: EpisodeSteps, weights: Array) -> Array:
    """[episodes]: at the last step, or at that after which the discount leaves little."""
    if episodes.discount == 1:
        return np.asarray(weights[episodes.lasts])
    reach = math.ceil(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(episodes.discount)) if episodes.discount else 0
    return np.asarray(weights[np.minimum(episodes.lasts, episodes.firsts + reach)])


def _ratio(sums: Array, divisors: Array, otherwise: float) -> Array:
    """A sample in which no episode has any weight says nothing."""
    return np.asarray(np.where(divisors > 0, sums / np.where(divisors > 0, divisors, 1), otherwise))


def with_intervals(values: Array, returns: Array, weights: Array | None = None) -> tuple[Interval, Interval]:
    """sum(values) / sum(weights), and how far that is above the mean return. Episodes are resampled."""
    ones = np.ones(len(values))
    divisors = ones if weights is None else weights

    def value_and_gain(sums: Array) -> Array:
        value = _ratio(sums[0], sums[1], values.sum() / divisors.sum())
        return np.stack([value, value - sums[2] / sums[3]])

    value, gain = bootstrap(np.stack([values, divisors, returns, ones]), value_and_gain)
    return value, gain


def errors_of(values: Array, weights: Array | None = None) -> SplitErrors:
    members, divisors = cross_fitting_splits(len(values)), np.ones(len(values)) if weights is None else weights
    return SplitErrors.from_halves(_ratio(members @ values, members @ divisors, values.sum() / (divisors.sum() or 1)))
