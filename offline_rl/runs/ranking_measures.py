"""The measures by which checkpoints and runs are ranked."""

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


def score_by(measure: Measure, evaluation: Evaluation | None, assessment: Assessment | None) -> Interval | None:
    """The score under that measure. Higher is better, except for the loss, whose interval also has no width."""
    if measure == "return":
        if evaluation is None:
            return None
        return Interval(value=evaluation.mean_return, low=evaluation.low, high=evaluation.high)
    if assessment is None:
        return None
    if measure == "loss":
        loss = fmean(fit.loss for fit in assessment.modules.values() if fit.loss is not None)
        return Interval(value=loss, low=loss, high=loss)
    if measure == "gain" and assessment.verdict is not None and assessment.verdict.gain is not None:
        return assessment.verdict.gain
    estimate = _gain(assessment) if measure == "gain" else assessment.estimates[measure]
    return (
        Interval(value=estimate.value, low=estimate.low, high=estimate.high) if isinstance(estimate, Interval) else None
    )


def _gain(assessment: Assessment) -> Gain | None:
    """The estimator's gain on which the verdict is based, or else the last available one, even if doubted."""
    gains = [gain for gain in reversed(assessment.gains.values()) if isinstance(gain, Gain)]
    if assessment.verdict is not None and assessment.verdict.gain is not None:
        for gain in gains:
            if gain.value == assessment.verdict.gain.value:
                return gain
    return gains[0] if gains else None


def is_doubted(measure: Measure, assessment: Assessment | None) -> bool:
    if measure == "return" or assessment is None:
        return False
    if measure == "loss":
        return assessment.trained_on
    if measure == "gain":
        return assessment.verdict is None or assessment.verdict.gain is None
    estimate = assessment.estimates[measure]
    return isinstance(estimate, Estimate) and bool(estimate.doubts)


def errors_of(measure: Measure, evaluation: Evaluation | None, assessment: Assessment | None) -> SplitErrors | None:
    """The score's error terms, for a paired comparison with another score from the same episodes."""
    if measure == "return":
        if evaluation is None or evaluation.episodes < 2:
            return None
        return importance_sampling.errors_of(np.array(evaluation.returns))
    if assessment is None or measure == "loss":
        return None
    if measure == "gain":
        gain = _gain(assessment)
        return None if gain is None else gain.errors
    return assessment.errors.get(measure)
