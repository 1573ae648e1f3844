"""Captures a function as a CUDA graph, which then replays in one launch."""

import gc
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from offline_rl.learning.traced_collectives import exchange, exchanging_by
from offline_rl.loading.device_transfer import CAPTURE_LOCK

_MAX_QUEUED_REPLAYS = 4


class GraphCapturer:
    """Its graphs share their scratch memory, so each must leave its results in tensors that existed before."""

    def __init__(self, device: torch.device) -> None:
        # Streams come from a pool for each priority, and uploads must not land in the one that is being captured.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._pool = torch.cuda.graph_pool_handle()
        self._queued: deque[torch.cuda.Event] = deque()
        self._exchange_buffers: dict[tuple[torch.Size, torch.dtype], Tensor] = {}

    def warm_up(self, function: Callable[[], None]) -> None:
        """Runs the function once, since CUDA libraries initialise on first use and that must not be captured."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            function()
        current.wait_stream(self._stream)

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that replays this one's kernels on the same memory. Capturing itself computes nothing.

        Each all-reduce ends one graph and begins the next, so NCCL is never captured and ranks need not capture alike.
        """
        graphs: list[torch.cuda.CUDAGraph] = []
        exchanged: list[Tensor] = []

        def begin_graph() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def split_at(values: Tensor) -> None:
            buffer = self._exchange_buffers.setdefault((values.shape, values.dtype), torch.empty_like(values))
            exchanged.append(buffer.copy_(values))
            graphs[-1].capture_end()
            begin_graph()
            values.copy_(buffer)

        with CAPTURE_LOCK, torch.cuda.stream(self._stream), exchanging_by(split_at), ExitStack() as stack:
            # Garbage-collecting an earlier run's graph would invalidate the capture.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            begin_graph()
            stack.callback(lambda: graphs[-1].capture_end())
            function()
        return lambda: self._replay(graphs, exchanged)

    def _replay(self, graphs: Sequence[torch.cuda.CUDAGraph], exchanged: Sequence[Tensor]) -> None:
        """The host stays only a few replays ahead of the GPU, so that progress is accurate and a stop is prompt."""
        with torch.cuda.device(self._stream.device):
            graphs[0].replay()
            for buffer, graph in zip(exchanged, graphs[1:], strict=True):
                exchange(buffer)
                graph.replay()
            self._queued.append(torch.cuda.current_stream().record_event())
        if len(self._queued) > _MAX_QUEUED_REPLAYS:
            self._queued.popleft().synchronize()
