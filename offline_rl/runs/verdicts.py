"""A run's verdict: from rollouts where they compare with the log, and else from logged episodes."""

import math
from typing import Any

import numpy as np

from offline_rl.credentials import hide_arguments
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.statistics import around, margin_of_mean, rescaled
from offline_rl.evaluation.verdict import Verdict, VerdictTerms, decide, more_episodes, unclear, verdict_sentence
from offline_rl.runs.run_record import RunRecord

_FEWEST_ROLLOUTS, _FEW_CUT_OFF = 5, 0.01


def unlike_the_log(record: RunRecord, evaluation: Evaluation) -> str | None:
    """Why the rollouts' returns do not compare with the dataset's, if they do not."""
    known = record.dataset["environment"]
    if known and (known["id"], hide_arguments(known["args"])) != (evaluation.env, evaluation.env_args):
        return f"The rollouts were not in the log's own environment. Evaluate it in {known['id']}, as it was recorded."
    if record.terms.measure == "reward_per_step":
        return None
    longest, ends = record.dataset["lengths"]["max"], record.dataset["ends"]
    if evaluation.max_steps and evaluation.max_steps < longest:
        return f"The rollouts were cut off at {evaluation.max_steps} steps, unlike the log's episodes. Lift the limit."
    # A last episode that the recording broke off says nothing of a limit.
    cut_off = sum(count for end, count in ends.items() if end != "terminated")
    if (
        cut_off > max(1, _FEW_CUT_OFF * sum(ends.values()))
        and (evaluation.max_length or evaluation.mean_length) > longest
    ):
        return f"The log's episodes were cut off at {longest:,.0f} steps, unlike the rollouts. Set max_steps to that."
    return None


def _of_rollouts(record: RunRecord, evaluation: Evaluation) -> Verdict:
    data, measure = record.dataset, record.terms.measure
    if problem := unlike_the_log(record, evaluation):
        return unclear(measure, problem)
    if evaluation.episodes < _FEWEST_ROLLOUTS:
        return unclear(measure, f"That is too few episodes to judge by. Evaluate it on {_FEWEST_ROLLOUTS} or more.")
    steps = (evaluation.mean_length, data["lengths"]["mean"]) if measure == "reward_per_step" else (1, 1)
    played = margin_of_mean(float(np.std(evaluation.returns, ddof=1)), evaluation.episodes)
    logged = margin_of_mean(float(np.std(record.dataset_returns)), data["episodes"])
    of_policy = rescaled(around(evaluation.mean_return, played), 1 / steps[0])
    of_log = rescaled(around(data["mean_return"], logged), 1 / steps[1])
    gain = around(of_policy.value - of_log.value, math.hypot(of_policy.margin, of_log.margin))
    if of_policy.margin >= of_log.margin:
        return decide(measure, gain, [more_episodes(gain, evaluation.episodes, "rollouts")])
    return decide(measure, gain, [more_episodes(gain, data["episodes"], "logged episodes")])


def judged(record: RunRecord, evaluation: Evaluation | None, assessment: Assessment | None) -> dict[str, Any]:
    """`verdict` and `verdict_text`, which are None where there is nothing to judge by."""
    found: tuple[Verdict, VerdictTerms] | None = None
    if assessment is not None and assessment.logged is not None:
        again = unclear(record.terms.measure, "These estimates came with no verdict. Run `evaluate` again to get one.")
        found = assessment.verdict or again, assessment.terms
    elif assessment is not None and assessment.verdict is not None:
        found = assessment.verdict, assessment.terms
    if evaluation is not None and record.dataset["mean_return"] is not None:
        verdict = _of_rollouts(record, evaluation)
        if verdict.gain is not None or found is None:
            found = verdict, record.terms
    return {"verdict": found and found[0].model_dump(mode="json"), "verdict_text": found and verdict_sentence(*found)}
