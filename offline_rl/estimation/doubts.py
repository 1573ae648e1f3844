"""Reasons not to trust an estimate, in plain words."""

import math
from collections.abc import Mapping

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.estimation.importance import Episodes, effective_sample_size
from offline_rl.estimation.results import TITLES, Estimate, Estimator, Unavailable

_ENOUGH_EPISODES, _ENOUGH_REWARDED = 30, 10
_MEAN_WEIGHTS = (0.5, 2)
_MEAN_WEIGHT_ERRORS, _MEAN_WEIGHT_SLACK = 4, 0.1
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
    by_chance = max(_MEAN_WEIGHT_ERRORS * float(weights.std()) / math.sqrt(len(weights)), _MEAN_WEIGHT_SLACK)
    if not _MEAN_WEIGHTS[0] <= mean <= _MEAN_WEIGHTS[1] or abs(mean - 1) > by_chance:
        doubts.append(
            f"The weights average {mean:.2g} where 1 is expected: the log lacks what the policy does, or its "
            "probabilities are wrong."
        )
    return doubts


def about_support(
    episodes: Episodes, of_policy: Array, of_logged: Array, outside_range: float, agrees: Array | None
) -> list[str]:
    """From a behaviour model's log-probabilities of the policy's actions, and of the logged ones.

    Where actions are choices, `agrees` flags the steps at which the two are the same.
    """
    doubts = []
    if len(episodes.lengths) < _ENOUGH_EPISODES:
        doubts.append(f"There are only {len(episodes.lengths)} episodes to fit to.")
    elif (rewarded := np.count_nonzero(episodes.returns)) < _ENOUGH_REWARDED:
        doubts.append(f"Rewards are rare: {rewarded} episodes had one.")
    elif agrees is not None and (rewarded := np.count_nonzero(episodes.rewards[agrees])) < _ENOUGH_REWARDED:
        doubts.append(f"Rewards are rare: the log has {rewarded} for doing what the policy does.")
    unsupported = max(float(np.mean(of_policy < np.quantile(of_logged, 0.01) - 1)), outside_range)
    if unsupported > _MOST_UNSUPPORTED:
        doubts.append(
            f"At {unsupported:.0%} of the steps the policy does what the log hardly ever did there, so Q is a guess."
        )
    return doubts


def about_fit(updates: int, usual: int, estimates: Mapping[Estimator, Estimate | Unavailable]) -> list[str]:
    """FQE's interval does not cover a fit that is unfinished or wrong. The other estimators can show one."""
    doubts, fqe = [], estimates["fqe"]
    assert isinstance(fqe, Estimate)
    if updates < usual:
        doubts.append(f"Q had {updates:,} updates where {usual:,} are usual, so it may not have settled.")
    for name, own in estimates.items():
        if not isinstance(own, Estimate) or own.doubts or own.policy != fqe.policy:
            continue
        if own.low > fqe.high or own.high < fqe.low:
            return [*doubts, f"Its interval does not meet that of {TITLES[name]}, so Q may be fitted badly."]
    return doubts
