"""Reproducible random numbers for objectives, the same whether updates run eagerly or traced."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

_MAX_UPDATES_PER_BLOCK = 64
_MAX_ELEMENTS_PER_BLOCK = 2**22
_SAMPLERS = {"normal": torch.randn, "uniform": torch.rand}


class NoiseRequest(NamedTuple):
    number: int
    """How many requests came before it in the same update."""
    kind: Literal["normal", "uniform"]
    shape: tuple[int, ...]


class Noise(Protocol):
    def draw(self, request: NoiseRequest, update: int) -> Tensor:
        """Standard normal, or uniform in [0, 1)."""

    def fill(
        self, buffers: Mapping[NoiseRequest, Tensor], first: int, schedule: Sequence[Sequence[NoiseRequest]]
    ) -> None:
        """Puts in row i of the buffers what `draw` gives for update `first + i`, whose requests are `schedule[i]`."""

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: Mapping[str, Tensor]) -> None: ...


class SequentialNoise:
    """One stream of numbers, whose position is part of a checkpoint."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def draw(self, request: NoiseRequest, update: int) -> Tensor:
        return _SAMPLERS[request.kind](request.shape, generator=self._generator)

    def fill(
        self, buffers: Mapping[NoiseRequest, Tensor], first: int, schedule: Sequence[Sequence[NoiseRequest]]
    ) -> None:
        for row, requests in enumerate(schedule):
            for request in requests:
                buffers[request][row] = self.draw(request, first + row)

    def state(self) -> dict[str, Tensor]:
        return {"noise": self._generator.get_state()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._generator.set_state(state["noise"])


class BlockNoise:
    """Noise that depends only on the seed and the update's number. One kernel draws it for a block of updates."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._generator = torch.Generator(device)
        self._blocks: dict[int, tuple[tuple[NoiseRequest, int], Tensor]] = {}

    def _rest_of_block(self, request: NoiseRequest, update: int) -> Tensor:
        """The noise for this update and the later ones of its block, as [updates, *shape]."""
        length = min(max(_MAX_ELEMENTS_PER_BLOCK // max(math.prod(request.shape), 1), 1), _MAX_UPDATES_PER_BLOCK)
        block, offset = divmod(update, length)
        if request.number not in self._blocks or self._blocks[request.number][0] != (request, block):
            seed = np.random.SeedSequence([self._seed, request.number, block]).generate_state(1, np.uint64)[0]
            generator = self._generator.manual_seed(int(seed))
            noise = _SAMPLERS[request.kind]((length, *request.shape), generator=generator, device=generator.device)
            self._blocks[request.number] = (request, block), noise
        return self._blocks[request.number][1][offset:]

    def draw(self, request: NoiseRequest, update: int) -> Tensor:
        return self._rest_of_block(request, update)[0].clone()

    def fill(
        self, buffers: Mapping[NoiseRequest, Tensor], first: int, schedule: Sequence[Sequence[NoiseRequest]]
    ) -> None:
        for request in {request for requests in schedule for request in requests}:
            row = 0
            while row < len(schedule):
                noise = self._rest_of_block(request, first + row)[: len(schedule) - row]
                buffers[request][row : row + len(noise)] = noise
                row += len(noise)

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """There is no state to restore."""


def noise_for(seed: int, device: torch.device) -> Noise:
    return BlockNoise(seed, device) if device.type == "cuda" else SequentialNoise(seed)
