"""Limits on outcomes: whether an estimate keeps to one, and what that means for the verdict."""

from collections.abc import Collection, Mapping
from typing import Literal

from pydantic import BaseModel

from offline_rl.cures import column_cure
from offline_rl.errors import InputError, suggestion
from offline_rl.evaluation.statistics import Interval
from offline_rl.evaluation.verdict import Verdict, VerdictMeasure, as_clause
from offline_rl.formatting import number

Limit = float | Literal["log"]
Limits = Mapping[str, Limit]
LimitStatus = Literal["kept", "broken", "unclear"]

_UNITS: dict[VerdictMeasure, str] = {"return": "per episode", "reward_per_step": "per step"}


class OutcomeEstimate(BaseModel):
    """One outcome column in the verdict's measure: its sum per episode, or its long-run mean per step."""

    logged: Interval | None = None
    policy: Interval | None = None
    """None if no estimator can run."""
    change: Interval | None = None
    """The policy's level minus the log's, on the same episodes."""
    tolerance: float = 0.0
    """How far above 0 the change's interval may reach, with the limit `log` still counted as kept."""
    doubts: list[str] = []
    limit: Limit | None = None
    status: LimitStatus | None = None
    """None without a limit."""

    def status_under(self, limit: Limit) -> LimitStatus:
        if self.policy is None or self.change is None or self.doubts:
            return "unclear"
        # No interval could show that a policy which leaves the outcome as it is keeps to `log` exactly.
        interval, most, tolerance = (self.change, 0.0, self.tolerance) if limit == "log" else (self.policy, limit, 0.0)
        if interval.low > most:
            return "broken"
        return "kept" if interval.high <= most + tolerance else "unclear"


def check_limits(limits: Limits, outcomes: Collection[str], dataset: str) -> None:
    for name in limits:
        if name not in outcomes:
            advice = suggestion(name, outcomes) if outcomes else f"Import it with {column_cure(outcome=...)}."
            raise InputError(f"There is a limit on {name!r}, which is not an outcome of {dataset}. {advice}")


def with_limits(verdict: Verdict, limits: Limits, outcomes: Mapping[str, OutcomeEstimate]) -> Verdict:
    """The verdict, which is `better` only if every limit is shown to be kept. Broken ones are its first reasons."""
    reasons: dict[LimitStatus, list[str]] = {"broken": [], "unclear": []}
    for name, limit in limits.items():
        outcome = outcomes.get(name)
        status = "unclear" if outcome is None else outcome.status_under(limit)
        if status != "kept":
            reasons[status].append(_reason(name, limit, outcome, status, _UNITS[verdict.measure]))
    if not reasons["broken"] and (not reasons["unclear"] or verdict.decision == "worse"):
        return verdict
    in_order = [*reasons["broken"], *verdict.reasons, *reasons["unclear"]]
    if verdict.decision == "better":
        in_order = [*reasons["broken"], *reasons["unclear"], *verdict.reasons]
    decision = "worse" if verdict.decision == "worse" else "unclear"
    return verdict.model_copy(update={"decision": decision, "reasons": list(dict.fromkeys(in_order))})


def _reason(name: str, limit: Limit, outcome: OutcomeEstimate | None, status: LimitStatus, unit: str) -> str:
    if outcome is None:
        return (
            f"Its limit on {name} has not been checked, which takes logged episodes. Set evaluation.holdout, or run "
            "`evaluate` on a dataset."
        )
    if outcome.doubts or outcome.logged is None or outcome.policy is None or outcome.change is None:
        return f"Its limit on {name} cannot be checked: {as_clause(outcome.doubts[0])}"
    if limit == "log":
        change = f"{number(outcome.change.low)} to {number(outcome.change.high)}"
        finding = f"it adds {change} {unit} to the log's {number(outcome.logged.value)}"
    else:
        level = f"{number(outcome.policy.low)} to {number(outcome.policy.high)}"
        finding = f"it causes {level} {unit}, where {number(limit)} is allowed"
    if status == "broken":
        return f"It breaks the limit on {name}: {finding}."
    return f"It may break the limit on {name}: {finding}. More episodes may settle it."
