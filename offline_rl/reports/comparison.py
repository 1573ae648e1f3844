"""Ranks runs, aggregating the seeds of each job."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from offline_rl.evaluation.off_policy.results import TITLES, Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.statistics import Interval, SplitErrors, over_seeds, paired_difference
from offline_rl.reports.wording import short_paths
from offline_rl.runs.ranking_measures import MEASURE_TITLES, Measure, errors_of, is_doubted, score_by
from offline_rl.runs.run import Run
from offline_rl.runs.verdicts import mismatch_with_log, verdict_fields

_MAX_PAIRED_GROUPS = 5
_FALLBACK_MEASURES: tuple[Measure, ...] = ("return", "gain", "fqe", "loss")
_IGNORED_KEYS = ("training.seed", "fingerprint", "sweep")


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a job's settings by dotted key, without those that do not distinguish jobs."""
    if key in _IGNORED_KEYS:
        return
    if isinstance(value, Mapping) and value:
        for name, child in value.items():
            yield from _flatten(child, f"{key}.{name}" if key else name)
    else:
        yield key, value


def group_by_job(runs: Sequence[Run]) -> list[list[int]]:
    """Groups the indices of runs whose jobs differ only in their seed. Groups are in order of first appearance."""
    groups: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        record = run.record
        # With `auto`, each seed's winner may come from another round.
        updates = None if record.selection else record.updates
        key = json.dumps([dict(_flatten(record.job)), record.job["fingerprint"], updates], sort_keys=True)
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def differing_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each run, its values of the settings on which the runs differ."""
    run_settings = [dict(_flatten(run.record.job)) for run in runs]
    distinct_values: dict[str, set[str]] = {}
    for settings in run_settings:
        for key, value in settings.items():
            # A setting that another algorithm does not have is no difference.
            comparable = [other for other in run_settings if key in other or not key.startswith("algorithm.")]
            distinct_values.setdefault(key, {json.dumps(other.get(key)) for other in comparable}).add(json.dumps(value))
    return [
        {key: value for key, value in settings.items() if len(distinct_values[key]) > 1} for settings in run_settings
    ]


def group_labels(runs: Sequence[Run]) -> list[str]:
    """Labels each group, given one of its runs: the algorithm, plus the settings that tell its groups apart."""
    names = [str(run.record.job["algorithm"]["name"]) for run in runs]
    labels = []
    for run, name in zip(runs, names, strict=True):
        same_algorithm = [other for other, other_name in zip(runs, names, strict=True) if other_name == name]
        if len(same_algorithm) == 1:
            labels.append(name)
            continue
        settings = differing_settings(same_algorithm)[same_algorithm.index(run)]
        details = ", ".join(f"{key.rpartition('.')[2]}={short_paths(value)}" for key, value in settings.items())
        labels.append(f"{name} ({details if 0 < len(details) <= 60 else run.path.name})")
    counts = Counter(labels)
    return [f"{label} ({number})" if counts[label] > 1 else label for number, label in enumerate(labels, 1)]


class _RunResults(NamedTuple):
    """The results by which one run is compared."""

    run: Run
    evaluation: Evaluation | None
    assessment: Assessment | None
    rollout_gain: Interval | None
    """The verdict's gain, if rollouts decide it."""


class _Score(NamedTuple):
    interval: Interval
    doubted: bool
    errors: SplitErrors | None
    conditions: str
    """What must be equal for two scores to be comparable."""


def _comparable_results(runs: Sequence[Run]) -> list[_RunResults]:
    """Each run's default results. If their assessments' conditions differ, it takes any that all runs share."""
    assessments = [run.assessment for run in runs]
    if len({assessment.conditions if assessment else None for assessment in assessments}) > 1:
        assessments = _shared_assessments(runs) or assessments
    results = []
    for run, assessment in zip(runs, assessments, strict=True):
        evaluation = run.evaluation
        verdict = verdict_fields(run.record, evaluation, None)["verdict"]
        gain = Interval(**verdict["gain"]) if verdict and verdict["gain"] else None
        results.append(_RunResults(run, evaluation, assessment, gain))
    return results


def _shared_assessments(runs: Sequence[Run]) -> list[Assessment | None]:
    """Each run's assessment of its final weights under conditions that all share, or [] if there are none.

    It takes the newest such conditions, and prefers episodes that no run was trained on.
    """
    finals = [
        {
            assessment.conditions: assessment
            for assessment in run.assessments()
            if assessment.updates == run.record.updates
        }
        for run in runs
    ]
    shared = [conditions for conditions in finals[0] if all(conditions in final for final in finals)]
    if not shared:
        return []
    chosen = min(reversed(shared), key=lambda conditions: any(final[conditions].trained_on for final in finals))
    return [final[chosen] for final in finals]


