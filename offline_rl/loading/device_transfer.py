"""Copies arrays from host memory to a learner's device."""

import threading
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

_PINNED_CHUNK_BYTES = 32 * 2**20
CAPTURE_LOCK = threading.Lock()
"""While one thread captures a CUDA graph, torch lets no other draw random numbers on the GPU, as a piece might."""


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One per device, since torch's allocator reuses freed memory only within a stream."""
    return torch.cuda.Stream(device)


def upload(arrays: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Copies to a GPU use a side stream, so that only the calling thread waits while the learner keeps running."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type != "cuda":
        return {name: tensor.to(device) for name, tensor in tensors.items()}
    stream = _copy_stream(device)
    with torch.cuda.stream(stream):
        copies = {name: torch.empty_like(tensor, device=device) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            # In chunks, or a second copy of the whole pool would stay in pinned memory.
            chunk_size = _PINNED_CHUNK_BYTES // tensor.element_size()
            for target, source in zip(
                copies[name].view(-1).split(chunk_size), tensor.view(-1).split(chunk_size), strict=True
            ):
                target.copy_(source.pin_memory(), non_blocking=True)
    stream.synchronize()
    for tensor in copies.values():
        tensor.record_stream(torch.cuda.current_stream(device))
    return copies
