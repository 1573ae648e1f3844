"""Reports as parts of a page. That page must load the three files of `STATIC`, with Chart.js before `charts.js`."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from markupsafe import Markup

from offline_rl.reports.charts import Bars, Chart, bar_config, histogram_config
from offline_rl.reports.colours import POLICY_COLOUR
from offline_rl.reports.curves import CurveSet, curve_charts, curves_of
from offline_rl.reports.run_content import distinct_runs, report_content
from offline_rl.reports.run_views import render_runs
from offline_rl.reports.templating import STATIC, render_template
from offline_rl.reports.wording import CureWording, in_python
from offline_rl.runs.run import Run

__all__ = ["STATIC", "curves_fragment", "dataset_fragment", "runs_fragment"]


def runs_fragment(
    runs: Sequence[Run],
    *,
    link: Callable[[Run], str | None] = lambda run: None,
    name: Callable[[Run], str] = attrgetter("name"),
    notes: Sequence[str] = (),
    word: CureWording = in_python,
) -> Markup:
    """One run's report, or a comparison of several. `link` gives the URL of a run's page, and `word` words a cure."""
    runs = distinct_runs(runs)
    return render_runs(runs, report_content(runs, notes), link=link, name=name, word=word, standalone=False)


def dataset_fragment(content: Mapping[str, Any], *, word: CureWording = in_python) -> Markup:
    """A dataset's report, from its `report.json`."""
    return render_template("dataset.html", content=content, count_chart=_count_chart, word=word)


def curves_fragment(rows: Sequence[Mapping[str, Any]]) -> Markup:
    """The charts of the rows of `metrics.jsonl`. A metric's element keeps its id as more rows come."""
    curves = curve_charts([CurveSet("this run", POLICY_COLOUR, curves_of(rows))])
    return render_template("live_curves.html", curves=curves)


def _count_chart(distribution: Mapping[str, Any], unit: str) -> Chart:
    bars = [Bars(unit, POLICY_COLOUR, distribution["counts"])]
    if "edges" in distribution:
        return Chart(distribution["title"], histogram_config(distribution["edges"], bars, unit), height=160)
    return Chart(distribution["title"], bar_config(distribution["labels"], bars, unit), height=160)
