"""The settings of `algorithm: auto`. `training/auto/` does the work."""

from typing import ClassVar, Literal

from pydantic import Field, PositiveInt

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.errors import InputError
from offline_rl.models.networks import Networks

Family = Literal["constant", "reward_model", "iql", "cql", "marwil", "flow_bc", "fql"]


class Auto(Algorithm):
    """Trains candidates that suit the data, and keeps the best, or a clone if none is clearly better than the log."""

    purpose: ClassVar[str] = "Tries the algorithms that suit the data, and keeps the best."
    takes_chunks: ClassVar[bool] = True

    # Each candidate has its own. A ClassVar removes the inherited field from the settings.
    learning_rate: ClassVar[float] = 1e-3  # type: ignore[misc]
    schedule: ClassVar[Literal["cosine", "constant"]] = "cosine"  # type: ignore[misc]
    max_gradient_norm: ClassVar[float | None] = None  # type: ignore[misc]

    among: list[Family] | None = Field(default=None, min_length=1)
    """The kinds of candidate to try beside the clone, if they suit the data. By default the usual ones for it."""
    at_once: PositiveInt | None = None
    """The most candidates at a time, on Ray; by default one for each CPU or GPU. With 1 they train in this process."""

    def build(self, networks: Networks) -> Objective:
        raise InputError("auto chooses among algorithms, and has no objective of its own. Name one, such as iql.")
