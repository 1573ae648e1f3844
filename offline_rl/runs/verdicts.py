"""A run's verdict: from rollouts if they are comparable with the log, and otherwise from off-policy estimates."""

import math
from typing import Any

import numpy as np

from offline_rl.evaluation.limits import with_limits
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.statistics import around, margin_of_mean, rescaled
from offline_rl.evaluation.verdict import Verdict, VerdictTerms, decide, more_episodes, unclear, verdict_sentence
from offline_rl.runs.run_record import RunRecord
from offline_rl.secret_redaction import hide_arguments

_MIN_ROLLOUTS = 5
_NEGLIGIBLE_TRUNCATED_SHARE = 0.01


def mismatch_with_log(record: RunRecord, evaluation: Evaluation) -> str | None:
    """Why the rollouts' returns are not comparable with the dataset's, or None if they are."""
    env = record.dataset["environment"]
    if env and (env["id"], hide_arguments(env["args"])) != (evaluation.env, evaluation.env_args):
        return f"The rollouts were not in the log's own environment. Evaluate it in {env['id']}, as it was recorded."
    if record.terms.measure == "reward_per_step":
        return None
    longest, ends = record.dataset["lengths"]["max"], record.dataset["ends"]
    if evaluation.max_steps and evaluation.max_steps < longest:
        return f"The rollouts were cut off at {evaluation.max_steps} steps, unlike the log's episodes. Lift the limit."
    # One unfinished episode, where the recording stopped, is no evidence of a time limit.
    cut_off = sum(count for end, count in ends.items() if end != "terminated")
    log_has_time_limit = cut_off > max(1, _NEGLIGIBLE_TRUNCATED_SHARE * sum(ends.values()))
    if log_has_time_limit and (evaluation.max_length or evaluation.mean_length) > longest:
        return f"The log's episodes were cut off at {longest:,.0f} steps, unlike the rollouts. Set max_steps to that."
    return None


def _rollout_verdict(record: RunRecord, evaluation: Evaluation) -> Verdict:
    dataset, measure = record.dataset, record.terms.measure
    if problem := mismatch_with_log(record, evaluation):
        return unclear(measure, problem)
    if evaluation.episodes < _MIN_ROLLOUTS:
        return unclear(measure, f"That is too few episodes to judge by. Evaluate it on {_MIN_ROLLOUTS} or more.")
    per_step = measure == "reward_per_step"
    rollout_steps = evaluation.mean_length if per_step else 1
    log_steps = dataset["lengths"]["mean"] if per_step else 1
    rollout_margin = margin_of_mean(float(np.std(evaluation.returns, ddof=1)), evaluation.episodes)
    log_margin = margin_of_mean(float(np.std(record.dataset_returns)), dataset["episodes"])
    policy_value = rescaled(around(evaluation.mean_return, rollout_margin), 1 / rollout_steps)
    log_value = rescaled(around(dataset["mean_return"], log_margin), 1 / log_steps)
    gain = around(policy_value.value - log_value.value, math.hypot(policy_value.margin, log_value.margin))
    if policy_value.margin >= log_value.margin:
        return decide(measure, gain, [more_episodes(gain, evaluation.episodes, "rollouts")])
    return decide(measure, gain, [more_episodes(gain, dataset["episodes"], "logged episodes")])


def verdict_fields(record: RunRecord, evaluation: Evaluation | None, assessment: Assessment | None) -> dict[str, Any]:
    """The summary's `verdict` and `verdict_text`. Both are None if no result supports a verdict."""
    verdict: Verdict | None = None
    terms = record.terms
    if assessment is not None:
        verdict, terms = assessment.verdict, assessment.terms
        if verdict is None and assessment.logged is not None:
            reason = "These estimates came with no verdict. Run `evaluate` again to get one."
            verdict = unclear(record.terms.measure, reason)
    if evaluation is not None and record.dataset["mean_return"] is not None:
        rollout_verdict = _rollout_verdict(record, evaluation)
        if rollout_verdict.gain is not None or verdict is None:
            verdict, terms = rollout_verdict, record.terms
    if verdict is not None:
        # Rollouts do not measure outcomes, so limits are always judged by the log.
        outcomes = {} if assessment is None else assessment.outcomes
        checked = {name: outcome.limit for name, outcome in outcomes.items() if outcome.limit is not None}
        verdict = with_limits(verdict, checked | record.job.get("limits", {}), outcomes)
    return as_fields(verdict, terms)


def as_fields(verdict: Verdict | None, terms: VerdictTerms) -> dict[str, Any]:
    if verdict is None:
        return {"verdict": None, "verdict_text": None}
    return {"verdict": verdict.model_dump(mode="json"), "verdict_text": verdict_sentence(verdict, terms)}
