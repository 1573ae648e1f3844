"""Estimates a policy's outcomes, with the estimators and the checks that its reward gets.

The exception is rarity. A policy that avoids an outcome is meant to see few, so that widens the interval and raises no
doubt.
"""

import math
from collections.abc import Mapping

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.limits import OutcomeEstimate
from offline_rl.evaluation.off_policy import doubts
from offline_rl.evaluation.off_policy.fqe import FittedQ
from offline_rl.evaluation.off_policy.gain_verdict import by_suitability, disagreement, leading_estimator, verdict_from
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.model_replay.checked_estimate import ReplayAssessment
from offline_rl.evaluation.off_policy.policy_on_log import ColumnGains, PolicyOnLog
from offline_rl.evaluation.off_policy.results import Gain, Unavailable
from offline_rl.evaluation.statistics import (
    Interval,
    bootstrap,
    clipped,
    mean_interval,
    rare_event_margin,
    rescaled,
    widened,
)
from offline_rl.learning.supervised import seeded

_TOLERANCE = 0.2
"""Of the log's level, or of its deviation between episodes if that is less, as it is for an outcome with an offset."""


def fit_outcome_q(case: PolicyOnLog, outcomes: Mapping[str, Array], time_share: float) -> FittedQ:
    """One undiscounted head for each outcome."""
    with seeded(0):
        fqe = FittedQ(case.outputs, case.episodes, case.log.terminated, [1.0] * len(outcomes), list(outcomes.values()))
        case.models.fit_q(fqe, "fitting Q of the outcomes", case.settings.fqe_updates, case.monitor.part(time_share))
    return fqe


def outcome_gains(
    case: PolicyOnLog, outcomes: Mapping[str, Array], fqe: FittedQ | None, replay: ReplayAssessment | Unavailable
) -> dict[str, ColumnGains]:
    """`fqe` is None where only the replay can judge."""
    data_doubts = case.leak_doubts + doubts.check_episode_count(len(case.log.lengths)) + case.support_doubts
    model_doubts = data_doubts + (replay.trajectory_doubts if isinstance(replay, ReplayAssessment) else [])
    fits = [] if fqe is None else fqe.results()
    gains = {}
    for index, (name, values) in enumerate(outcomes.items()):
        episodes = EpisodeSteps(case.log.lengths, values, 1)
        replay_gain = replay if isinstance(replay, Unavailable) else replay.outcomes[name]
        if isinstance(replay_gain, Gain):
            replay_gain.doubts[:0] = data_doubts
        if fqe is None:
            gains[name] = case.replay_gains(episodes, replay_gain)
        else:
            fqe_doubts = model_doubts + case.q_doubts(fqe, fits[index], episodes.returns)
            gains[name] = case.column_gains(episodes, fits[index], fqe_doubts, replay_gain, doubt_rare=False)
    return gains


def rarity_margin(case: PolicyOnLog, name: str, episodes: EpisodeSteps) -> float:
    """In the verdict's measure, if the log has few events at the steps where it did what the policy does."""
    comparable = episodes.rewards if (agrees := case.agrees) is None else episodes.rewards[agrees]
    per_step = rare_event_margin(case.log.outcome_events(name), int(np.count_nonzero(comparable)), len(comparable))
    return per_step * (1 if case.running else float(episodes.lengths.mean()))


def outcome_tolerance(levels: Array) -> float:
    """That of the limit `log`, from each logged episode's level in the verdict's measure."""
    return _TOLERANCE * min(abs(float(levels.mean())), float(levels.std()))


def outcome_estimate(case: PolicyOnLog, name: str, column: ColumnGains) -> OutcomeEstimate:
    episodes, gains = column.episodes, column.gains
    divisors = episodes.lengths if case.running else np.ones(len(episodes.lengths))
    (logged,) = bootstrap(np.stack([episodes.returns, divisors]), lambda sums: sums[:1] / sums[1:])
    change = verdict_from(gains, "return", len(divisors), case.one_step).gain
    reasons = []
    if change is None:
        ranked = by_suitability(gains, case.one_step)
        quoted = next((gain for gain in ranked if isinstance(gain, Gain)), ranked[0])
        if isinstance(quoted, Unavailable):
            return OutcomeEstimate(logged=logged, doubts=[quoted.unavailable])
        conflict = disagreement(gains)
        change, reasons = rescaled(quoted), [conflict] if conflict else quoted.doubts
    if column.doubly_robust is not None and leading_estimator(gains, case.one_step) == "dr":
        level = mean_interval(column.doubly_robust.values)
    else:
        # A model gives only the change, so the log's own sampling error comes on top.
        value = logged.value + change.value
        below, above = (math.hypot(end - change.value, logged.margin) for end in (change.low, change.high))
        level = Interval(value=value, low=value - below, high=value + above)
    low, high = episodes.reward_bounds if case.running else episodes.return_bounds
    margin = rarity_margin(case, name, episodes)
    if not episodes.rewards.any():
        high = margin
    if change.low <= low - logged.value + 1e-6 * abs(logged.value):
        # The most that can be saved is the log's true level, which may be above the one that was seen.
        change.low = low - logged.high
    return OutcomeEstimate(
        logged=logged,
        policy=clipped(widened(level, margin), low, high),
        change=clipped(widened(change, margin), low - logged.high, high - logged.low),
        tolerance=outcome_tolerance(episodes.returns / divisors),
        doubts=reasons,
    )
