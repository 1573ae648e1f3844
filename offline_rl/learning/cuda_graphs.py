"""Captures work as a CUDA graph, which then runs in one launch."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import torch

from offline_rl.loading.device_transfer import CAPTURE_LOCK

_MOST_QUEUED = 4


class GraphCapturer:
    """Its graphs share their scratch memory, so each must leave its results in tensors that existed before."""

    def __init__(self, device: torch.device) -> None:
        # Streams come from a pool for each priority, and uploads must not land in the one that is being captured.
        self._stream, self._pool = torch.cuda.Stream(device, priority=-1), torch.cuda.graph_pool_handle()
        self._queued: deque[torch.cuda.Event] = deque()

    def warm_up(self, work: Callable[[], None]) -> None:
        """Libraries set themselves up on first use, which must not be captured."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            work()
        current.wait_stream(self._stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that does the work again, on the very same memory. Capturing computes nothing."""
        graph = torch.cuda.CUDAGraph()
        with CAPTURE_LOCK, torch.cuda.stream(self._stream), ExitStack() as stack:
            # Collecting an earlier run's graph would spoil the capture.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            work()
        return lambda: self._replay(graph)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """The host stays only a little ahead of the GPU, so that progress is true and a stop comes soon."""
        with torch.cuda.device(self._stream.device):
            graph.replay()
            self._queued.append(torch.cuda.current_stream().record_event())
        if len(self._queued) > _MOST_QUEUED:
            self._queued.popleft().synchronize()
