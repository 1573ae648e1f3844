"""Adds the estimates of a policy's reward, and the verdict that follows from them, to an assessment."""

from offline_rl.evaluation.off_policy import doubts, importance_sampling
from offline_rl.evaluation.off_policy.fqe import FittedQ, FittedValue
from offline_rl.evaluation.off_policy.gain_verdict import describe_gain, disagreement, verdict_from
from offline_rl.evaluation.off_policy.model_replay.checked_estimate import ReplayAssessment
from offline_rl.evaluation.off_policy.policy_on_log import (
    ONE_PERIOD,
    ColumnGains,
    PolicyOnLog,
)
from offline_rl.evaluation.off_policy.results import IMPORTANCE_WEIGHTED, Assessment, Estimate, Gain, Unavailable
from offline_rl.evaluation.statistics import around, clipped
from offline_rl.learning.supervised import seeded

NOT_FITTED = "Models are fitted for the final weights, and for others if they rank them and there is time."


def fit_reward_q(case: PolicyOnLog, time_share: float) -> FittedQ:
    """Its first head has the estimates' discount. Where episodes end, its last is undiscounted."""
    discount = case.episodes.discount
    discounts = [discount] if case.running or case.one_step or discount == 1 else [discount, 1.0]
    with seeded(0):
        fqe = FittedQ(case.outputs, case.episodes, case.log.terminated, discounts)
        case.models.fit_q(fqe, "fitting Q", case.settings.fqe_updates, case.monitor.part(time_share))
    return fqe


def add_weighted_estimates(assessment: Assessment, case: PolicyOnLog, fitted: FittedValue | None) -> None:
    estimates = assessment.estimates
    if "weighted_log_probability" not in case.outputs.steps:
        estimates |= dict.fromkeys(IMPORTANCE_WEIGHTED, case.without_density)
    weights = case.importance_weights(case.settings.behaviour == "fitted")
    if weights is None:
        return
    estimates["dr"] = Unavailable(unavailable=NOT_FITTED)
    q_and_v = None if fitted is None else (fitted.q, fitted.v)
    for name, terms in importance_sampling.weighted_terms(case.episodes, weights, q_and_v).items():
        estimates[name] = case.weighted_estimate(case.episodes, terms)
        assessment.errors[name] = importance_sampling.errors_of(terms.values, terms.divisors)


def add_all_estimates(
    assessment: Assessment, case: PolicyOnLog, fqe: FittedQ, replay: ReplayAssessment | Unavailable
) -> ColumnGains:
    """Adds every estimator's value and gain, and the verdict."""
    episodes, fits = case.episodes, fqe.results()
    data_doubts = _data_doubts(case)
    model_doubts = data_doubts + (replay.trajectory_doubts if isinstance(replay, ReplayAssessment) else [])
    fitted = fits[0]
    assessment.errors["fqe"] = fitted.errors
    assessment.estimates["fqe"] = estimate = Estimate(
        **clipped(around(fitted.value, fitted.errors.margin), *episodes.return_bounds).model_dump(),
        gain=clipped(around(fitted.value - episodes.returns.mean(), fitted.gain_errors.margin), *episodes.gain_bounds),
        policy="stochastic" if case.outputs.deployed_is_stochastic else "greedy",
        effective_sample_size=None,
        doubts=model_doubts + case.q_doubts(fqe, fitted, episodes.returns),
    )
    replay_gain: Gain | Unavailable
    if isinstance(replay, Unavailable):
        replay_gain = replay
    else:
        assessment.stretches, replay_gain = replay.stretches, replay.gain
        replay.gain.doubts[:0] = data_doubts
        if replay.first_period and not estimate.doubts and not replay.first_period.overlaps(estimate.gain):
            replay.gain.doubts.append(
                "The estimates disagree about the first period: model replay finds "
                f"{describe_gain(replay.first_period)}, and fitted Q evaluation {describe_gain(estimate.gain)}."
            )
    undiscounted = episodes.with_discount(1)
    if case.running:
        gains = case.replay_gains(undiscounted, replay_gain)
    else:
        fqe_doubts = model_doubts + case.q_doubts(fqe, fits[-1], undiscounted.returns)
        gains = case.column_gains(undiscounted, fits[-1], fqe_doubts, replay_gain, doubt_rare=True)
    assessment.gains = gains.gains
    add_weighted_estimates(assessment, case, fitted)
    estimate.doubts += doubts.check_agreement(assessment.estimates)
    if conflict := disagreement(assessment.gains):
        estimate.doubts.append(conflict)
    _add_verdict(assessment, case)
    return gains


def add_replay_estimate(
    assessment: Assessment, case: PolicyOnLog, replay: ReplayAssessment | Unavailable
) -> ColumnGains:
    """As `add_all_estimates`, for a policy that only the replay can judge."""
    if isinstance(replay, ReplayAssessment):
        assessment.stretches = replay.stretches
        replay.gain.doubts[:0] = _data_doubts(case)
    gains = case.replay_gains(
        case.episodes.with_discount(1), replay if isinstance(replay, Unavailable) else replay.gain
    )
    assessment.gains = gains.gains
    _add_verdict(assessment, case)
    return gains


def _data_doubts(case: PolicyOnLog) -> list[str]:
    episodes = case.episodes
    too_little = doubts.check_episode_count(len(episodes.lengths)) or doubts.check_rare_rewards(episodes, case.agrees)
    return case.leak_doubts + too_little + case.support_doubts


def _add_verdict(assessment: Assessment, case: PolicyOnLog) -> None:
    verdict = verdict_from(assessment.gains, assessment.terms.measure, assessment.episodes, case.one_step)
    verdict.reasons[:0] = doubts.check_bounds(case.outputs.fit_metrics().at_bound)
    assessment.verdict = verdict
    if case.running and verdict.decision != "better":
        for estimate in assessment.estimates.values():
            if isinstance(estimate, Estimate) and estimate.gain.low > 0:
                estimate.doubts.append(f"{ONE_PERIOD} There the gain has not been shown to last.")
