"""Ranks runs, aggregating the seeds of each job."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.statistics import SplitErrors, over_seeds, paired_difference
from offline_rl.runs.ranking_measures import MEASURE_TITLES, Measure, errors_of, is_doubted, score_by
from offline_rl.runs.run import Run

_MAX_PAIRED_GROUPS = 5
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
        details = ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in settings.items())
        labels.append(f"{name} ({details if 0 < len(details) <= 60 else run.path.name})")
    counts = Counter(labels)
    return [f"{label} ({number})" if counts[label] > 1 else label for number, label in enumerate(labels, 1)]


class _RunResults(NamedTuple):
    """The results by which one run is compared."""

    evaluation: Evaluation | None
    assessment: Assessment | None


def _comparable_results(runs: Sequence[Run]) -> list[_RunResults]:
    """Each run's default results. If their assessments' conditions differ, it takes any that all runs share."""
    assessments = [run.assessment for run in runs]
    if len({assessment.conditions if assessment else None for assessment in assessments}) > 1:
        assessments = _shared_assessments(runs) or assessments
    return [_RunResults(run.evaluation, assessment) for run, assessment in zip(runs, assessments, strict=True)]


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
    """Ranks the groups of runs: the best first, then the doubted, then those with no score. None for a single run."""
    if len(runs) < 2:
        return None
    group_indices = group_by_job(runs)
    results = _comparable_results(runs)
    measure = _choose_measure(runs, results)
    first_runs = [runs[indices[0]] for indices in group_indices]
    scores = [score_by(measure, *result) if measure else None for result in results]
    groups: list[dict[str, Any]] = []
    for number, (indices, label, settings) in enumerate(
        zip(group_indices, group_labels(first_runs), differing_settings(first_runs), strict=True)
    ):
        group_scores = [scores[index] for index in indices]
        known_scores = [score for score in group_scores if score is not None]
        doubted = measure is not None and any(is_doubted(measure, results[index].assessment) for index in indices)
        groups.append(
            {
                "label": label,
                "number": number,
                "runs": [str(runs[index].path) for index in indices],
                "seeds": [runs[index].record.job["training"]["seed"] for index in indices],
                "scores": [None if score is None else score.value for score in group_scores],
                "score": over_seeds(known_scores).model_dump() if known_scores else None,
                "doubted": doubted,
                "settings": settings,
            }
        )
    groups.sort(key=lambda group: _rank_key(group, measure))
    scored = [result for result, score in zip(results, scores, strict=True) if score]
    same_conditions = len({_conditions(result, measure) for result in scored}) <= 1
    logged = None
    if scored and same_conditions and measure not in ("return", "gain", "loss") and scored[0].assessment:
        logged = scored[0].assessment.logged
    return {
        "logged": logged.model_dump() if logged else None,
        "measure": measure,
        "title": MEASURE_TITLES[measure] if measure else None,
        "same_conditions": same_conditions,
        "one_seed": any(len(group["seeds"]) == 1 for group in groups),
        "groups": groups,
        "pairs": _paired_differences(groups, group_indices, results, measure) if measure and same_conditions else [],
    }


def _rank_key(group: dict[str, Any], measure: Measure | None) -> tuple[int, float]:
    if not group["score"]:
        return 2, 0
    sign = 1 if measure == "loss" else -1
    return 1 if group["doubted"] else 0, sign * group["score"]["value"]


def _paired_differences(
    groups: Sequence[dict[str, Any]],
    group_indices: Sequence[list[int]],
    results: Sequence[_RunResults],
    measure: Measure,
) -> list[dict[str, Any]]:
    """The score difference on the same episodes, for every pair among the top groups that are not doubted."""
    paired: dict[str, list[tuple[float, SplitErrors]]] = {}
    for group in groups:
        group_results = [results[index] for index in group_indices[group["number"]]]
        seed_scores = [(score_by(measure, *result), errors_of(measure, *result)) for result in group_results]
        if not group["doubted"] and all(score and errors for score, errors in seed_scores):
            paired[group["label"]] = [(score.value, errors) for score, errors in seed_scores if score and errors]
    return [
        {"first": first, "second": second, "difference": paired_difference(paired[first], paired[second]).model_dump()}
        for first, second in combinations(list(paired)[:_MAX_PAIRED_GROUPS], 2)
    ]


def _choose_measure(runs: Sequence[Run], results: Sequence[_RunResults]) -> Measure | None:
    """The measure that the most runs have. On a tie the jobs' `rank_by` wins, if they all agree on it."""
    requested = {run.record.ranked_by for run in runs}
    is_running_log = any(
        result.assessment and result.assessment.terms.measure == "reward_per_step" for result in results
    )
    candidates: list[Measure] = [measure for measure in requested if measure and len(requested) == 1]
    candidates += ["return", "gain", "fqe", "loss"] if is_running_log else ["return", "fqe", "loss"]
    counts = [sum(score_by(measure, *result) is not None for result in results) for measure in candidates]
    return candidates[counts.index(max(counts))] if any(counts) else None


def _conditions(result: _RunResults, measure: Measure | None) -> str:
    if measure == "return" and result.evaluation:
        return repr(result.evaluation.conditions)
    return repr(result.assessment.conditions if result.assessment else None)
