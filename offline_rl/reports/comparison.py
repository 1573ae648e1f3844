"""Ranks runs, taking the seeds of one job together."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.estimation.results import Estimate, Interval
from offline_rl.runs.measures import MEASURE_TITLES, Measure, measured
from offline_rl.runs.run import Run

_RESAMPLES = 2000
_NO_DIFFERENCE = ("training.seed", "fingerprint", "sweep")


def interquartile_mean(values: Array) -> Array:
    """Along the last axis: the mean without the lowest and the highest quarter, each rounded down."""
    ordered, cut = np.sort(values), values.shape[-1] // 4
    return np.asarray(ordered[..., cut : values.shape[-1] - cut].mean(axis=-1))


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


def comparison(runs: Sequence[Run]) -> dict[str, Any] | None:
    """None for a single run. Groups are listed best first, and those that cannot be ranked last."""
    if len(runs) < 2:
        return None
    places, measure = grouped(runs), _measure(runs)
    firsts = [runs[own[0]] for own in places]
    scores = [measure and measured(measure, run.evaluation, run.assessment) for run in runs]
    groups: list[dict[str, Any]] = []
    for number, (own, label, settings) in enumerate(
        zip(places, labels(firsts), differing_settings(firsts), strict=True)
    ):
        known = [score for at in own if (score := scores[at]) is not None]
        groups.append(
            {
                "label": label,
                "number": number,
                "runs": [str(runs[at].path) for at in own],
                "seeds": [runs[at].record.job["training"]["seed"] for at in own],
                "scores": [None if (score := scores[at]) is None else score.value for at in own],
                "score": _over_seeds(known).model_dump() if known else None,
                "doubted": any(_is_doubted(runs[at], measure) for at in own),
                "settings": settings,
            }
        )
    sign = 1 if measure == "loss" else -1
    groups.sort(key=lambda group: sign * group["score"]["value"] if group["score"] else np.inf)
    conditions = {_conditions(run, measure) for run, score in zip(runs, scores, strict=True) if score}
    judged = [run.assessment for run, score in zip(runs, scores, strict=True) if score and run.assessment]
    logged = judged[0].logged if judged and len(conditions) == 1 and measure not in ("return", "loss") else None
    return {
        "logged": logged and logged.model_dump(),
        "measure": measure,
        "title": MEASURE_TITLES[measure] if measure else None,
        "same_conditions": len(conditions) <= 1,
        "groups": groups,
    }


def _measure(runs: Sequence[Run]) -> Measure | None:
    """What the jobs rank by, if they agree; else whatever most runs have."""
    asked = {run.record.ranked_by for run in runs}
    candidates: list[Measure] = [*(own for own in asked if own and len(asked) == 1), "return", "fqe", "loss"]
    counts = [sum(measured(own, run.evaluation, run.assessment) is not None for run in runs) for own in candidates]
    return candidates[counts.index(max(counts))] if any(counts) else None


def _over_seeds(scores: Sequence[Interval]) -> Interval:
    """Seeds are resampled, and each is moved within its own interval, so that a few alike do not look certain.

    They were judged by the same episodes, whose luck is common to all, so they are moved together.
    """
    if len(scores) == 1:
        return scores[0]
    rng, values = np.random.default_rng(0), np.array([own.value for own in scores])
    errors = np.array([own.high - own.low for own in scores]) / (2 * 1.96)
    drawn = rng.integers(len(scores), size=(_RESAMPLES, len(scores)))
    moved = values[drawn] + errors[drawn] * rng.normal(size=(_RESAMPLES, 1))
    low, high = np.quantile(interquartile_mean(moved), [0.025, 0.975])
    return Interval(value=float(interquartile_mean(values)), low=low, high=high)


def _is_doubted(run: Run, measure: Measure | None) -> bool:
    if measure is None or measure in ("return", "loss") or run.assessment is None:
        return False
    return isinstance(own := run.assessment.estimates[measure], Estimate) and bool(own.doubts)


def _conditions(run: Run, measure: Measure | None) -> str:
    if measure == "return" and run.evaluation:
        return repr(run.evaluation.conditions)
    return repr(run.assessment and run.assessment.conditions)
