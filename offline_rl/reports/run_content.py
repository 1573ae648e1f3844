"""The numbers of a report. `report.json` is this document, and the page shows no others."""

from collections.abc import Sequence
from typing import Any

from offline_rl.reports.comparison import comparison, grouped, labels
from offline_rl.runs.ranking_measures import MEASURE_TITLES, measured
from offline_rl.runs.run import Run

_MOST_POINTS = 500


def report_content(runs: Sequence[Run], notes: Sequence[str]) -> dict[str, Any]:
    groups, contents = grouped(runs), {}
    for number, (places, label) in enumerate(zip(groups, labels([runs[own[0]] for own in groups]), strict=True)):
        for at in places:
            seed = f", seed {runs[at].record.job['training']['seed']}" * (len(places) > 1)
            contents[at] = {"label": label + seed, "group": number, **_run_content(runs[at])}
    return {
        "verdict": contents[0]["verdict"] if len(runs) == 1 else None,
        "notes": list(notes),
        "comparison": comparison(runs),
        "runs": [contents[at] for at in range(len(runs))],
    }


def _run_content(run: Run) -> dict[str, Any]:
    assessment, measure = run.assessment, run.record.ranked_by
    final = measure and measured(measure, run.evaluation, assessment)
    return {
        **run.record.model_dump(exclude={"format_version"}),
        **run.summary(),
        "headline": assessment and assessment.headline(),
        "ranking": measure and {"title": MEASURE_TITLES[measure], "final": final and final.model_dump()},
        "evaluations": [own.model_dump(mode="json", exclude={"returns"}) for own in run.evaluations()],
        "assessments": [each.model_dump(mode="json") for each in run.assessments()],
        "curves": _curves(run.metrics()),
    }


def _curves(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, list[float]]]:
    """Each metric against the update count. Long curves are thinned, always keeping the last point."""
    points: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for name, value in row.items():
            if name != "update" and value is not None:
                points.setdefault(name, []).append((row["update"], value))
    thinned = {name: own[:: -(len(own) // _MOST_POINTS + 1)][::-1] for name, own in points.items()}
    return {
        name: {"updates": [at for at, _ in own], "values": [value for _, value in own]} for name, own in thinned.items()
    }