def comparison(runs: Sequence[Run]) -> dict[str, Any] | None:
    """Ranks the groups of runs: the best first, then any that break a limit, the doubted, and those with no score.

    None for a single run.
    """
    if len(runs) < 2:
        return None
    group_indices = group_by_job(runs)
    results = _comparable_results(runs)
    measure, scores = _choose_scores(results)
    first_runs = [runs[indices[0]] for indices in group_indices]
    groups = [
        {"label": label, "number": number, **_group(indices, results, scores), "settings": settings}
        for number, (indices, label, settings) in enumerate(
            zip(group_indices, group_labels(first_runs), differing_settings(first_runs), strict=True)
        )
    ]
    sign = -1 if measure == "loss" else 1
    groups.sort(
        key=lambda group: (
            (group["doubted"], group["breaks_a_limit"], -sign * group["score"]["value"])
            if group["score"]
            else (2, 0, 0)
        )
    )
    same_conditions = len({score.conditions for score in scores if score}) <= 1
    logged = None
    if same_conditions and measure in TITLES:
        scored = next(result for result, score in zip(results, scores, strict=True) if score)
        logged = scored.assessment.logged if scored.assessment else None
    return {
        "logged": logged.model_dump() if logged else None,
        "measure": measure,
        "title": MEASURE_TITLES[measure] if measure else None,
        "same_conditions": same_conditions,
        "one_seed": any(len(group["seeds"]) == 1 for group in groups),
        "winner": _best_run(groups[0], sign) if same_conditions else None,
        "groups": groups,
        "pairs": _paired_differences(groups, group_indices, scores) if same_conditions else [],
    }


def _group(indices: Sequence[int], results: Sequence[_RunResults], scores: Sequence[_Score | None]) -> dict[str, Any]:
    members = [results[index] for index in indices]
    group_scores = [scores[index] for index in indices]
    known = [score for score in group_scores if score]
    outcomes = [outcome for member in members if member.assessment for outcome in member.assessment.outcomes.values()]
    return {
        "runs": [str(member.run.path) for member in members],
        "seeds": [member.run.record.job["training"]["seed"] for member in members],
        "scores": [score.interval.value if score else None for score in group_scores],
        "verdicts": [member.run.verdict_by(member.evaluation, member.assessment) for member in members],
        "score": over_seeds([score.interval for score in known]).model_dump() if known else None,
        "doubted": any(score.doubted for score in known),
        "breaks_a_limit": any(outcome.status == "broken" for outcome in outcomes),
    }


def _best_run(group: Mapping[str, Any], sign: int) -> str | None:
    if group["doubted"]:
        return None
    scores = {run: sign * score for run, score in zip(group["runs"], group["scores"], strict=True) if score is not None}
    return max(scores, key=scores.__getitem__, default=None)


def _paired_differences(
    groups: Sequence[dict[str, Any]], group_indices: Sequence[list[int]], scores: Sequence[_Score | None]
) -> list[dict[str, Any]]:
    """The score difference on the same episodes, for every pair among the top groups that are not doubted."""
    paired: dict[str, list[tuple[float, SplitErrors]]] = {}
    for group in groups:
        seed_scores = [scores[index] for index in group_indices[group["number"]]]
        with_errors = [(score.interval.value, score.errors) for score in seed_scores if score and score.errors]
        if not group["doubted"] and len(with_errors) == len(seed_scores):
            paired[group["label"]] = with_errors
    return [
        {"first": first, "second": second, "difference": paired_difference(paired[first], paired[second]).model_dump()}
        for first, second in combinations(list(paired)[:_MAX_PAIRED_GROUPS], 2)
    ]


def _choose_scores(results: Sequence[_RunResults]) -> tuple[Measure | None, list[_Score | None]]:
    """By the `rank_by` that all the jobs name, and else by the number that the verdicts go by.

    If no verdict has a gain, it takes the measure that the most runs have.
    """
    requested = {result.run.record.job["evaluation"]["rank_by"] for result in results}
    if len(requested) == 1 and (asked := requested.pop()) != "auto":
        scores = [_score(asked, result) for result in results]
        if any(scores):
            return asked, scores
    deciding = {_verdict_measure(result) for result in results}
    if "gain" in deciding:
        return "gain", [_verdict_gain(result) for result in results]
    if "return" in deciding:
        return "return", [_score("return", result, _has_too_few_rollouts(result)) for result in results]
    measure = max(_FALLBACK_MEASURES, key=lambda measure: sum(bool(_score(measure, result)) for result in results))
    scores = [_score(measure, result) for result in results]
    return measure if any(scores) else None, scores


def _verdict_measure(result: _RunResults) -> Measure | None:
    """Rollouts' returns rank runs as their gains do, unless the gain is per step."""
    if result.rollout_gain:
        return "return" if result.run.record.terms.measure == "return" else "gain"
    return "gain" if result.assessment and not is_doubted("gain", result.assessment) else None


def _has_too_few_rollouts(result: _RunResults) -> bool:
    """Whether its rollouts are comparable with the log, and still give no verdict."""
    record = result.run.record
    if result.evaluation is None or result.rollout_gain or record.dataset["mean_return"] is None:
        return False
    return mismatch_with_log(record, result.evaluation) is None


def _verdict_gain(result: _RunResults) -> _Score | None:
    if result.evaluation is None or result.rollout_gain is None:
        return _score("gain", result)
    conditions = result.evaluation.conditions, result.run.record.dataset["fingerprint"]
    return _Score(result.rollout_gain, False, None, repr(conditions))


def _score(measure: Measure, result: _RunResults, doubted: bool = False) -> _Score | None:
    evaluation, assessment = result.evaluation, result.assessment
    source = evaluation if measure == "return" else assessment
    interval = score_by(measure, evaluation, assessment)
    if source is None or interval is None:
        return None
    errors = errors_of(measure, evaluation, assessment)
    return _Score(interval, doubted or is_doubted(measure, assessment), errors, repr(source.conditions))
