"""Reasons not to trust an estimate, in plain words."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps, effective_sample_size
from offline_rl.evaluation.off_policy.results import TITLES, Estimate, Estimator, Unavailable
from offline_rl.evaluation.statistics import MIN_EVENTS, Interval
from offline_rl.formatting import listing, number

_MIN_EPISODES = 30
_MEAN_WEIGHT_RANGE = (0.5, 2)
_MEAN_WEIGHT_STANDARD_ERRORS = 4
_MEAN_WEIGHT_SLACK = 0.1
_MAX_UNSUPPORTED = 0.1
_MAX_IN_GAPS = 0.05
_MAX_OUTSIDE = 0.25
_MAX_OUTLASTING = 0.05
_MAX_AT_BOUND = 0.95
_TOLERATED_ERROR = 0.2
"""The error allowed on the behaviour policy's value, in standard deviations of the episodes' returns."""

TRAINED_ON = "The policy was trained on these episodes, or some of them, so it can look better than it is. Use others."


def check_weights(weights: Array, returns: Array | None) -> list[str]:
    """Both are [episodes]. Without `returns`, rare rewards are no reason for doubt."""
    doubts = []
    size = effective_sample_size(weights)
    mean = float(weights.mean())
    if size < _MIN_EPISODES:
        doubts.append(f"The {len(weights):,} logged episodes are worth only {size:.1f} of the policy's own.")
    elif returns is not None and (rewarded := effective_sample_size(weights * returns)) < MIN_EVENTS:
        doubts.append(f"Rewards are rare, and it rests on about {rewarded:.0f} episodes that had one.")
    tolerance = max(_MEAN_WEIGHT_STANDARD_ERRORS * float(weights.std()) / math.sqrt(len(weights)), _MEAN_WEIGHT_SLACK)
    if not _MEAN_WEIGHT_RANGE[0] <= mean <= _MEAN_WEIGHT_RANGE[1] or abs(mean - 1) > tolerance:
        doubts.append(
            f"The weights average {mean:.2g} where 1 is expected: the log lacks what the policy does, or its "
            "probabilities are wrong."
        )
    return doubts


def check_episode_count(count: int) -> list[str]:
    if count >= _MIN_EPISODES:
        return []
    return [f"There are only {count} episodes to fit to, and {_MIN_EPISODES - count} more are needed."]


def check_rare_rewards(episodes: EpisodeSteps, agrees: Array | None) -> list[str]:
    """For discrete actions, `agrees` is a mask of the steps at which the policy's is the logged one."""
    if (rewarded := np.count_nonzero(episodes.returns)) < MIN_EVENTS:
        return [f"Rewards are rare: {rewarded} episodes had one."]
    if agrees is not None and (rewarded := np.count_nonzero(episodes.rewards[agrees])) < MIN_EVENTS:
        return [f"Rewards are rare: the log has {rewarded} for doing what the policy does."]
    return []


def check_support(policy_log_probs: Array, logged_log_probs: Array, outside_range: float) -> list[str]:
    """Whether the log supports the policy, by the behaviour model's log-probabilities of its and the logged actions."""
    unsupported = max(float(np.mean(policy_log_probs < np.quantile(logged_log_probs, 0.01) - 1)), outside_range)
    if unsupported <= _MAX_UNSUPPORTED:
        return []
    return [f"At {unsupported:.0%} of the steps the policy does what the log hardly ever did there."]


def check_gaps(share: float) -> list[str]:
    """`share` is that of the steps at which the policy's action lies between the modes of the logged ones."""
    if share <= _MAX_IN_GAPS:
        return []
    return [
        f"At {share:.0%} of the steps the log did one thing or another, and the policy does something in between, "
        "which the log never tried."
    ]


def check_hidden_inputs(hidden: Sequence[str]) -> list[str]:
    return [f"The function may act on {' and '.join(hidden)}, which Q cannot see."] if hidden else []


def check_fit(updates: int, needed: int) -> list[str]:
    if updates >= needed:
        return []
    return [
        f"Q had {updates:,} updates where {needed:,} are needed, so it may not have settled. Raise fqe_updates or "
        "max_seconds."
    ]


def check_model(updates: int, default_updates: int) -> list[str]:
    if updates >= default_updates / 2:
        return []
    return [f"There was time for only {updates:,} of the model's usual {default_updates:,} updates. Raise max_seconds."]


def check_behaviour_value(error: float, margin: float, returns: Array) -> list[str]:
    """`error` is an estimator's error on the behaviour policy's known value, and `margin` what chance explains."""
    if abs(error) <= margin + _TOLERATED_ERROR * float(returns.std()) + 1e-3 * abs(float(returns.mean())):
        return []
    return [f"Asked for the log's own value of {number(returns.mean())}, the estimator is off by {number(error)}."]


def check_replay(outside: float, rare: float, drifting: Sequence[str], outlasting: float) -> list[str]:
    """Where the policy would lead. `outside` and `rare` are shares of replayed steps, `outlasting` of episodes."""
    doubts = []
    if outside > _MAX_OUTSIDE:
        doubts.append(f"The policy would spend {outside:.0%} of the steps in states that the log has not seen.")
    if rare > _MAX_OUTSIDE:
        doubts.append(f"Where the policy would go, {rare:.0%} of its actions are ones that the log hardly ever took.")
    if drifting:
        doubts.append(
            f"Under the policy {listing(drifting)} would keep drifting, so what it gains at first may not last."
        )
    return doubts + check_outlasting(outlasting)


def check_attainable(gain: Interval, most: float) -> list[str]:
    """`most` is the gain from earning the log's highest reward at every step."""
    if gain.low <= most or math.isclose(gain.low, most, abs_tol=1e-9):
        return []
    return ["The model expects higher rewards than any in the log, so it is extrapolating."]


def check_outlasting(share: float) -> list[str]:
    if share <= _MAX_OUTLASTING:
        return []
    return [f"{share:.0%} of the policy's episodes would outlast the longest in the log."]


def check_bounds(at_bound: float | None) -> list[str]:
    if at_bound is None or at_bound < _MAX_AT_BOUND:
        return []
    steps = "every step" if at_bound == 1 else f"{at_bound:.0%} of the steps"
    return [f"The policy holds an action at its limit at {steps}, which the log did not."]


def check_agreement(estimates: Mapping[Estimator, Estimate | Unavailable]) -> list[str]:
    """Flags FQE if its interval misses that of a trusted estimator of the same policy."""
    fqe = estimates["fqe"]
    assert isinstance(fqe, Estimate)
    for name, other in estimates.items():
        if isinstance(other, Estimate) and not other.doubts and other.policy == fqe.policy and not other.overlaps(fqe):
            return [f"Its interval does not meet that of {TITLES[name]}, so Q may be fitted badly."]
    return []
