"""The outcome of judging a policy by logged episodes."""

from typing import Literal

from pydantic import BaseModel

Estimator = Literal["is", "pdis", "wis", "dr", "fqe"]
TITLES: dict[Estimator, str] = {
    "is": "importance sampling",
    "pdis": "per-decision importance sampling",
    "wis": "weighted importance sampling",
    "dr": "the doubly robust estimator",
    "fqe": "fitted Q evaluation",
}


class Interval(BaseModel):
    """A value with its 95% bootstrap interval."""

    value: float
    low: float
    high: float


class Estimate(Interval):
    """One estimator's value for an episode's discounted return."""

    gain: Interval
    """Over the logged policy, on the same episodes."""
    policy: Literal["greedy", "stochastic"]
    effective_sample_size: float | None
    """How many episodes of the policy's own the weighted ones are worth. None where there are no weights."""
    doubts: list[str]
    """Why it should not be trusted. Empty if no check found a reason."""


class Unavailable(BaseModel):
    unavailable: str


class Fit(BaseModel):
    """How one module's greedy actions relate to the logged ones."""

    steps: int
    loss: float
    """The mean negative log-likelihood of the logged actions."""
    agreement: float
    """The share of steps with the same choices, and with every number within 5% of its range."""
    outside_range: float
    """The share of steps with a choice that the log never made, or a number beyond all of the log's."""


class Assessment(BaseModel):
    """What logged episodes say about a policy."""

    dataset: str
    fingerprint: str
    held_out: bool
    """Whether these are the run's `evaluation.holdout`."""
    trained_on: bool
    episodes: int
    updates: int
    """Of the weights that were judged."""
    discount: float
    behaviour: Literal["logged", "fitted"]
    logged: Interval | None
    """The logged policy's own discounted return. None without rewards."""
    modules: dict[str, Fit]
    estimates: dict[Estimator, Estimate | Unavailable]
    asked_by: str | None = None
    """If training made it, a digest of the job's `evaluation` settings."""

    @property
    def conditions(self) -> object:
        return self.fingerprint, self.held_out, self.episodes, self.discount, self.behaviour

    def headline(self) -> Estimator | None:
        """The one to go by: without doubts if any is, of the policy as deployed, and leaning least on a model."""
        order: list[Estimator] = ["dr", "wis", "pdis", "is", "fqe"]
        known = {name: own for name in order if isinstance(own := self.estimates[name], Estimate)}
        trusted = [name for name, own in known.items() if not own.doubts]
        if not trusted:
            return "fqe" if "fqe" in known else next(iter(known), None)
        return next((name for name in trusted if known[name].policy == "greedy"), trusted[0])
