"""Plays a chunk of actions one step at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.episodes.spaces import Space, from_leaves, leaves, shape_of, to_leaves


class ActionQueue:
    """A queue holds, by leaf, the actions that a chunk has yet to play, in the environment's units.

    A chunk is predicted at every step whose number is a multiple of `executed`, so a queue needs no counter.
    """

    def __init__(self, space: Space, executed: int) -> None:
        self._space, self._executed = space, executed
        self.initial: dict[str, Tensor] = {}
        """Empty if every step has a prediction of its own."""
        if executed > 1:
            for name, leaf in leaves(space, "action").items():
                dtype = torch.float32 if leaf.dtype == np.float32 else torch.float64
                self.initial[name] = torch.zeros(executed - 1, *shape_of(leaf), dtype=dtype)

    def is_due(self, steps: Tensor) -> Tensor:
        """Which of these steps [rows] begin a chunk."""
        return steps % self._executed == 0

    def advance(self, chunk: Any, queues: Mapping[str, Tensor], steps: Tensor) -> tuple[Any, dict[str, Tensor]]:
        """This step's action [rows, 1, ...], and the queues after it.

        `chunk` [rows, executed, ...] serves the rows that are due. If none is, it may be None.
        """
        actions, rest = {}, {}
        for name, queue in queues.items():
            pending = torch.cat([queue, queue[:, -1:]], dim=1)
            if chunk is not None:
                is_due = self.is_due(steps).reshape(-1, *[1] * (queue.ndim - 1))
                pending = torch.where(is_due, to_leaves(self._space, chunk, "action")[name].to(queue.dtype), pending)
            actions[name], rest[name] = pending[:, :1], pending[:, 1:]
        return from_leaves(self._space, actions, "action"), rest
