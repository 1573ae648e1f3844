"""Makes the updates of one or more learners in chunks, each as one CUDA graph where there is a GPU."""

import math
import warnings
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

_MOST_UPDATES_PER_GRAPH, _MOST_INPUT_BYTES = 32, 64 * 2**20
_MOST_PHASES, _MOST_GRAPHS = 8, 48
_CHECKED_UPDATES = 4
_TOLERANCES = {"float32": 0.05, "bfloat16": 0.4}
"""Of the distance that the state moves. Adam makes much of the rounding in gradients that are nearly zero."""


class TracedLearner:
    """Drives eager learners that differ only in their state and their noise, and that have made equally many updates.

    It checks its first updates against theirs. After a mismatch or a failure it leaves the updates to them.
    """

    def __init__(self, learners: Sequence[Learner], *, compile: bool, cuda_graphs: bool) -> None:
        self._learners, self._compile, self._cuda_graphs = learners, compile, cuda_graphs
        self._runner: _ChunkExecutor | None = None
        self._unchecked = _CHECKED_UPDATES
        self.gave_up: str | None = None

    @property
    def has_started(self) -> bool:
        return self._runner is not None

    def update(self, chunks: Sequence[Batch]) -> None:
        """A chunk for each learner. Its tensors have a first axis with one entry for each update."""
        done, count = 0, len(chunks[0]["mask"])
        while done < count:
            rest = [map_tensors(lambda tensor, done=done: tensor[done:], chunk) for chunk in chunks]  # type: ignore[misc]
            # The first update sets running statistics, which would take a trace of its own.
            if self.gave_up is not None or self._learners[0].updates == 0:
                done += self._update_eagerly(rest, 1)
            elif (runner := self._runner) is not None and self._unchecked <= 0 and (length := runner.ready_for(rest)):
                runner.run(rest, length)
                done += length
            else:
                done += self._update_and_check(rest)

    def flush_metrics(self) -> None:
        """Lets the learners' `drain` see them."""
        if self._runner is not None:
            for update in self._runner.updates.values():
                update.move_metrics([learner.totals for learner in self._learners])

    def _update_eagerly(self, chunks: Sequence[Batch], count: int) -> int:
        for learner, chunk in zip(self._learners, chunks, strict=True):
            for number in range(count):
                learner.update(_batch(chunk, number))
        return count

    def _update_and_check(self, chunks: Sequence[Batch]) -> int:
        self.flush_metrics()
        try:
            runner = self._runner = self._runner or _ChunkExecutor(self._learners, chunks[0], self._cuda_graphs)
            before = runner.state.copy()
            if runner.learn_phase(chunks, self._compile):
                self._unchecked = _CHECKED_UPDATES
            length = min(runner.ready_for(chunks), 2)
            traced = runner.try_out(chunks, length)
        # Tracing and compiling fail in many ways, and a real fault will show again in the eager update.
        except Exception as error:
            self._compile &= not isinstance(error, Untraceable)
            self._give_up(str(error) if isinstance(error, Untraceable) else _first_line(error))
            return 0
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            self._update_eagerly(chunks, length)
        if _agree(before, traced, runner.state.tensors(), _TOLERANCES[self._learners[0].precision]):
            # So that the weights do not depend on where a run was resumed.
            runner.state.restore(traced)
            self._unchecked -= length
        else:
            self._give_up("its first traced updates differ from the plain ones")
        return length

    def _give_up(self, reason: str) -> None:
        """On compiling first, if that leaves anything to gain."""
        self._runner, name = None, type(self._learners[0].objective).__name__
        if self._compile and (self._cuda_graphs or len(self._learners) > 1):
            self._compile = False
            warn(f"{name} is trained without compiling, which is slower: {reason}.")
            return
        self.gave_up = reason
        for learner in self._learners:
            # This puts an LSTM's weights back where cuDNN wants them.
            learner.objective.to(learner.trained[0].device)
        warn(f"{name} is trained one operation at a time, which is slower on a GPU: {reason}.")


