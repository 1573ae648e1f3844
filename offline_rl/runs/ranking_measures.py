"""The numbers by which checkpoints and runs are ranked."""

from statistics import fmean
from typing import Literal

import numpy as np

from offline_rl.evaluation.off_policy import importance_sampling
from offline_rl.evaluation.off_policy.results import TITLES, Assessment, Estimate, Gain
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.statistics import Interval, SplitErrors

Measure = Literal["return", "gain", "fqe", "dr", "wis", "pdis", "is", "loss"]
MEASURE_TITLES = dict(
    [("return", "mean return"), ("gain", "gain over the log"), ("loss", "held-out loss"), *TITLES.items()]
)


def measured(measure: Measure, evaluation: Evaluation | None, assessment: Assessment | None) -> Interval | None:
    """More is better, except of the loss, which also has no interval."""
    if measure == "return":
        if evaluation is None:
            return None
        return Interval(value=evaluation.mean_return, low=evaluation.low, high=evaluation.high)
    if assessment is None:
        return None
    if measure == "loss":
        loss = fmean(own.loss for own in assessment.modules.values())
        return Interval(value=loss, low=loss, high=loss)
    if measure == "gain" and assessment.verdict is not None and assessment.verdict.gain is not None:
        return assessment.verdict.gain
    found = _gain(assessment) if measure == "gain" else assessment.estimates[measure]
    return Interval(value=found.value, low=found.low, high=found.high) if isinstance(found, Interval) else None


def _gain(assessment: Assessment) -> Gain | None:
    """The one behind the verdict's, or else a doubted one."""
    gains = [gain for gain in reversed(assessment.gains.values()) if isinstance(gain, Gain)]
    value = assessment.verdict and assessment.verdict.gain and assessment.verdict.gain.value
    return next((gain for gain in gains if gain.value == value), next(iter(gains), None))


def is_doubted(measure: Measure, assessment: Assessment | None) -> bool:
    if measure == "return" or assessment is None:
        return False
    if measure == "loss":
        return assessment.trained_on
    if measure == "gain":
        return assessment.verdict is None or assessment.verdict.gain is None
    return isinstance(estimate := assessment.estimates[measure], Estimate) and bool(estimate.doubts)


def errors_of(measure: Measure, evaluation: Evaluation | None, assessment: Assessment | None) -> SplitErrors | None:
    """By which a score is paired with another from the same episodes."""
    if measure == "return":
        if evaluation is None or evaluation.episodes < 2:
            return None
        return importance_sampling.errors_of(np.array(evaluation.returns))
    if assessment is None or measure == "loss":
        return None
    if measure == "gain":
        return gain.errors if (gain := _gain(assessment)) else None
    return assessment.errors.get(measure)
