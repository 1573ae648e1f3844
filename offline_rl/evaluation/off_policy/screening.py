"""Estimates that are cheap enough for many policies: they fit nothing for any one of them, where that is possible."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.limits import OutcomeEstimate
from offline_rl.evaluation.off_policy import doubts
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.gain_verdict import Gains
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps, errors_of
from offline_rl.evaluation.off_policy.model_replay.checked_estimate import obstacle_to_replay
from offline_rl.evaluation.off_policy.outcome_estimates import fit_outcome_q, outcome_estimate, outcome_tolerance
from offline_rl.evaluation.off_policy.policy_on_log import ColumnGains, PolicyOnLog
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.evaluation.off_policy.results import Gain, Unavailable
from offline_rl.evaluation.off_policy.reward_estimates import NOT_FITTED, fit_reward_q
from offline_rl.evaluation.statistics import Interval, around, margin_of_mean, rare_event_margin, widened
from offline_rl.policy.policy import Policy

_NOT_RUN: Gains = dict.fromkeys(("dr", "fqe"), Unavailable(unavailable=NOT_FITTED))


@dataclass(frozen=True)
class Screening:
    gain: Interval | None
    """Over the log, in the verdict's measure."""
    doubts: list[str] = field(default_factory=list)
    outcomes: dict[str, OutcomeEstimate] = field(default_factory=dict)


class DecisionTerms(NamedTuple):
    """The doubly robust estimator's terms on single decisions. The reward is the first column, then the outcomes."""

    estimated: Array
    """[decisions, columns]"""
    logged: Array
    """[decisions, columns]"""
    weights: Array
    """[decisions]: importance weights."""
    outcome_events: dict[str, Array]
    """By name, each outcome's values other than 0 in the whole dataset."""


class ScreeningEvaluator(OffPolicyEvaluator):
    def _case_of(self, policy: Policy, monitor: ProgressMonitor) -> PolicyOnLog:
        ((name, log),) = self._logs.items()
        module = policy.modules[name]
        return self._case(module, log, PolicyOutputs(module, log, monitor.stage("acting on the log")), monitor)

    @property
    def _limited_outcomes(self) -> dict[str, Array]:
        return {name: self._outcomes[name] for name in self._limits}

    def agreement(self, policy: Policy, monitor: ProgressMonitor) -> float:
        """The share of steps at which the policy's greedy action is the logged one."""
        return self._case_of(policy, monitor).outputs.fit_metrics().agreement

    def share_in_gaps(self, policy: Policy, monitor: ProgressMonitor) -> float:
        """The share of steps at which the policy's action lies between the modes of the logged ones."""
        return self._case_of(policy, monitor).share_in_gaps

    def screen(self, policy: Policy, monitor: ProgressMonitor) -> Screening:
        """By model replay, or where the log cannot be replayed, by all the estimators."""
        ((name, log),) = self._logs.items()
        if obstacle_to_replay(policy.modules[name], log, self.running, self._memory):
            assessment = self.assess(policy, monitor=monitor)
            verdict = assessment.verdict
            assert verdict is not None
            return Screening(verdict.gain, verdict.reasons[:1] if verdict.gain is None else [], assessment.outcomes)
        case, outcomes = self._case_of(policy, monitor), self._limited_outcomes
        evaluator = self.models.replay(case.module, case.log, case.episodes, self.running, outcomes, monitor)
        replay = evaluator.assess(case.module, monitor)
        estimates = {
            name: outcome_estimate(
                case,
                name,
                ColumnGains(EpisodeSteps(case.log.lengths, values, 1), {**_NOT_RUN, "replay": replay.outcomes[name]}),
            )
            for name, values in outcomes.items()
        }
        if data_doubts := doubts.check_rare_rewards(case.episodes, case.agrees) + case.support_doubts:
            return Screening(replay.gain, data_doubts + replay.gain.doubts, estimates)
        outlasting = doubts.check_outlasting(replay.outlasting)
        # Where no step can cost anything, whatever comes after the replay's end can only add to the gain.
        if outlasting and replay.gain.doubts == outlasting and case.episodes.rewards.min() >= 0:
            return Screening(evaluator.gain_of_surviving(case.module, monitor, replay.gain), [], estimates)
        return Screening(replay.gain, replay.gain.doubts, estimates)

    def decision_terms(self, policy: Policy, monitor: ProgressMonitor) -> DecisionTerms:
        """For episodes of one step, with discrete actions."""
        case, outcomes = self._case_of(policy, monitor), self._limited_outcomes
        fits = fit_reward_q(case, 1).results() + (fit_outcome_q(case, outcomes, 1).results() if outcomes else [])
        weights = case.deployed_weights
        assert weights is not None
        logged = np.stack([case.episodes.rewards, *outcomes.values()], axis=1)
        q, v = np.stack([fit.q for fit in fits], axis=1), np.stack([fit.v for fit in fits], axis=1)
        events = {name: case.log.outcome_events(name) for name in outcomes}
        return DecisionTerms(v + weights[:, None] * (logged - q), logged, weights, events)


def _mean(values: Array) -> Interval:
    return around(float(values.mean()), margin_of_mean(float(values.std()), len(values)))


def pooled_gain(parts: Sequence[DecisionTerms]) -> Gain:
    """The gain in reward over all parts, each of which may be another policy's on other decisions."""
    rewards = np.concatenate([part.logged[:, 0] for part in parts])
    differences = np.concatenate([part.estimated[:, 0] for part in parts]) - rewards
    found_doubts = doubts.check_weights(np.concatenate([part.weights for part in parts]), rewards)
    return Gain(**_mean(differences).model_dump(), on_log=0, errors=errors_of(differences), doubts=found_doubts)


def pooled_screening(parts: Sequence[DecisionTerms]) -> Screening:
    estimated, logged = (np.concatenate([getattr(part, name) for part in parts]) for name in ("estimated", "logged"))
    comparable = logged[np.concatenate([part.weights for part in parts]) > 0]
    outcomes = {}
    for column, (name, events) in enumerate(parts[0].outcome_events.items(), 1):
        margin = rare_event_margin(events, int(np.count_nonzero(comparable[:, column])), len(comparable))
        outcomes[name] = OutcomeEstimate(
            logged=_mean(logged[:, column]),
            policy=widened(_mean(estimated[:, column]), margin),
            change=widened(_mean(estimated[:, column] - logged[:, column]), margin),
            tolerance=outcome_tolerance(logged[:, column]),
        )
    gain = pooled_gain(parts)
    return Screening(gain, gain.doubts, outcomes)
