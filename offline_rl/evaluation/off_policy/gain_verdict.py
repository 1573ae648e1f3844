"""Combines the estimators' gains into one verdict."""

from collections.abc import Mapping
from itertools import combinations

from offline_rl.evaluation.off_policy.results import GAIN_TITLES, Gain, GainEstimator, Unavailable
from offline_rl.evaluation.statistics import Interval, around
from offline_rl.evaluation.verdict import Verdict, VerdictMeasure, decide, more_episodes, unclear
from offline_rl.formatting import number

Gains = dict[GainEstimator, Gain | Unavailable]

TRIAL = "A small trial of the policy would settle it."


def _trusted_gains(gains: Mapping[GainEstimator, Gain | Unavailable]) -> dict[GainEstimator, Gain]:
    return {name: gain for name, gain in gains.items() if isinstance(gain, Gain) and not gain.doubts}


def leading_estimator(gains: Gains, one_step: bool) -> GainEstimator | None:
    """The most precise trusted estimator. One-step episodes prefer doubly robust, which needs no correct model."""
    trusted = _trusted_gains(gains)
    if one_step and "dr" in trusted:
        return "dr"
    # Clipping to the possible returns narrows an interval without making the estimate more precise.
    return min(trusted, key=lambda name: max(trusted[name].margin, trusted[name].errors.margin), default=None)


def by_suitability(gains: Gains, one_step: bool) -> list[Gain | Unavailable]:
    """The order in which to quote the gains if none is trusted."""
    order: list[GainEstimator] = ["dr", "fqe"] if one_step else ["replay", "fqe", "dr"]
    return [gains[estimator] for estimator in order]


def disagreement(gains: Gains) -> str | None:
    trusted = _trusted_gains(gains)
    for first, second in combinations(trusted, 2):
        if not trusted[first].overlaps(trusted[second]):
            findings = [f"{GAIN_TITLES[name]} finds {describe_gain(trusted[name])}" for name in (first, second)]
            return f"The estimates disagree: {findings[0]}, and {findings[1]}."
    return None


def verdict_from(gains: Gains, measure: VerdictMeasure, episodes: int, one_step: bool) -> Verdict:
    trusted = _trusted_gains(gains)
    name = leading_estimator(gains, one_step)
    if name is None:
        ranked = by_suitability(gains, one_step)
        if doubted := [gain.doubts for gain in ranked if isinstance(gain, Gain)]:
            return unclear(
                measure, *doubted[0], "More episodes like the policy's own, as from a small trial, would settle it."
            )
        return unclear(measure, next(gain.unavailable for gain in ranked if isinstance(gain, Unavailable)), TRIAL)
    if conflict := disagreement(gains):
        return unclear(measure, conflict, TRIAL)
    gain = trusted[name]
    # The gap between FQE and the replay shows bias that neither ensemble sees, so the interval spans both values.
    model_values = [] if name == "dr" else [other.value for estimator, other in trusted.items() if estimator != "dr"]
    interval = Interval(value=gain.value, low=min([gain.low, *model_values]), high=max([gain.high, *model_values]))
    if gain.errors.shared >= abs(gain.value) > 0:
        return decide(measure, interval, ["Any gain is smaller than the models' own error.", TRIAL])
    noise = around(abs(gain.value) - gain.errors.shared, interval.margin - gain.errors.shared)
    return decide(measure, interval, [more_episodes(noise, episodes, "episodes" if measure == "return" else "periods")])


def describe_gain(interval: Interval) -> str:
    return f"a gain of {number(interval.low)} to {number(interval.high)}"
