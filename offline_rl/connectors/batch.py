"""What the learner pipeline puts out. docs/algorithms.md lists the keys, shapes and units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from offline_rl.episodes.spaces import map_values

Batch = dict[str, Any]
"""Tensors with one row per step. Networks take the observation entries as they are."""


@dataclass(frozen=True)
class History:
    """Observations for a network with memory: sequences, and the steps in them that are the batch's rows."""

    values: Any
    """[sequences, time, ...], starting with the burn-in."""
    mask: Tensor
    """[sequences, time]: false outside the trajectory."""
    at: Tensor
    """[sequences, rows per sequence]: positions in time."""


@dataclass(frozen=True)
class Sequences:
    """How trajectories are cut for a network with memory."""

    length: int
    burn_in: int


def map_tensors(change: Callable[[Tensor], Any], batch: Batch) -> Batch:
    def changed(value: Any) -> Any:
        if isinstance(value, History):
            return History(map_values(change, value.values), change(value.mask), change(value.at))
        return map_values(change, value)

    return {name: changed(value) for name, value in batch.items()}


def tensors_in(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, batch)
    return found


def split_batch(batch: Batch, parts: int) -> list[Batch]:
    """Equal parts that share the batch's memory."""

    def split(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.chunk(parts)
        if isinstance(value, History):
            return [History(*own) for own in zip(*map(split, (value.values, value.mask, value.at)), strict=True)]
        chunks = map_values(lambda leaf: list(leaf.chunk(parts)), value)
        return [map_values(lambda own, part=part: own[part], chunks) for part in range(parts)]

    return [dict(zip(batch, values, strict=True)) for values in zip(*map(split, batch.values()), strict=True)]
