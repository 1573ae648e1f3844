"""From several estimators' gains to one verdict."""

from collections.abc import Mapping
from itertools import combinations

from offline_rl.evaluation.off_policy.results import GAIN_TITLES, Gain, GainEstimator, Unavailable
from offline_rl.evaluation.statistics import Interval, around
from offline_rl.evaluation.verdict import Verdict, VerdictMeasure, decide, more_episodes, unclear
from offline_rl.formatting import number

Gains = dict[GainEstimator, Gain | Unavailable]

_TRIAL = "A small trial of the policy would settle it."


def trusted(gains: Mapping[GainEstimator, Gain | Unavailable]) -> dict[GainEstimator, Gain]:
    return {name: gain for name, gain in gains.items() if isinstance(gain, Gain) and not gain.doubts}


def leading(gains: Gains, one_step: bool) -> GainEstimator | None:
    """The most precise that is trusted. For single decisions the doubly robust one needs no model to be right."""
    known = trusted(gains)
    if one_step and "dr" in known:
        return "dr"
    # An interval that was clipped to what the rewards allow is not precise for that.
    return min(known, key=lambda name: max(known[name].margin, known[name].errors.margin), default=None)


def disagreement(gains: Gains) -> str | None:
    known = trusted(gains)
    for first, second in combinations(known, 2):
        if not known[first].overlaps(known[second]):
            said = [f"{GAIN_TITLES[name]} finds {span(known[name])}" for name in (first, second)]
            return f"The estimates disagree: {said[0]}, and {said[1]}."
    return None


def verdict_from(gains: Gains, measure: VerdictMeasure, episodes: int, one_step: bool) -> Verdict:
    known, name = trusted(gains), leading(gains, one_step)
    if name is None:
        order: list[GainEstimator] = ["dr", "fqe"] if one_step else ["replay", "fqe", "dr"]
        ranked = [gains[estimator] for estimator in order]
        if doubted := [gain.doubts for gain in ranked if isinstance(gain, Gain)]:
            return unclear(
                measure, *doubted[0], "More episodes like the policy's own, as from a small trial, would settle it."
            )
        return unclear(measure, next(gain.unavailable for gain in ranked if isinstance(gain, Unavailable)), _TRIAL)
    if conflict := disagreement(gains):
        return unclear(measure, conflict, _TRIAL)
    gain = known[name]
    # Two kinds of model differ by what the members of either one cannot see.
    values = [] if name == "dr" else [other.value for estimator, other in known.items() if estimator != "dr"]
    interval = Interval(value=gain.value, low=min([gain.low, *values]), high=max([gain.high, *values]))
    if gain.errors.shared >= abs(gain.value) > 0:
        return decide(measure, interval, ["Any gain is smaller than the models' own error.", _TRIAL])
    noise = around(abs(gain.value) - gain.errors.shared, interval.margin - gain.errors.shared)
    return decide(measure, interval, [more_episodes(noise, episodes, "episodes" if measure == "return" else "periods")])


def span(interval: Interval) -> str:
    return f"a gain of {number(interval.low)} to {number(interval.high)}"
