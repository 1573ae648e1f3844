"""Ranks runs, taking the seeds of one job together."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.statistics import SplitErrors, over_seeds, paired_difference
from offline_rl.runs.ranking_measures import MEASURE_TITLES, Measure, errors_of, is_doubted, measured
from offline_rl.runs.run import Run

_MOST_PAIRED = 5
_NO_DIFFERENCE = ("training.seed", "fingerprint", "sweep")


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if key in _NO_DIFFERENCE:
        return
    if isinstance(value, Mapping) and value:
        for name, own in value.items():
            yield from _flat(own, f"{key}.{name}" if key else name)
    else:
        yield key, value


def grouped(runs: Sequence[Run]) -> list[list[int]]:
    """The places of the runs whose jobs differ only in their seed, in the order of their first."""
    groups: dict[str, list[int]] = {}
    for number, run in enumerate(runs):
        key = json.dumps(
            [dict(_flat(run.record.job)), run.record.job["fingerprint"], run.record.updates], sort_keys=True
        )
        groups.setdefault(key, []).append(number)
    return list(groups.values())


def differing_settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each run, its values of the settings that have another value in some run that has them too."""
    flat = [dict(_flat(run.record.job)) for run in runs]
    values: dict[str, set[str]] = {}
    for own in flat:
        for key, value in own.items():
            # An algorithm's own settings are absent from other algorithms' jobs, which is no news.
            present = [other for other in flat if key in other or not key.startswith("algorithm.")]
            values.setdefault(key, {json.dumps(other.get(key)) for other in present}).add(json.dumps(value))
    return [{key: value for key, value in own.items() if len(values[key]) > 1} for own in flat]


def labels(runs: Sequence[Run]) -> list[str]:
    """For one run of each group: the algorithm, with what sets it apart from others of that algorithm."""
    names = [str(run.record.job["algorithm"]["name"]) for run in runs]
    found = []
    for run, name in zip(runs, names, strict=True):
        alike = [other for other, own in zip(runs, names, strict=True) if own == name]
        settings = differing_settings(alike)[alike.index(run)]
        details = ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in settings.items())
        found.append(name if len(alike) == 1 else f"{name} ({details if 0 < len(details) <= 60 else run.path.name})")
    counts = Counter(found)
    return [f"{label} ({at})" if counts[label] > 1 else label for at, label in enumerate(found, 1)]


class _Judged(NamedTuple):
    """The results by which one run is compared."""

    evaluation: Evaluation | None
    assessment: Assessment | None


def _results(runs: Sequence[Run]) -> list[_Judged]:
    """Each run's own, unless those differ and all were also judged by some other, common episodes."""
    assessments = [run.assessment for run in runs]
    if len({assessment and assessment.conditions for assessment in assessments}) > 1:
        finals = [
            {each.conditions: each for each in run.assessments() if each.updates == run.record.updates} for run in runs
        ]
        if common := [conditions for conditions in finals[0] if all(conditions in other for other in finals)]:
            chosen = min(reversed(common), key=lambda conditions: any(each[conditions].trained_on for each in finals))
            assessments = [each[chosen] for each in finals]
    return [_Judged(run.evaluation, assessment) for run, assessment in zip(runs, assessments, strict=True)]


def comparison(runs: Sequence[Run]) -> dict[str, Any] | None:
    """None for a single run. Groups are listed best first, then those that are doubted, then those with no score."""
    if len(runs) < 2:
        return None
    places, results = grouped(runs), _results(runs)
    measure, firsts = _measure(runs, results), [runs[group[0]] for group in places]
    scores = [measure and measured(measure, *result) for result in results]
    groups: list[dict[str, Any]] = []
    for number, (group, label, settings) in enumerate(
        zip(places, labels(firsts), differing_settings(firsts), strict=True)
    ):
        known = [score for at in group if (score := scores[at]) is not None]
        groups.append(
            {
                "label": label,
                "number": number,
                "runs": [str(runs[at].path) for at in group],
                "seeds": [runs[at].record.job["training"]["seed"] for at in group],
                "scores": [None if (score := scores[at]) is None else score.value for at in group],
                "score": over_seeds(known).model_dump() if known else None,
                "doubted": measure is not None and any(is_doubted(measure, results[at].assessment) for at in group),
                "settings": settings,
            }
        )
    sign = 1 if measure == "loss" else -1
    groups.sort(key=lambda group: (group["doubted"], sign * group["score"]["value"]) if group["score"] else (2, 0))
    scored = [result for result, score in zip(results, scores, strict=True) if score]
    alike = len({_conditions(result, measure) for result in scored}) <= 1
    logged = None
    if scored and alike and measure not in ("return", "gain", "loss") and scored[0].assessment:
        logged = scored[0].assessment.logged
    return {
        "logged": logged and logged.model_dump(),
        "measure": measure,
        "title": MEASURE_TITLES[measure] if measure else None,
        "same_conditions": alike,
        "one_seed": any(len(group["seeds"]) == 1 for group in groups),
        "groups": groups,
        "pairs": _pairs(groups, places, results, measure) if measure and alike else [],
    }


def _pairs(
    groups: Sequence[dict[str, Any]], places: Sequence[list[int]], results: Sequence[_Judged], measure: Measure
) -> list[dict[str, Any]]:
    """How far each of the leading groups that can be trusted is above each of those after it."""
    paired: dict[str, list[tuple[float, SplitErrors]]] = {}
    for group in groups:
        found = [(measured(measure, *results[at]), errors_of(measure, *results[at])) for at in places[group["number"]]]
        if not group["doubted"] and all(score and errors for score, errors in found):
            paired[group["label"]] = [(score.value, errors) for score, errors in found if score and errors]
    return [
        {"first": first, "second": second, "difference": paired_difference(paired[first], paired[second]).model_dump()}
        for first, second in combinations(list(paired)[:_MOST_PAIRED], 2)
    ]


def _measure(runs: Sequence[Run], results: Sequence[_Judged]) -> Measure | None:
    """What the jobs rank by, if they agree; else whatever most runs have."""
    asked = {run.record.ranked_by for run in runs}
    running = any(result.assessment and result.assessment.terms.measure == "reward_per_step" for result in results)
    candidates: list[Measure] = [measure for measure in asked if measure and len(asked) == 1]
    candidates += ["return", "gain", "fqe", "loss"] if running else ["return", "fqe", "loss"]
    counts = [sum(measured(measure, *result) is not None for result in results) for measure in candidates]
    return candidates[counts.index(max(counts))] if any(counts) else None


def _conditions(result: _Judged, measure: Measure | None) -> str:
    if measure == "return" and result.evaluation:
        return repr(result.evaluation.conditions)
    return repr(result.assessment and result.assessment.conditions)
