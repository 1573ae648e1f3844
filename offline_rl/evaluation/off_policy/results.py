"""The results of off-policy evaluation, as they are stored and reported."""

from typing import Literal

from pydantic import BaseModel

from offline_rl.evaluation.limits import OutcomeEstimate
from offline_rl.evaluation.statistics import Interval, SplitErrors
from offline_rl.evaluation.verdict import Verdict, VerdictTerms, verdict_sentence
from offline_rl.notebook_display import card, interval_text

Estimator = Literal["is", "pdis", "wis", "dr", "fqe"]
TITLES: dict[Estimator, str] = {
    "is": "importance sampling",
    "pdis": "per-decision importance sampling",
    "wis": "weighted importance sampling",
    "dr": "the doubly robust estimator",
    "fqe": "fitted Q evaluation",
}
IMPORTANCE_WEIGHTED: tuple[Estimator, ...] = ("is", "pdis", "wis", "dr")
GainEstimator = Literal["dr", "fqe", "replay"]
GAIN_TITLES: dict[GainEstimator, str] = {"dr": TITLES["dr"], "fqe": TITLES["fqe"], "replay": "model replay"}


class Estimate(Interval):
    """One estimator's value for an episode's discounted return."""

    gain: Interval
    """The gain over the behaviour policy, on the same episodes."""
    policy: Literal["greedy", "stochastic"]
    effective_sample_size: float | None
    """How many on-policy episodes the importance-weighted ones are worth. None for an estimator without weights."""
    doubts: list[str]
    """Why it should not be trusted. Empty if no check found a reason."""


class Gain(Interval):
    """One estimator's undiscounted gain over the log, in the verdict's measure."""

    on_log: float
    """The gain that it estimates for the behaviour policy, where the truth is 0."""
    errors: SplitErrors
    doubts: list[str]


class Unavailable(BaseModel):
    unavailable: str


class ActionAgreement(BaseModel):
    """How one module's greedy actions relate to the logged ones."""

    steps: int
    loss: float | None
    """The mean negative log-likelihood of the logged actions, or their energy score. None for a function."""
    agreement: float
    """The share of steps with the same choices, and with every number within 5% of its range."""
    outside_range: float
    """The share of steps with a choice that the log never made, or a number beyond all of the log's."""
    at_bound: float | None = None
    """The largest share of steps that an action number spends at one bound, where the log's share is under half."""


class Series(BaseModel):
    """One column over the steps of a stretch."""

    name: str
    logged: list[float]
    replayed: list[float]


class ActionCounts(BaseModel):
    """How often the log and the policy take each value of one action, at the logged states."""

    name: str
    labels: list[str] | None
    edges: list[float] | None
    logged: list[int]
    policy: list[int]


class Assessment(BaseModel):
    """What logged episodes say about a policy."""

    dataset: str
    fingerprint: str
    held_out: bool
    """Whether these are the run's `evaluation.holdout`."""
    trained_on: bool
    episodes: int
    left_out: int = 0
    """How many more were not counted, because the policy or one that it started from was trained on them."""
    updates: int
    """The update count of the evaluated weights."""
    discount: float
    behaviour: Literal["logged", "fitted"]
    logged: Interval | None
    """The behaviour policy's discounted return. None without rewards."""
    modules: dict[str, ActionAgreement]
    loss_is_energy_score: bool = False
    """True for a flow and for chunks, which give an action no likelihood."""
    estimates: dict[Estimator, Estimate | Unavailable]
    errors: dict[Estimator, SplitErrors] = {}
    """Each estimate's errors, for a paired comparison with another policy's."""
    gains: dict[GainEstimator, Gain | Unavailable] = {}
    """The undiscounted gains on which the verdict is based."""
    outcomes: dict[str, OutcomeEstimate] = {}
    """By the name of each outcome column."""
    verdict: Verdict | None = None
    terms: VerdictTerms = VerdictTerms()
    stretches: list[list[Series]] = []
    """A few held-out stretches, as logged and as replayed under the policy."""
    actions: list[ActionCounts] = []
    asked_by: str | None = None
    """If training made it, a digest of the job's `evaluation` settings."""

    def _repr_html_(self) -> str:
        gain = self.verdict.gain if self.verdict else None
        rows = [
            ("Gain over the log", interval_text(gain.model_dump() if gain else None)),
            ("The log's discounted return", interval_text(self.logged.model_dump() if self.logged else None)),
        ]
        for name, estimate in self.estimates.items():
            if isinstance(estimate, Estimate):
                doubt = f". Do not trust it: {estimate.doubts[0]}" if estimate.doubts else ""
                rows.append((f"By {TITLES[name]}", f"{interval_text(estimate.model_dump())}{doubt}"))
        for column, outcome in self.outcomes.items():
            rows.append((column, interval_text(outcome.policy.model_dump() if outcome.policy else None)))
        title = f"From {self.episodes:,} {'held-out ' if self.held_out else ''}episodes of {self.dataset}"
        if self.verdict is None:
            return card(title, None, rows)
        return card(title, verdict_sentence(self.verdict, self.terms), rows, self.verdict.reasons[1:])

    @property
    def conditions(self) -> object:
        """What must be equal for two assessments to be comparable."""
        logged_value = None if self.logged is None else self.logged.value
        # Without FQE, runs are ranked by their loss, of which there are two kinds.
        by_energy_score = self.loss_is_energy_score and isinstance(self.estimates["fqe"], Unavailable)
        return self.fingerprint, self.episodes, self.discount, self.behaviour, logged_value, by_energy_score

    def headline(self) -> Estimator | None:
        """The estimator to show first. It prefers no doubts, then the greedy policy, then less reliance on a model."""
        order: list[Estimator] = ["dr", "wis", "pdis", "is", "fqe"]
        available = {name: estimate for name in order if isinstance(estimate := self.estimates[name], Estimate)}
        trusted = [name for name, estimate in available.items() if not estimate.doubts]
        if not trusted:
            return "fqe" if "fqe" in available else next(iter(available), None)
        return next((name for name in trusted if available[name].policy == "greedy"), trusted[0])
