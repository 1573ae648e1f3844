"""From arrays in the host's memory to tensors on a learner's device."""

import threading
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

_PIECE_BYTES = 32 * 2**20
CAPTURE_LOCK = threading.Lock()
"""While one thread captures a CUDA graph, torch lets no other draw random numbers on the GPU, as a piece might."""


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since torch reuses freed memory only within a stream."""
    return torch.cuda.Stream(device)


def upload(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """To a GPU they go on a stream of their own, so that only the calling thread waits, and the learner goes on."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type != "cuda":
        return {name: own.to(device) for name, own in tensors.items()}
    copying = _stream(device)
    with torch.cuda.stream(copying):
        copies = {name: torch.empty_like(own, device=device) for name, own in tensors.items()}
        for name, own in tensors.items():
            # Piece by piece, or a second copy of the whole pool would stay pinned.
            size = _PIECE_BYTES // own.element_size()
            for target, source in zip(copies[name].view(-1).split(size), own.view(-1).split(size), strict=True):
                target.copy_(source.pin_memory(), non_blocking=True)
    copying.synchronize()
    for own in copies.values():
        own.record_stream(torch.cuda.current_stream(device))
    return copies
