"""Noise and means for one update: the only code that knows over which rows, and whose, a mean is taken."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from offline_rl.algorithms.base import Loss
from offline_rl.errors import InputError
from offline_rl.learning.peers import Peers


class UpdateStep:
    def __init__(self, update: int, rows: Tensor, generator: torch.Generator, peers: Peers) -> None:
        self.update, self._rows, self._generator, self._peers = update, rows, generator, peers
        self._count = rows.sum(dtype=torch.float32)
        self._logged: dict[str, tuple[Tensor, Tensor]] = {}

    def normal(self, *shape: int) -> Tensor:
        return self._noise(torch.randn, shape)

    def uniform(self, *shape: int) -> Tensor:
        return self._noise(torch.rand, shape) * 2 - 1

    def _noise(self, draw: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        """Each learner draws for the whole batch and keeps its rows, so a row's noise is the same with any number."""
        peers, rows = self._peers, len(self._rows)
        noise = draw(peers.rows or rows, *shape, generator=self._generator, device=self._rows.device)
        return noise[peers.first_row : peers.first_row + rows]

    def _sum_and_count(self, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if values.shape != self._rows.shape:
            raise InputError(
                f"Losses and logged values must have one number per row, shape {tuple(self._rows.shape)}, "
                f"but one has shape {tuple(values.shape)}. The learner takes the mean."
            )
        counted = self._rows if mask is None else self._rows & mask
        count = self._count if mask is None else counted.sum(dtype=torch.float32)
        return torch.where(counted, values.float(), 0).sum(), count

    def mean(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        total, count = self._peers.add_up(torch.stack(self._sum_and_count(values.detach(), mask))).unbind()
        return total / count.clamp(min=1)

    def log(self, name: str, values: Tensor, mask: Tensor | None = None) -> None:
        if values.ndim == 0:
            self._logged[name] = values.detach().to(self._count, copy=True), torch.ones_like(self._count)
        else:
            self._logged[name] = self._sum_and_count(values.detach(), mask)

    def finish(self, losses: Mapping[str, Loss]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """This learner's terms of the mean losses, and the metrics of the whole batch."""
        pairs = {f"loss/{name}": self._sum_and_count(*loss) for name, loss in losses.items()} | self._logged
        flat = torch.stack([own.detach() for pair in pairs.values() for own in pair])
        totals, counts = self._peers.add_up(flat).view(-1, 2).unbind(1)
        counts = counts.clamp(min=1)
        terms = [own / count for (own, _), count in zip(pairs.values(), counts, strict=True) if own.requires_grad]
        return terms, dict(zip(pairs, totals / counts, strict=True))