class _ChunkExecutor:
    """Holds the memory that the updates read, an update for each phase, and a graph for each sequence of phases."""

    def __init__(self, learners: Sequence[Learner], chunk: Batch, cuda_graphs: bool) -> None:
        self._learners, self.state = learners, FlatState(learners)
        columns = tensors_in(_batch(chunk, 0))
        fitting = _MOST_INPUT_BYTES // (len(learners) * sum(column.nbytes for column in columns))
        self._capacity = min(max(fitting, 1), _MOST_UPDATES_PER_GRAPH)
        self._like = self.state.optimized.weights
        self._columns = [self._buffer(column.shape, column.dtype) for column in columns]
        self._numbers = self._like.new_zeros(self._capacity, BLOCK, dtype=torch.long)[:, 0]
        self._offsets = torch.arange(self._capacity, device=self._like.device)
        self._noise: dict[NoiseRequest, Tensor] = {}
        self._capturer = GraphCapturer(self._like.device) if cuda_graphs else None
        self.updates: dict[Hashable, PureUpdate] = {}
        self._graphs: dict[tuple[PureUpdate, ...], Callable[[], None]] = {}

    def _buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """[updates, learners, *shape], with every update aligned alike, since alignment decides how sums round."""
        size = len(self._learners) * math.prod(shape)
        rows = self._like.new_zeros(self._capacity, math.ceil(size / BLOCK) * BLOCK, dtype=dtype)
        return rows[:, :size].view(self._capacity, len(self._learners), *shape)

    def _phases(self, count: int) -> list[Hashable]:
        first = self._learners[0]
        return [first.objective.phase(update) for update in range(first.updates, first.updates + count)]

    def _fits(self, chunks: Sequence[Batch]) -> bool:
        return [column.shape[1:] for column in tensors_in(chunks[0])] == [column.shape[2:] for column in self._columns]

    def ready_for(self, chunks: Sequence[Batch]) -> int:
        """How many of the next updates to run at once: a power of two, so that few graphs are needed, or 0."""
        phases = self._phases(min(len(chunks[0]["mask"]), self._capacity))
        known = next((number for number, phase in enumerate(phases) if phase not in self.updates), len(phases))
        if not known or not self._fits(chunks):
            return 0
        length = 1 << known.bit_length() - 1
        is_new = tuple(self.updates[phase] for phase in phases[:length]) not in self._graphs
        return 1 if is_new and len(self._graphs) >= _MOST_GRAPHS else length

    def learn_phase(self, chunks: Sequence[Batch], compile: bool) -> bool:
        """Traces the next update, if its phase is new, and says whether it was."""
        first, (phase,) = self._learners[0], self._phases(1)
        if not self._fits(chunks):
            raise Untraceable("its batches change their shape")
        if phase in self.updates:
            return False
        if len(self.updates) == _MOST_PHASES:
            raise Untraceable(f"it has more than {_MOST_PHASES} phases")
        update = PureUpdate(first, self.state, _batch(chunks[0], 0), first.updates)
        for request in set(update.requests) - self._noise.keys():
            self._noise[request] = self._buffer(request.shape, torch.float32)
        update.prepare(self._numbers[0], self._inputs(update, 0), compile)
        self.updates[phase] = update
        return True

    def try_out(self, chunks: Sequence[Batch], length: int) -> list[Tensor]:
        """The state that the next updates would lead to. Nothing has changed afterwards."""
        before = self.state.copy()
        positions = [learner.noise.state() for learner in self._learners]
        try:
            updates = self._load(chunks, length)
            if self._capturer is not None:
                self._capturer.warm_up(partial(self._call, updates))
                self.state.restore(before)
            self._launch(updates)
            return self.state.copy()
        finally:
            self.state.restore(before)
            for learner, position in zip(self._learners, positions, strict=True):
                learner.noise.restore(position)
            for update in self.updates.values():
                update.clear_metrics()

    def run(self, chunks: Sequence[Batch], length: int) -> None:
        self._launch(updates := self._load(chunks, length))
        for update in updates:
            update.count += 1
        for learner in self._learners:
            learner.updates += length

    def _load(self, chunks: Sequence[Batch], length: int) -> tuple[PureUpdate, ...]:
        updates, first = tuple(self.updates[phase] for phase in self._phases(length)), self._learners[0].updates
        for buffer, columns in zip(self._columns, zip(*map(tensors_in, chunks), strict=True), strict=True):
            parts = [column[:length] for column in columns]
            buffer[:length] = parts[0][:, None] if len(parts) == 1 else torch.stack(parts, dim=1)
        requests = [update.requests for update in updates]
        for row, learner in enumerate(self._learners):
            learner.noise.fill({request: buffer[:, row] for request, buffer in self._noise.items()}, first, requests)
        torch.add(self._offsets, first, out=self._numbers)
        return updates

    def _launch(self, updates: tuple[PureUpdate, ...]) -> None:
        if self._capturer is None:
            return self._call(updates)
        if updates not in self._graphs:
            self._graphs[updates] = self._capturer.capture(partial(self._call, updates))
        return self._graphs[updates]()

    def _call(self, updates: Sequence[PureUpdate]) -> None:
        for row, update in enumerate(updates):
            update(self._numbers[row], self._inputs(update, row))

    def _inputs(self, update: PureUpdate, row: int) -> list[Tensor]:
        return [buffer[row] for buffer in (*self._columns, *(self._noise[request] for request in update.requests))]


def _batch(chunk: Batch, number: int) -> Batch:
    return map_tensors(lambda tensor: tensor[number], chunk)


def _agree(before: Sequence[Tensor], traced: Sequence[Tensor], eager: Sequence[Tensor], tolerance: float) -> bool:
    """Where the eager update diverged, there is nothing to compare with."""
    for parts in zip(before, traced, eager, strict=True):
        start, ours, expected = (part.double() for part in parts)
        allowed = tolerance * (expected - start).norm() + 1e-6 * expected.norm()
        if allowed.isfinite() and not (ours - expected).norm() <= allowed:
            return False
    return True


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}".rstrip(".")
