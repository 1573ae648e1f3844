"""Labels for the features that the input pieces make, by which a feature is found again once a category has grown."""

from collections.abc import Sequence
from typing import NamedTuple

from gymnasium.spaces import Box, MultiBinary

from offline_rl.connectors.feature_kinds import is_image, vector_size
from offline_rl.episodes.spaces import Leaf, categories


class Label(NamedTuple):
    """One number of a leaf's vector, or one row of its embedding table."""

    slot: str
    """Which element of which column, at which step."""
    value: str | int | None
    """The category that it stands for. A plain number has its position."""


def leaf_labels(name: str, leaf: Leaf, words: Sequence[str] | None = None) -> list[Label]:
    """In the order of `as_vector`. An image has none."""
    if isinstance(leaf, Box | MultiBinary):
        return [] if is_image(leaf) else number_labels(name, vector_size(leaf))
    if words is not None:
        return [Label(name, word) for word in words]
    counts, starts = categories(leaf)
    return [
        Label(f"{name}[{element}]", value)
        for element, (count, start) in enumerate(zip(counts.tolist(), starts.tolist(), strict=True))
        for value in range(start, start + count)
    ]


def number_labels(name: str, size: int) -> list[Label]:
    return [Label(name, position) for position in range(size)]


def repeated(labels: Sequence[Label], steps: int) -> list[Label]:
    """The labels of several steps' vectors, joined."""
    return [Label(f"{label.slot}@{step}", label.value) for step in range(steps) for label in labels]
