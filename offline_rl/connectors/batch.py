"""Training batches, the output of the learner pipeline. docs/algorithms.md lists the keys, shapes and units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from offline_rl.episodes.spaces import map_values

Batch = dict[str, Any]
"""Tensors with one row per step. The observation entries can be passed straight to a network."""


@dataclass(frozen=True)
class History:
    """Observations for a network with memory: sequences, and the steps in them that are the batch's rows."""

    values: Any
    """[sequences, time, ...], starting with the burn-in."""
    mask: Tensor
    """[sequences, time]: false outside the trajectory."""
    at: Tensor
    """[sequences, rows per sequence]: the time index of each of the batch's rows."""


@dataclass(frozen=True)
class Sequences:
    """How trajectories are cut into training sequences for a network with memory."""

    length: int
    burn_in: int


def map_tensors(function: Callable[[Tensor], Any], batch: Batch) -> Batch:
    def map_entry(value: Any) -> Any:
        if isinstance(value, History):
            return History(map_values(function, value.values), function(value.mask), function(value.at))
        return map_values(function, value)

    return {name: map_entry(value) for name, value in batch.items()}


def tensors_in(batch: Batch) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, batch)
    return tensors


def stack_batches(batch: Batch, count: int) -> Batch:
    """Views the batch's rows as `count` equal batches along a new first axis."""
    return map_tensors(lambda tensor: tensor.unflatten(0, (count, -1)), batch)


def concatenate_batches(batches: Sequence[Batch], axis: int) -> Batch:
    joined = (torch.cat(tensors, axis) for tensors in zip(*map(tensors_in, batches), strict=True))
    return map_tensors(lambda _: next(joined), batches[0])


def unstack_batch(stacked: Batch) -> list[Batch]:
    """Splits stacked batches along their first axis, into views that share memory with them."""

    def unstack(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.unbind()
        if isinstance(value, History):
            return [
                History(*fields) for fields in zip(*map(unstack, (value.values, value.mask, value.at)), strict=True)
            ]
        return [map_values(itemgetter(index), value) for index in range(len(stacked["mask"]))]

    return [dict(zip(stacked, values, strict=True)) for values in zip(*map(unstack, stacked.values()), strict=True)]
