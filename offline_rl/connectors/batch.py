"""What the learner pipeline puts out. docs/algorithms.md lists the keys, shapes and units."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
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


def stack_batches(batch: Batch, count: int) -> Batch:
    """Views its rows as `count` equal batches along a new first axis."""
    return map_tensors(lambda tensor: tensor.unflatten(0, (count, -1)), batch)


def unstack_batch(stacked: Batch) -> list[Batch]:
    """The batches share its memory."""

    def unstack(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.unbind()
        if isinstance(value, History):
            return [History(*parts) for parts in zip(*map(unstack, (value.values, value.mask, value.at)), strict=True)]
        return [map_values(itemgetter(number), value) for number in range(len(stacked["mask"]))]

    return [dict(zip(stacked, values, strict=True)) for values in zip(*map(unstack, stacked.values()), strict=True)]
