"""The forward and backward pass of an update, recorded as a CUDA graph and replayed in one launch."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.connectors.batch import Batch, map_tensors, tensors_in
from offline_rl.learning.step import Metrics

_REHEARSALS = 3
"""Libraries set themselves up on first use, which must not be recorded."""


class Recorder:
    def __init__(self, generator: torch.Generator) -> None:
        # Streams come from a pool for each priority, and uploads must not land in the one that is being recorded.
        self._generator, self._stream = generator, torch.cuda.Stream(generator.device, priority=-1)

    def rehearse(self, work: Callable[[], Metrics]) -> Metrics:
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            metrics = work()
        current.wait_stream(self._stream)
        return metrics

    def record(self, work: Callable[[], Metrics]) -> tuple[Callable[[], Any], Metrics]:
        """How to replay the work, and where each replay leaves its metrics. Recording computes nothing."""
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self._generator)
        # The prefetching thread goes on using the GPU meanwhile.
        with (
            torch.cuda.device(self._stream.device),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            metrics = work()
        return graph.replay, metrics


@dataclass(frozen=True)
class _Recording:
    """A replay reads and writes the very memory that was recorded."""

    inputs: list[Tensor]
    replay: Callable[[], Any]
    metrics: Metrics
    gradients: list[Tensor | None]


class Graphs:
    """One recording for each phase of the objective and each shape of batch."""

    def __init__(self, parameters: Sequence[nn.Parameter], generator: torch.Generator) -> None:
        self._parameters, self._recorder = parameters, Recorder(generator)
        self._seen: Counter[Hashable] = Counter()
        self._recordings: dict[Hashable, _Recording] = {}

    def differentiate(self, work: Callable[[Batch], Metrics], batch: Batch, phase: Hashable) -> Metrics:
        """As `work(batch)`, which must give the parameters new gradients."""
        tensors = tensors_in(batch)
        key = phase, *(own.shape for own in tensors)
        self._seen[key] += 1
        if self._seen[key] <= _REHEARSALS:
            return self._recorder.rehearse(lambda: work(batch))
        if key not in self._recordings:
            kept = map_tensors(torch.clone, batch)
            replay, metrics = self._recorder.record(lambda: work(kept))
            self._recordings[key] = _Recording(
                tensors_in(kept), replay, metrics, [own.grad for own in self._parameters]
            )
        recording = self._recordings[key]
        torch._foreach_copy_(recording.inputs, tensors)
        recording.replay()
        for own, gradient in zip(self._parameters, recording.gradients, strict=True):
            own.grad = gradient
        names, means = recording.metrics
        return names, means.clone()
