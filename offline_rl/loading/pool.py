"""Whole trajectories in flat tensors, from which windows are gathered."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.connectors.window import Window, nested_window
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.loading.rows import RowFormat
from offline_rl.storage.columns import from_binary


class Pool:
    """Row 0 is all zeros, and stands for every step outside a trajectory."""

    def __init__(
        self, tables: Iterable[pa.Table], rows: int, format: RowFormat, spaces: AgentSpaces, device: torch.device
    ) -> None:
        self._spaces, self._agents, self.device = spaces, format.agents, device
        arrays = {name: np.zeros((rows + 1, *shape), dtype) for name, (dtype, shape) in format.columns.items()}
        filled = 1
        for table in tables:
            for part in table.to_batches():
                for name, (dtype, shape) in format.columns.items():
                    arrays[name][filled : filled + len(part)] = from_binary(part[name], dtype, shape)
                filled += len(part)
        if filled != rows + 1:
            raise RuntimeError(f"The read gave {filled - 1} rows where the index has {rows}.")
        self.columns = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        self.rows = rows + 1
        self._remaining = self.columns.pop("remaining")
        self.has_open_ends = bool((self._remaining == 1).sum() > self.columns["terminated"].sum())
        """Whether any trajectory ends without terminating."""

    def starts(self, length: int) -> Tensor:
        """The first row of each of the sequences of `length` steps into which the trajectories are cut."""
        return torch.nonzero(self.columns["acted"] & (self.columns["step"] % length == 0)).squeeze(1)

    def last_observed(self, rows: Tensor) -> Tensor:
        """For each row, the row of its trajectory's last known observation."""
        closing = rows + self._remaining[rows]
        return closing - (~self.columns["mask"][closing]).long()

    def window(self, rows: Tensor, back: int, ahead: int) -> Window:
        """The steps from `back` before each row to `ahead` after it."""
        index = rows[:, None]
        if back or ahead:
            shifts = torch.arange(-back, ahead + 1, device=self.device)
            inside = (shifts >= -self.columns["step"][index]) & (shifts <= self._remaining[index])
            index = (index + shifts) * inside
        flat = index.flatten()
        gathered = {
            name: column.index_select(0, flat).unflatten(0, index.shape) for name, column in self.columns.items()
        }
        return nested_window(gathered, self._spaces, self._agents)
