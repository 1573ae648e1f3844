"""Importance sampling and the doubly robust estimator, as arithmetic on steps that lie episode after episode."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.estimation.results import Interval

_RESAMPLES, _MOST_GROUPS = 2000, 4000
_MOST_LOG_WEIGHT = 200
"""Far beyond any use, but its square is still finite."""


@dataclass(frozen=True)
class Episodes:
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


def ordinary(episodes: Episodes, weights: Array) -> Array:
    """[episodes]. Their mean is the estimate; divided by the last weights' mean, it is the weighted one."""
    return np.asarray(weights[episodes.lasts] * episodes.returns)


def per_decision(episodes: Episodes, weights: Array) -> Array:
    """[episodes]. A reward is weighted by only the actions up to it."""
    return episodes.total(weights * episodes.rewards)


def doubly_robust(episodes: Episodes, weights: Array, q_values: Array, values: Array) -> Array:
    """[episodes], from Q of the logged action and the policy's mean of Q, both [steps].

    Jiang and Li 2016, "Doubly Robust Off-policy Value Evaluation for Reinforcement Learning".
    """
    before = np.where(episodes.steps == 0, 1, np.roll(weights, 1))
    return episodes.total(weights * (episodes.rewards - q_values) + before * values)


def effective_sample_size(weights: Array) -> float:
    scaled = np.abs(weights) / (np.abs(weights).max() or 1)
    return float(scaled.sum() ** 2 / (np.square(scaled).sum() or 1))


def with_intervals(values: Array, returns: Array, weights: Array | None = None) -> tuple[Interval, Interval]:
    """sum(values) / sum(weights), and how far that is above the mean return. Episodes are resampled."""
    rng, ones = np.random.default_rng(0), np.ones(len(values))
    columns = np.stack([values, ones if weights is None else weights, returns, ones])
    if len(values) > _MOST_GROUPS:
        # Random groups of episodes resample as the episodes would, in bounded time.
        groups = rng.permutation(len(values)) % _MOST_GROUPS
        columns = np.stack([np.bincount(groups, column) for column in columns])
    count = columns.shape[1]
    draws = [np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES)]
    sums = np.array([columns @ counts for counts in [np.ones(count), *draws]])
    sums = sums[sums[:, 1] > 0]
    estimates = sums[:, 0] / sums[:, 1]
    return _interval(estimates), _interval(estimates - sums[:, 2] / sums[:, 3])


def _interval(estimates: Array) -> Interval:
    """The first is that of the data as it is."""
    low, high = np.quantile(estimates, [0.025, 0.975])
    return Interval(value=estimates[0], low=low, high=high)
