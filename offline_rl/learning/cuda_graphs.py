"""Captures a function as a CUDA graph, which then replays in one launch."""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import torch

from offline_rl.loading.device_transfer import CAPTURE_LOCK

_MAX_QUEUED_REPLAYS = 4


class GraphCapturer:
    """Its graphs share their scratch memory, so each must leave its results in tensors that existed before."""

    def __init__(self, device: torch.device) -> None:
        # Streams come from a pool for each priority, and uploads must not land in the one that is being captured.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._pool = torch.cuda.graph_pool_handle()
        self._queued: deque[torch.cuda.Event] = deque()

    def warm_up(self, function: Callable[[], None]) -> None:
        """Runs the function once, since CUDA libraries initialise on first use and that must not be captured."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            function()
        current.wait_stream(self._stream)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays this one's kernels on the same memory. Capturing itself computes nothing."""
        graph = torch.cuda.CUDAGraph()
        with CAPTURE_LOCK, torch.cuda.stream(self._stream), ExitStack() as stack:
            # Garbage-collecting an earlier run's graph would invalidate the capture.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            function()
        return lambda: self._replay(graph)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """The host stays only a few replays ahead of the GPU, so that progress is accurate and a stop is prompt."""
        with torch.cuda.device(self._stream.device):
            graph.replay()
            self._queued.append(torch.cuda.current_stream().record_event())
        if len(self._queued) > _MAX_QUEUED_REPLAYS:
            self._queued.popleft().synchronize()
