"""The numbers of a report. `report.json` is this document, and the page shows no others."""

from collections.abc import Sequence
from typing import Any

from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.reports.comparison import comparison, group_by_job, group_labels
from offline_rl.reports.curves import curves_of
from offline_rl.runs.catalogue import open_run
from offline_rl.runs.ranking_measures import MEASURE_TITLES, score_by
from offline_rl.runs.run import Run
from offline_rl.secret_redaction import hide_in_document


def distinct_runs(runs: Sequence[Run | AnyPath | str]) -> list[Run]:
    if not runs:
        raise InputError("A report needs at least one run.")
    return list({str(run.path): run for run in map(open_run, runs)}.values())


def report_content(runs: Sequence[Run], notes: Sequence[str]) -> dict[str, Any]:
    groups = group_by_job(runs)
    labels = group_labels([runs[indices[0]] for indices in groups])
    contents = {}
    for number, (indices, label) in enumerate(zip(groups, labels, strict=True)):
        for index in indices:
            run = runs[index]
            seed = f", seed {run.record.job['training']['seed']}" if len(indices) > 1 else ""
            contents[index] = hide_in_document({"label": label + seed, "group": number, **_run_content(run)})
            contents[index]["curves"] = curves_of(run.metrics())
    return {
        "verdict": contents[0]["verdict"] if len(runs) == 1 else None,
        "notes": hide_in_document(list(notes)),
        "comparison": hide_in_document(comparison(runs)),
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
    }
