"""All-reduces as operations of a trace. The caller decides what each does when the trace runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from offline_rl.learning.collectives import Collectives

Exchange = Callable[[Tensor], object]
"""Sums a tensor over all ranks, in place, or stands in for that."""

_EXCHANGE: ContextVar[Exchange] = ContextVar("exchange")


@contextmanager
def exchanging_by(function: Exchange) -> Iterator[None]:
    """In the block, traced all-reduces call this function."""
    token = _EXCHANGE.set(function)
    try:
        yield
    finally:
        _EXCHANGE.reset(token)


def exchange(values: Tensor) -> None:
    _EXCHANGE.get()(values)


@torch.library.custom_op("offline_rl::all_reduce", mutates_args=())
def _all_reduce(values: Tensor, previous: Tensor | None) -> Tensor:
    """It depends on the previous all-reduce's result, so that no rank's compiler can swap the two."""
    total = values.clone(memory_format=torch.contiguous_format)
    exchange(total)
    return total


@_all_reduce.register_fake
def _all_reduce_shape(values: Tensor, previous: Tensor | None) -> Tensor:
    return values.new_empty(values.shape)


@dataclass(frozen=True)
class TracedCollectives(Collectives):
    """The collectives of one update. They return new tensors, and leave their arguments as they are."""

    results: list[Tensor] = field(default_factory=list)

    @classmethod
    def like(cls, collectives: Collectives) -> Self:
        return cls(collectives.rank_info, collectives.first_row, collectives.global_rows)

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.is_alone:
            return values
        self.results.append(_all_reduce(values, self.results[-1] if self.results else None))
        return self.results[-1]
