"""The numbers by which checkpoints and runs are ranked."""

from statistics import fmean
from typing import Literal

from offline_rl.estimation.results import TITLES, Assessment, Estimate, Interval
from offline_rl.evaluation.results import Evaluation

Measure = Literal["return", "fqe", "dr", "wis", "pdis", "is", "loss"]
MEASURE_TITLES = dict([("return", "mean return"), ("loss", "held-out loss"), *TITLES.items()])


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
    own = assessment.estimates[measure]
    return Interval(value=own.value, low=own.low, high=own.high) if isinstance(own, Estimate) else None
