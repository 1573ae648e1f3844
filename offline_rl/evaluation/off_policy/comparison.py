"""Compares two policies on the same logged episodes."""

from typing import Literal

from pydantic import BaseModel

from offline_rl.errors import InputError
from offline_rl.evaluation.limits import Limits, with_limits
from offline_rl.evaluation.off_policy.evaluator import Judgement
from offline_rl.evaluation.off_policy.gain_verdict import TRIAL, Gains, disagreement, verdict_from
from offline_rl.evaluation.off_policy.outcome_estimates import rarity_margin
from offline_rl.evaluation.off_policy.paired_gains import action_distance, doubts_by_side, paired_gains
from offline_rl.evaluation.off_policy.policy_on_log import ColumnGains, PolicyOnLog
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.statistics import Interval, around, widened
from offline_rl.evaluation.verdict import Verdict, VerdictMeasure, decide, unclear, verdict_sentence

Requirement = Literal["better", "not-worse"]


class Comparison(BaseModel):
    """What logged episodes say about a new policy against an old one."""

    verdict: Verdict | None
    """Its gain is the new policy's over the old one. None if the data has no rewards."""
    verdict_text: str | None
    gains: Gains
    """Each estimator's paired difference."""
    outcomes: dict[str, Interval | None]
    """The new policy's level minus the old one's, or None if no estimate of that can be trusted."""
    new: Assessment
    """The new policy against the log, on the episodes that count for both."""
    old: Assessment

    def meets(self, requirement: Requirement) -> bool:
        """Whether it is `better`, or `not-worse`: a trusted gain that is not clearly negative, with all limits kept."""
        if requirement not in ("better", "not-worse"):
            raise InputError(f"A requirement is better or not-worse, unlike {requirement!r}.")
        if self.verdict is None or self.verdict.gain is None:
            return False
        if requirement == "better":
            return self.verdict.decision == "better"
        keeps_limits = all(outcome.status in (None, "kept") for outcome in self.new.outcomes.values())
        return self.verdict.decision != "worse" and keeps_limits


def compare_judgements(new: Judgement, old: Judgement, against: str, limits: Limits) -> Comparison:
    """Both were made on the same episodes. For a policy and itself, they are one object."""
    assessment, verdict = new.assessment, new.assessment.verdict
    gains: Gains = {}
    outcomes: dict[str, Interval | None] = dict.fromkeys(assessment.outcomes)
    if new is old and verdict is not None:
        verdict = decide(verdict.measure, around(0, 0), ["They are the same policy."])
        outcomes = dict.fromkeys(outcomes, around(0, 0))
    elif new.case is not None and old.case is not None and new.reward is not None and old.reward is not None:
        distance = action_distance(new.case, old.case)
        gains = paired_gains(new.reward, old.reward, distance)
        verdict = _paired_verdict(new.case, new.reward, old.reward, gains)
        for name, column in new.outcomes.items():
            other = old.outcomes[name]
            change = _paired_verdict(new.case, column, other, paired_gains(column, other, distance)).gain
            margin = max(rarity_margin(case, name, column.episodes) for case in (new.case, old.case)) if distance else 0
            outcomes[name] = None if change is None else widened(change, margin)
    if verdict is not None:
        verdict = with_limits(verdict, limits, assessment.outcomes).model_copy(update={"against": against})
    text = None if verdict is None else verdict_sentence(verdict, assessment.terms)
    return Comparison(
        verdict=verdict, verdict_text=text, gains=gains, outcomes=outcomes, new=assessment, old=old.assessment
    )


def _paired_verdict(case: PolicyOnLog, new: ColumnGains, old: ColumnGains, gains: Gains) -> Verdict:
    measure: VerdictMeasure = "reward_per_step" if case.running else "return"
    new_conflict, old_conflict = ([text] if (text := disagreement(side.gains)) else [] for side in (new, old))
    if conflicts := doubts_by_side(new_conflict, old_conflict):
        return unclear(measure, *conflicts, TRIAL)
    return verdict_from(gains, measure, len(case.log.lengths), case.one_step)
