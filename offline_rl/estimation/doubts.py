"""Reasons not to trust an estimate, in plain words."""

import math

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.estimation.importance import Episodes, effective_sample_size

_ENOUGH_EPISODES, _ENOUGH_REWARDED = 30, 10
_MEAN_WEIGHTS = (0.5, 2)
_MOST_UNSUPPORTED = 0.1
_NEGLIGIBLE_DISCOUNT = 0.05


def weights_that_matter(episodes: Episodes, weights: Array) -> Array:
    """[episodes]: at the last step, or at that after which the discount leaves little."""
    if episodes.discount == 1:
        return np.asarray(weights[episodes.lasts])
    reach = math.ceil(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(episodes.discount)) if episodes.discount else 0
    return np.asarray(weights[np.minimum(episodes.lasts, episodes.firsts + reach)])


def about_weights(episodes: Episodes, weights: Array) -> list[str]:
    """`weights` has one per episode."""
    doubts, size, mean = [], effective_sample_size(weights), float(weights.mean())
    if size < _ENOUGH_EPISODES:
        doubts.append(f"The {len(weights):,} logged episodes are worth only {size:.1f} of the policy's own.")
    elif (rewarded := effective_sample_size(weights * episodes.returns)) < _ENOUGH_REWARDED:
        doubts.append(f"Rewards are rare, and it rests on about {rewarded:.0f} episodes that had one.")
    if not _MEAN_WEIGHTS[0] <= mean <= _MEAN_WEIGHTS[1]:
        doubts.append(
            f"The weights average {mean:.2g} where 1 is expected: the log lacks what the policy does, or its "
            "probabilities are wrong."
        )
    return doubts


def about_support(episodes: Episodes, of_policy: Array, of_logged: Array, outside_range: float) -> list[str]:
    """From a behaviour model's log-probabilities of the policy's actions, and of the logged ones."""
    doubts = []
    if len(episodes.lengths) < _ENOUGH_EPISODES:
        doubts.append(f"There are only {len(episodes.lengths)} episodes to fit to.")
    elif (rewarded := np.count_nonzero(episodes.returns)) < _ENOUGH_REWARDED:
        doubts.append(f"Rewards are rare: {rewarded} episodes had one.")
    unsupported = max(float(np.mean(of_policy < np.quantile(of_logged, 0.01) - 1)), outside_range)
    if unsupported > _MOST_UNSUPPORTED:
        doubts.append(
            f"At {unsupported:.0%} of the steps the policy does what the log hardly ever did there, so Q is a guess."
        )
    return doubts
