"""The report of a dataset: its returns, lengths and ends, and what its observations and actions cover."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from offline_rl.episodes.spaces import AgentSpaces, Array, Leaf, categories, shape_of
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.datasets import Reference, open_dataset
from offline_rl.reports.fragments import dataset_fragment
from offline_rl.reports.html_pages import page_path, write_page
from offline_rl.secret_redaction import hide_in_document
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import episode_table

_BINS = 30
_MAX_BARS = 30
_MAX_CHARTS = 48
_MAX_LABELS = 8
_SAMPLED_UNITS = 64


def report_dataset(dataset: Reference, *, out: AnyPath | str | None = None, force: bool = False) -> AnyPath:
    """Writes an HTML page on a dataset, with the JSON beside it: by default as NAME-report.html, here."""
    opened = open_dataset(dataset)
    episodes = episode_table(opened.index)
    summary = hide_in_document(opened.summary())
    distributions = {"Return": opened.returns(), "Length in steps": episodes["length"].to_numpy()}
    ends = {"title": "How trajectories end", "labels": list(summary["ends"]), "counts": list(summary["ends"].values())}
    content = {
        "dataset": summary,
        "episodes": [*(_histogram(title, values) for title, values in distributions.items() if len(values)), ends],
        "coverage": [_coverage(opened, number) for number in range(len(opened.manifest.spaces))],
    }
    page = page_path(out or f"{opened.name or 'dataset'}-report.html", force)
    return write_page(page, content, opened.name or opened.path.name, dataset_fragment(content))


def _histogram(title: str, values: Array) -> dict[str, Any]:
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * abs(high):
        return {"title": title, "labels": [f"{low:g}"], "counts": [len(values)]}
    if (values % 1 == 0).all():
        if high - low < _MAX_LABELS:
            counts = np.bincount((values - low).astype(int)).tolist()
            return {
                "title": title,
                "labels": [f"{low + offset:.0f}" for offset in range(len(counts))],
                "counts": counts,
            }
        width = math.ceil((high - low + 1) / _BINS)
        edges = low - 0.5 + width * np.arange(math.ceil((high - low + 1) / width) + 1)
    else:
        edges = np.linspace(low, high, _BINS + 1)
    return {"title": title, "edges": edges.tolist(), "counts": np.histogram(values, edges)[0].tolist()}


def _coverage(dataset: Dataset, spaces_number: int) -> dict[str, Any]:
    """Histograms of actions and observations. A large dataset is sampled, by evenly spaced row groups."""
    agents = [agent for agent, number in dataset.manifest.agents.items() if number == spaces_number]
    spaces = dataset.spaces[agents[0]]
    units = [unit for unit in dataset.read_units() if unit.trajectories["agent"][0].as_py() in agents]
    blocks = [unit.read(spaces.columns()) for unit in units[:: math.ceil(len(units) / _SAMPLED_UNITS)]]
    charts: dict[str, list[dict[str, Any]]] = {"action": [], "obs": []}
    for name, leaf in spaces.columns().items():
        values = np.concatenate([block.columns[name].values[block.columns[name].present] for block in blocks])
        charts[name.partition(".")[0]] += _leaf_charts(name, leaf, values.reshape(len(values), -1), spaces)
    return {
        "agents": agents,
        "steps": int(sum(block.lengths.sum() for block in blocks)),
        **{role: role_charts[:_MAX_CHARTS] for role, role_charts in charts.items()},
        "not_shown": sum(max(len(role_charts) - _MAX_CHARTS, 0) for role_charts in charts.values()),
    }


def _leaf_charts(name: str, leaf: Leaf, values: Array, spaces: AgentSpaces) -> list[dict[str, Any]]:
    size = math.prod(shape_of(leaf))
    if isinstance(leaf, Box) and size > 2 * _MAX_CHARTS:
        stride = len(values) * size // 10**6 + 1
        return [_histogram(f"{name}, all {size:,} numbers", values[::stride].ravel().astype(float))]
    charts = []
    for element in range(size):
        title = spaces.naming.element_name(name, element, size)
        column = values[:, element]
        if isinstance(leaf, Box):
            charts.append(_histogram(title, column.astype(float)))
            continue
        count, start = (int(array[element]) for array in categories(leaf))
        counts = np.bincount(column - start, minlength=count)
        most_frequent = np.sort(np.argsort(-counts, kind="stable")[:_MAX_BARS]).tolist()
        vocabulary = spaces.naming.vocabularies.get(name)
        labels = [vocabulary[index] if vocabulary else str(start + index) for index in most_frequent]
        if count > _MAX_BARS:
            title += f", the {_MAX_BARS} most frequent of {count:,}"
        charts.append({"title": title, "labels": labels, "counts": counts[most_frequent].tolist()})
    return charts
