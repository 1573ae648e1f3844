"""The numbers of a report. `report.json` is this document, and the page shows no others."""

from collections.abc import Sequence
from typing import Any

from offline_rl.reports.comparison import comparison, group_by_job, group_labels
from offline_rl.runs.ranking_measures import MEASURE_TITLES, score_by
from offline_rl.runs.run import Run

_MAX_CURVE_POINTS = 500


def report_content(runs: Sequence[Run], notes: Sequence[str]) -> dict[str, Any]:
    groups = group_by_job(runs)
    labels = group_labels([runs[indices[0]] for indices in groups])
    contents = {}
    for number, (indices, label) in enumerate(zip(groups, labels, strict=True)):
        for index in indices:
            run = runs[index]
            seed = f", seed {run.record.job['training']['seed']}" if len(indices) > 1 else ""
            contents[index] = {"label": label + seed, "group": number, **_run_content(run)}
    return {
        "verdict": contents[0]["verdict"] if len(runs) == 1 else None,
        "notes": list(notes),
        "comparison": comparison(runs),
        "runs": [contents[index] for index in range(len(runs))],
    }


def _run_content(run: Run) -> dict[str, Any]:
    assessment = run.assessment
    ranking = None
    if measure := run.record.ranked_by:
        final_score = score_by(measure, run.evaluation, assessment)
        ranking = {"title": MEASURE_TITLES[measure], "final": final_score.model_dump() if final_score else None}
    return {
        **run.record.model_dump(exclude={"format_version"}),
        **run.summary(),
        "headline": assessment.headline() if assessment else None,
        "ranking": ranking,
        "evaluations": [evaluation.model_dump(mode="json", exclude={"returns"}) for evaluation in run.evaluations()],
        "assessments": [past_assessment.model_dump(mode="json") for past_assessment in run.assessments()],
        "curves": _curves(run.metrics()),
    }


def _curves(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, list[float]]]:
    """Each metric against the update count. Long curves are thinned, always keeping the last point."""
    points: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for name, value in row.items():
            if name != "update" and value is not None:
                points.setdefault(name, []).append((row["update"], value))
    curves = {}
    for name, curve in points.items():
        stride = len(curve) // _MAX_CURVE_POINTS + 1
        thinned = curve[::-stride][::-1]
        curves[name] = {"updates": [update for update, _ in thinned], "values": [value for _, value in thinned]}
    return curves
