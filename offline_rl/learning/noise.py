"""The random numbers that an objective asks for."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

_MOST_UPDATES_PER_BLOCK, _MOST_NUMBERS_PER_BLOCK = 64, 2**22
_DRAW = {"normal": torch.randn, "uniform": torch.rand}


class NoiseRequest(NamedTuple):
    number: int
    """How many requests came before it in the same update."""
    kind: Literal["normal", "uniform"]
    shape: tuple[int, ...]


class Noise(Protocol):
    def draw(self, request: NoiseRequest, update: int) -> Tensor:
        """Standard normal, or uniform in [0, 1)."""

    def fill(self, buffers: Mapping[NoiseRequest, Tensor], first: int, made: Sequence[Sequence[NoiseRequest]]) -> None:
        """Puts in row i of the buffers what `draw` would give update `first + i`, whose requests are `made[i]`."""

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: Mapping[str, Tensor]) -> None: ...


class SequentialNoise:
    """One stream of numbers, whose position is part of a checkpoint."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def draw(self, request: NoiseRequest, update: int) -> Tensor:
        return _DRAW[request.kind](request.shape, generator=self._generator)

    def fill(self, buffers: Mapping[NoiseRequest, Tensor], first: int, made: Sequence[Sequence[NoiseRequest]]) -> None:
        for row, requests in enumerate(made):
            for request in requests:
                buffers[request][row] = self.draw(request, first + row)

    def state(self) -> dict[str, Tensor]:
        return {"noise": self._generator.get_state()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._generator.set_state(state["noise"])


class BlockNoise:
    """A function of the seed and the update's number. One kernel draws it for a block of updates."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed, self._generator = seed, torch.Generator(device)
        self._blocks: dict[int, tuple[tuple[NoiseRequest, int], Tensor]] = {}

    def _from(self, request: NoiseRequest, update: int) -> Tensor:
        """[updates, *shape]: for this update and the rest of its block."""
        length = min(max(_MOST_NUMBERS_PER_BLOCK // max(math.prod(request.shape), 1), 1), _MOST_UPDATES_PER_BLOCK)
        block, offset = divmod(update, length)
        if request.number not in self._blocks or self._blocks[request.number][0] != (request, block):
            seed = np.random.SeedSequence([self._seed, request.number, block]).generate_state(1, np.uint64)[0]
            generator = self._generator.manual_seed(int(seed))
            numbers = _DRAW[request.kind]((length, *request.shape), generator=generator, device=generator.device)
            self._blocks[request.number] = (request, block), numbers
        return self._blocks[request.number][1][offset:]

    def draw(self, request: NoiseRequest, update: int) -> Tensor:
        return self._from(request, update)[0].clone()

    def fill(self, buffers: Mapping[NoiseRequest, Tensor], first: int, made: Sequence[Sequence[NoiseRequest]]) -> None:
        for request in {request for requests in made for request in requests}:
            row = 0
            while row < len(made):
                numbers = self._from(request, first + row)[: len(made) - row]
                buffers[request][row : row + len(numbers)] = numbers
                row += len(numbers)

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """It has no position."""


def noise_for(seed: int, device: torch.device) -> Noise:
    return BlockNoise(seed, device) if device.type == "cuda" else SequentialNoise(seed)
