"""Runs a chunk of traced updates from static input buffers, as CUDA graphs if asked."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from offline_rl.connectors.batch import Batch, map_tensors, tensors_in
from offline_rl.errors import warn
from offline_rl.learning.cuda_graphs import GraphCapturer
from offline_rl.learning.flat_state import BLOCK, FlatState, Untraceable
from offline_rl.learning.learner import Learner
from offline_rl.learning.noise import NoiseRequest
from offline_rl.learning.pure_update import PureUpdate

_MAX_UPDATES_PER_GRAPH = 32
_MAX_INPUT_BYTES = 64 * 2**20
_MAX_PHASES = 8
_MAX_GRAPHS = 48


class ChunkExecutor:
    """Holds the static input buffers, a traced update for each phase, and a CUDA graph for each sequence of phases."""

    def __init__(self, learners: Sequence[Learner], chunk: Batch, cuda_graphs: bool) -> None:
        self._learners = learners
        self.state = FlatState(learners)
        columns = tensors_in(batch_at(chunk, 0))
        updates_in_budget = _MAX_INPUT_BYTES // (len(learners) * sum(column.nbytes for column in columns))
        self._capacity = min(max(updates_in_budget, 1), _MAX_UPDATES_PER_GRAPH)
        self._like = self.state.optimized.weights
        self._columns = [self._buffer(column.shape, column.dtype) for column in columns]
        self._update_numbers = self._like.new_zeros(self._capacity, BLOCK, dtype=torch.long)[:, 0]
        self._offsets = torch.arange(self._capacity, device=self._like.device)
        self._noise: dict[NoiseRequest, Tensor] = {}
        self._capturer = GraphCapturer(self._like.device) if cuda_graphs else None
        self.updates: dict[Hashable, PureUpdate] = {}
        self._graphs: dict[tuple[PureUpdate, ...], Callable[[], None]] = {}

    def _buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Zeros shaped [updates, learners, *shape]. Every update is aligned alike, since alignment affects rounding."""
        size = len(self._learners) * math.prod(shape)
        rows = self._like.new_zeros(self._capacity, math.ceil(size / BLOCK) * BLOCK, dtype=dtype)
        return rows[:, :size].view(self._capacity, len(self._learners), *shape)

    def _phases(self, count: int) -> list[Hashable]:
        first = self._learners[0]
        return [first.objective.phase(update) for update in range(first.updates, first.updates + count)]

    def _shapes_match(self, chunks: Sequence[Batch]) -> bool:
        return [column.shape[1:] for column in tensors_in(chunks[0])] == [column.shape[2:] for column in self._columns]

    def runnable_updates(self, chunks: Sequence[Batch]) -> int:
        """How many of the next updates to run at once: a power of two, so that few graphs are needed, or 0."""
        phases = self._phases(min(len(chunks[0]["mask"]), self._capacity))
        traced = next((index for index, phase in enumerate(phases) if phase not in self.updates), len(phases))
        if not traced or not self._shapes_match(chunks):
            return 0
        length = 1 << (traced.bit_length() - 1)
        needs_new_graph = tuple(self.updates[phase] for phase in phases[:length]) not in self._graphs
        return 1 if needs_new_graph and len(self._graphs) >= _MAX_GRAPHS else length

    def trace_next_phase(self, chunks: Sequence[Batch], compile: bool) -> bool:
        """Traces the next update, if its phase is new, and says whether it was."""
        first = self._learners[0]
        (phase,) = self._phases(1)
        if not self._shapes_match(chunks):
            raise Untraceable("its batches change their shape")
        if phase in self.updates:
            return False
        if len(self.updates) == _MAX_PHASES:
            raise Untraceable(f"it has more than {_MAX_PHASES} phases")
        update = PureUpdate(first, self.state, batch_at(chunks[0], 0), first.updates)
        for request in set(update.requests) - self._noise.keys():
            self._noise[request] = self._buffer(request.shape, torch.float32)
        update.prepare(self._update_numbers[0], self._inputs(update, 0), compile)
        self.updates[phase] = update
        return True

    def dry_run(self, chunks: Sequence[Batch], length: int) -> list[Tensor]:
        """Returns the state that the next updates would lead to, and leaves everything as it was."""
        before = self.state.copy()
        noise_states = [learner.noise.state() for learner in self._learners]
        try:
            updates = self._load(chunks, length)
            if self._capturer is not None:
                self._capturer.warm_up(partial(self._call, updates))
                self.state.restore(before)
            self._launcher(updates)()
            return self.state.copy()
        finally:
            self.state.restore(before)
            for learner, noise_state in zip(self._learners, noise_states, strict=True):
                learner.noise.restore(noise_state)
            for update in self.updates.values():
                update.clear_metrics()

    def run(self, chunks: Sequence[Batch], length: int) -> None:
        updates = self._load(chunks, length)
        try:
            launch = self._launcher(updates)
        # The same updates have been checked in a shorter graph, so they are still right without one.
        except Exception as error:
            warn(f"Some updates are made without a CUDA graph, which is slower: {type(error).__name__}.")
            launch = self._graphs[updates] = partial(self._call, updates)
        launch()
        for update in updates:
            update.count += 1
        for learner in self._learners:
            learner.updates += length

    def _load(self, chunks: Sequence[Batch], length: int) -> tuple[PureUpdate, ...]:
        """Fills the input buffers for the next `length` updates, and returns those updates."""
        updates = tuple(self.updates[phase] for phase in self._phases(length))
        first = self._learners[0].updates
        for buffer, columns in zip(self._columns, zip(*map(tensors_in, chunks), strict=True), strict=True):
            per_learner = [column[:length] for column in columns]
            buffer[:length] = per_learner[0][:, None] if len(per_learner) == 1 else torch.stack(per_learner, dim=1)
        requests = [update.requests for update in updates]
        for row, learner in enumerate(self._learners):
            learner.noise.fill({request: buffer[:, row] for request, buffer in self._noise.items()}, first, requests)
        torch.add(self._offsets, first, out=self._update_numbers)
        return updates

    def _launcher(self, updates: tuple[PureUpdate, ...]) -> Callable[[], None]:
        if self._capturer is None:
            return partial(self._call, updates)
        if updates not in self._graphs:
            self._graphs[updates] = self._capturer.capture(partial(self._call, updates))
        return self._graphs[updates]

    def _call(self, updates: Sequence[PureUpdate]) -> None:
        for row, update in enumerate(updates):
            update(self._update_numbers[row], self._inputs(update, row))

    def _inputs(self, update: PureUpdate, row: int) -> list[Tensor]:
        return [buffer[row] for buffer in (*self._columns, *(self._noise[request] for request in update.requests))]


def batch_at(chunk: Batch, index: int) -> Batch:
    return map_tensors(lambda tensor: tensor[index], chunk)
