"""A report's charts, each as an SVG image in a data URI."""

import base64
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
"""Okabe and Ito's palette, which colour-blind readers can tell apart."""
_DATA_COLOUR = "#8a9099"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "offline-rl",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa1aa",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "legend.frameon": False,
}

RunContent = dict[str, Any]


@dataclass
class Chart:
    title: str
    source: str = ""
    """The image's data URI."""


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _round_ticks() -> MaxNLocator:
    return MaxNLocator(6, steps=[1, 2, 5, 10])


@contextmanager
def _draw_into(chart: Chart, size: tuple[float, float]) -> Iterator[Axes]:
    """Yields axes to draw on, and then stores the figure in `chart.source`."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, with whatever fonts it needs.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=size)
        figure.subplots_adjust(
            left=0.75 / size[0], right=1 - 0.25 / size[0], bottom=0.5 / size[1], top=1 - 0.2 / size[1]
        )
        axes = figure.add_subplot()
        axes.xaxis.set_major_locator(_round_ticks())
        axes.yaxis.set_major_locator(_round_ticks())
        yield axes
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    chart.source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _one_run_per_dataset(runs: Sequence[RunContent]) -> list[RunContent]:
    """Leaves out datasets without returns."""
    return list({run["dataset"]["fingerprint"]: run for run in runs if run["dataset_returns"]}.values())


def returns_chart(runs: Sequence[RunContent]) -> Chart | None:
    """The datasets' returns as histograms, and above them each policy's episodes, mean and interval."""
    datasets = _one_run_per_dataset(runs)
    evaluated = [(run["group"], run["evaluation"]) for run in runs if run["evaluation"]]
    samples = [run["dataset_returns"] for run in datasets] + [evaluation["returns"] for _, evaluation in evaluated]
    if not samples:
        return None
    chart = Chart("Returns of the policy against the data's" if evaluated else "Returns in the data")
    with _draw_into(chart, (5.4, 3.2)) as axes:
        edges = np.histogram_bin_edges(np.concatenate(samples), 40)
        tallest = 0.0 if datasets else 100.0
        for run in datasets:
            percentages = 100 * np.histogram(run["dataset_returns"], edges)[0] / len(run["dataset_returns"])
            axes.stairs(percentages, edges, fill=True, color=_DATA_COLOUR, alpha=0.55)
            axes.axvline(run["dataset"]["mean_return"], color=_DATA_COLOUR, linestyle="--")
            tallest = max(tallest, percentages.max())
        ticks = [tick for tick in _round_ticks().tick_values(0, tallest) if tick <= tallest]
        axes.set_yticks(ticks if datasets else [])
        for row, (group, evaluation) in enumerate(reversed(evaluated)):
            group_colour = colour(group)
            height = tallest * (1.15 + 0.22 * row)
            heights = height + tallest * np.linspace(-0.06, 0.06, len(evaluation["returns"]))
            axes.plot(evaluation["returns"], heights, ".", color=group_colour, alpha=0.35)
            axes.plot([evaluation["low"], evaluation["high"]], [height, height], color=group_colour, linewidth=2.5)
            axes.plot(evaluation["mean_return"], height, "D", color=group_colour, markeredgecolor="white", markersize=8)
        axes.set(xlabel="return of an episode", ylabel="% of the data's episodes")
    return chart


def evaluation_chart(runs: Sequence[RunContent]) -> Chart | None:
    if not any("evaluation/mean_return" in run["curves"] for run in runs):
        return None
    chart = Chart("Return during training")
    with _draw_into(chart, (5.4, 3.2)) as axes:
        for run in runs:
            if curve := run["curves"].get("evaluation/mean_return"):
                group = run["group"]
                low, high = (run["curves"][f"evaluation/{side}"]["values"] for side in ("low", "high"))
                axes.plot(curve["updates"], curve["values"], "o-", color=colour(group), markersize=4)
                axes.fill_between(curve["updates"], low, high, color=colour(group), alpha=0.15, linewidth=0)
        for run in _one_run_per_dataset(runs):
            axes.axhline(run["dataset"]["mean_return"], color=_DATA_COLOUR, linestyle="--")
        axes.set(xlabel="updates", ylabel="mean return")
        axes.set_xlim(left=0)
    return chart


def _draw_curve(axes: Axes, curve: dict[str, Any], run: RunContent, style: str = "-") -> None:
    marker = "o" if len(curve["updates"]) < 12 else None
    axes.plot(
        curve["updates"], curve["values"], linestyle=style, color=colour(run["group"]), marker=marker, markersize=3
    )


def _intervals_chart(title: str, rows: Sequence[tuple[str, dict[str, float], str, bool]], xlabel: str) -> Chart:
    """Each row has a label, an interval, a colour, and whether it is doubted."""
    labels = [textwrap.wrap(label, 21, max_lines=4, placeholder="…") for label, *_ in rows]
    chart = Chart(title)
    height = max(3.2, 0.7 + (0.14 + 0.16 * max(map(len, labels))) * len(rows))
    with _draw_into(chart, (5.4, height)) as axes:
        axes.figure.subplots_adjust(left=0.34)
        for row, (_, interval, row_colour, doubted) in enumerate(rows):
            alpha = 0.4 if doubted else 1
            face_colour = "white" if doubted else row_colour
            axes.plot([interval["low"], interval["high"]], [row, row], color=row_colour, linewidth=2.5, alpha=alpha)
            axes.plot(interval["value"], row, "D", color=row_colour, markerfacecolor=face_colour, markersize=7)
        axes.set_yticks(range(len(rows)), ["\n".join(lines) for lines in labels])
        axes.set(xlabel=xlabel, ylim=(len(rows) - 0.5, -0.5))
    return chart


def ranking_chart(comparison: dict[str, Any] | None) -> Chart | None:
    if comparison is None:
        return None
    groups = [group for group in comparison["groups"] if group["score"]]
    if len(groups) < 2:
        return None
    rows = [(group["label"], group["score"], colour(group["number"]), group["doubted"]) for group in groups]
    return _intervals_chart("Ranking", rows, comparison["title"])


def estimates_chart(run: RunContent) -> Chart | None:
    if not run["headline"]:
        return None
    rows = [("logged policy", run["assessment"]["logged"], _DATA_COLOUR, False)]
    rows += [
        (name.upper(), estimate, COLOURS[0], bool(estimate["doubts"]))
        for name, estimate in run["estimates"].items()
        if "value" in estimate
    ]
    return _intervals_chart("Estimates; hollow ones should not be trusted", rows, "discounted return")


def value_charts(runs: Sequence[RunContent]) -> list[Chart]:
    """One chart per module: its Q-values on the logged steps, against the discounted return of its rollouts."""
    pairs: dict[str, list[tuple[RunContent, str, str]]] = {}
    for run in runs:
        for name in run["curves"]:
            module, slash, kind = name.rpartition("/")
            return_metric = f"evaluation/{module}{slash}discounted_return"
            if kind == "q" and return_metric in run["curves"]:
                prefix = f"{module}: " if module else ""
                pairs.setdefault(prefix, []).append((run, name, return_metric))
    charts = []
    for prefix, module_pairs in pairs.items():
        chart = Chart(f"{prefix}Q against real returns (dashed)")
        charts.append(chart)
        with _draw_into(chart, (3.7, 2.3)) as axes:
            for run, q_metric, return_metric in module_pairs:
                _draw_curve(axes, run["curves"][q_metric], run)
                _draw_curve(axes, run["curves"][return_metric], run, "--")
            axes.set(xlabel="updates", ylabel="discounted return")
            axes.set_xlim(left=0)
    return charts


def _metric_order(name: str) -> tuple[bool, bool]:
    """Losses come first, and throughput last."""
    return "loss/" not in name, name in ("updates_per_second", "data_wait_fraction")


def metric_charts(runs: Sequence[RunContent]) -> list[Chart]:
    names = dict.fromkeys(name for run in runs for name in run["curves"] if not name.startswith("evaluation/"))
    charts = []
    for name in sorted(names, key=_metric_order):
        chart = Chart(name)
        charts.append(chart)
        with _draw_into(chart, (3.7, 2.3)) as axes:
            for run in runs:
                if curve := run["curves"].get(name):
                    _draw_curve(axes, curve, run)
            axes.set(xlabel="updates")
            axes.set_xlim(left=0)
    return charts


def count_chart(distribution: dict[str, Any]) -> Chart:
    """A histogram if the distribution has `edges`, and otherwise a bar for each of its `labels`."""
    chart = Chart(distribution["title"])
    counts = distribution["counts"]
    with _draw_into(chart, (3.7, 2.3)) as axes:
        if "edges" in distribution:
            axes.stairs(counts, distribution["edges"], fill=True, color=COLOURS[0])
        else:
            axes.bar(range(len(counts)), counts, color=COLOURS[0])
            _label_bars(axes, distribution["labels"])
    return chart


def _label_bars(axes: Axes, labels: Sequence[str]) -> None:
    stride = math.ceil(len(labels) / 8)
    max_length = max(4, 30 // min(len(labels), 8))
    shortened = [label if len(label) <= max_length else label[: max_length - 1] + "…" for label in labels]
    axes.set_xticks(range(0, len(labels), stride), shortened[::stride])
    axes.set_xlim(min(-0.6, len(labels) / 2 - 2), max(len(labels) - 0.4, len(labels) / 2 + 1))
    axes.grid(axis="x", visible=False)


def action_chart(counts: dict[str, Any]) -> Chart:
    """The distribution of one action component, under the policy and in the log."""
    chart = Chart(f"{counts['name']}: the policy against the log")
    with _draw_into(chart, (3.7, 2.3)) as axes:
        for key, bar_colour, shift in (("logged", _DATA_COLOUR, -0.2), ("policy", COLOURS[0], 0.2)):
            percentages = 100 * np.array(counts[key]) / max(sum(counts[key]), 1)
            if counts["labels"] is None:
                axes.stairs(percentages, counts["edges"], fill=True, color=bar_colour, alpha=0.6)
            else:
                axes.bar(np.arange(len(percentages)) + shift, percentages, 0.4, color=bar_colour)
        if counts["labels"] is not None:
            _label_bars(axes, counts["labels"])
        axes.set(ylabel="% of steps")
    return chart


def stretch_charts(stretches: Sequence[Sequence[dict[str, Any]]]) -> list[Chart]:
    """One chart per replayed stretch of the log, with a panel for each column, as logged and as replayed."""
    charts = []
    for number, columns in enumerate(stretches, 1):
        chart = Chart(f"Stretch {number}, logged and replayed")
        charts.append(chart)
        with _draw_into(chart, (3.7, 0.7 + 1.1 * len(columns))) as outer_axes:
            outer_axes.set_axis_off()
            for row, series in enumerate(columns):
                axes = outer_axes.inset_axes((0, 1 - (row + 1) / len(columns), 1, 0.78 / len(columns)))
                for key, line_colour in (("logged", _DATA_COLOUR), ("replayed", COLOURS[0])):
                    marker = "." if len(series[key]) < 30 else None
                    axes.plot(series[key], color=line_colour, linewidth=1, marker=marker)
                axes.set_title(textwrap.shorten(series["name"], 40, placeholder="…"), loc="left", fontsize=9, pad=2)
                axes.yaxis.set_major_locator(MaxNLocator(3))
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
                axes.tick_params(labelbottom=row == len(columns) - 1)
            axes.set(xlabel="step")
    return charts
