"""The numbers of a report. `report.json` is this document, and the page shows nothing else."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from offline_rl.runs.run import Run

_MOST_POINTS = 500


def report_content(runs: Sequence[Run]) -> dict[str, Any]:
    return {"runs": [_run_content(run, label) for run, label in zip(runs, _labels(runs), strict=True)]}


def _labels(runs: Sequence[Run]) -> list[str]:
    """The algorithm's name, with the folder's where that does not tell runs apart, and a number as a last resort."""
    labels = [str(run.record.job["algorithm"]["name"]) for run in runs]
    for details in ([run.path.name for run in runs], range(1, len(runs) + 1)):
        counts = Counter(labels)
        labels = [
            f"{label} ({detail})" if counts[label] > 1 else label for label, detail in zip(labels, details, strict=True)
        ]
    return labels


def _run_content(run: Run, label: str) -> dict[str, Any]:
    evaluations = run.evaluations()
    return {
        "label": label,
        **run.record.model_dump(exclude={"format_version"}),
        **run.summary(),
        "evaluations": [own.model_dump(mode="json", exclude={"returns"}) for own in evaluations],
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
