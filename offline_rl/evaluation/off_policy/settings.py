"""The `evaluation.estimates` section of a job."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from offline_rl.settings import Settings

USUAL_DISCOUNT = 0.99


class EstimateSettings(Settings):
    discount: float | None = Field(default=None, ge=0, le=1)
    """Of the estimates and of the logged value. By default the algorithm's, and 0.99 for BC."""
    behaviour: Literal["logged", "fitted"] = "logged"
    """Where the logged actions' probabilities come from: the data, or a model that is fitted to it."""
    fqe_updates: PositiveInt | None = None
    """For fitting Q. By default 30 for each step of the horizon, from 600 to 3,000."""
    max_seconds: PositiveFloat | None = None
    """For all of a run's judging by logged episodes. By default 30, and as long again as the training took."""


def discount_for(settings: EstimateSettings, algorithms: float | None) -> float:
    return next(own for own in (settings.discount, algorithms, USUAL_DISCOUNT) if own is not None)
