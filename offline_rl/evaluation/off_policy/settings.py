"""The `evaluation.estimates` section of a job."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from offline_rl.settings_base import Settings

_DEFAULT_DISCOUNT = 0.99


class EstimateSettings(Settings):
    discount: float | None = Field(default=None, ge=0, le=1)
    """Discount factor of the estimates and of the logged value. By default the algorithm's, and 0.99 for BC."""
    behaviour: Literal["logged", "fitted"] = "logged"
    """Where propensities (the logged actions' probabilities) come from: the data, or a fitted behaviour model."""
    fqe_updates: PositiveInt | None = None
    """Gradient updates for fitted Q evaluation. By default 30 for each step of the horizon, from 600 to 3,000."""
    max_seconds: PositiveFloat | None = None
    """Time budget for all of a run's off-policy evaluation. By default 30 seconds plus the training time."""


def discount_for(settings: EstimateSettings, algorithm_discount: float | None) -> float:
    if settings.discount is not None:
        return settings.discount
    return _DEFAULT_DISCOUNT if algorithm_discount is None else algorithm_discount
