"""Runs the updates of one or more learners from a trace, in chunks. On a GPU each chunk is one CUDA graph."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from offline_rl.connectors.batch import Batch, map_tensors
from offline_rl.errors import warn
from offline_rl.learning.chunk_executor import ChunkExecutor, batch_at
from offline_rl.learning.flat_state import Untraceable
from offline_rl.learning.learner import Learner
from offline_rl.learning.traced_collectives import exchanging_by

_CHECKED_UPDATES = 4
_TOLERANCES = {"float32": 0.05, "bfloat16": 0.4}
"""Allowed error relative to how far the state moved. Loose, since Adam amplifies rounding in near-zero gradients."""


class TracedLearner:
    """Runs updates for eager learners that differ only in state and noise, and are at the same update.

    The first traced updates are checked against eager ones. After a mismatch or a failure, it falls back to eager.
    With several ranks, all check the same updates and fall back together, so that their all-reduces stay paired.
    """

    def __init__(self, learners: Sequence[Learner], *, compile: bool, cuda_graphs: bool) -> None:
        self._learners = learners
        self._collectives = learners[0].collectives
        self._device = learners[0].trained_parameters[0].device
        self._compile = compile
        self._cuda_graphs = cuda_graphs
        self._executor: ChunkExecutor | None = None
        self._updates_to_check = _CHECKED_UPDATES
        self.eager_reason: str | None = None
        """Why it fell back to eager updates, if it has."""

    @property
    def has_started(self) -> bool:
        return self._executor is not None

    def update(self, chunks: Sequence[Batch]) -> None:
        """Takes one chunk for each learner: its batches, stacked along a first axis."""
        with exchanging_by(self._collectives.all_reduce):
            self._update(chunks)

    def _update(self, chunks: Sequence[Batch]) -> None:
        count = len(chunks[0]["mask"])
        done = 0
        while done < count:
            rest = [map_tensors(lambda tensor, done=done: tensor[done:], chunk) for chunk in chunks]  # type: ignore[misc]
            # The first update sets running statistics, which would take a trace of its own.
            if self.eager_reason is not None or self._learners[0].updates == 0:
                done += self._update_eagerly(rest, 1)
                continue
            if self._executor is not None and self._updates_to_check <= 0:
                length = self._executor.runnable_updates(rest)
                if length:
                    self._executor.run(rest, length)
                    done += length
                    continue
            done += self._update_and_check(rest)

    def flush_metrics(self) -> None:
        """Moves the traced updates' metrics from the device into the learners' totals."""
        if self._executor is not None:
            for update in self._executor.updates.values():
                update.move_metrics([learner.metric_totals for learner in self._learners])

    def _update_eagerly(self, chunks: Sequence[Batch], count: int) -> int:
        for learner, chunk in zip(self._learners, chunks, strict=True):
            for index in range(count):
                learner.update(batch_at(chunk, index))
        return count

    def _update_and_check(self, chunks: Sequence[Batch]) -> int:
        self.flush_metrics()
        failure: Exception | None = None
        try:
            # Nothing is exchanged yet, so a rank that fails here leaves no other waiting.
            with exchanging_by(lambda values: None):
                executor, length = self._trace(chunks)
                traced = executor.dry_run(chunks, length)
        # Tracing and compiling fail in many ways, and a real fault will show again in the eager update.
        except Exception as error:
            failure = error
        if self._on_any_rank(failure is not None):
            if self._on_any_rank(isinstance(failure, Untraceable)):
                self._compile = False
            self._fall_back(_reason(failure))
            return 0
        if not self._collectives.is_alone:
            traced = executor.dry_run(chunks, length)
        before = executor.state.copy()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            self._update_eagerly(chunks, length)
        agree = _states_agree(before, traced, executor.state.tensors(), _TOLERANCES[self._learners[0].precision])
        if self._on_any_rank(not agree):
            self._fall_back("its first traced updates differ from the plain ones")
        else:
            # Keep the traced result, so that the weights do not depend on where a run was resumed.
            executor.state.restore(traced)
            self._updates_to_check -= length
        return length

    def _trace(self, chunks: Sequence[Batch]) -> tuple[ChunkExecutor, int]:
        """The executor, ready for the next update, and how many updates to check at once."""
        if self._executor is None:
            self._executor = ChunkExecutor(self._learners, chunks[0], self._cuda_graphs)
        if self._executor.trace_next_phase(chunks, self._compile):
            self._updates_to_check = _CHECKED_UPDATES
        # Ranks may have different numbers of batches ready.
        return self._executor, min(self._executor.runnable_updates(chunks), 2 if self._collectives.is_alone else 1)

    def _on_any_rank(self, flag: bool) -> bool:
        return self._collectives.on_any_rank(flag, self._device)

    def _fall_back(self, reason: str) -> None:
        """Turns off compiling if the trace is still useful without it, and otherwise switches to eager updates."""
        self._executor = None
        name = type(self._learners[0].objective).__name__
        if self._compile and (self._cuda_graphs or len(self._learners) > 1):
            self._compile = False
            warn(f"{name} is trained without compiling, which is slower: {reason}.")
            return
        self.eager_reason = reason
        for learner in self._learners:
            # This makes an LSTM's weights contiguous again, as cuDNN wants them.
            learner.objective.to(self._device)
        warn(f"{name} is trained one operation at a time, which is slower on a GPU: {reason}.")


def _states_agree(
    before: Sequence[Tensor], traced: Sequence[Tensor], eager: Sequence[Tensor], tolerance: float
) -> bool:
    """Whether the traced and eager states are close. Tensors in which the eager update diverged are skipped."""
    for tensors in zip(before, traced, eager, strict=True):
        start, actual, expected = (tensor.double() for tensor in tensors)
        allowed = tolerance * (expected - start).norm() + 1e-6 * expected.norm()
        if allowed.isfinite() and not (actual - expected).norm() <= allowed:
            return False
    return True


def _reason(failure: Exception | None) -> str:
    if failure is None:
        return "tracing failed on another learner"
    if isinstance(failure, Untraceable):
        return str(failure)
    first_line = str(failure).strip().partition("\n")[0]
    return f"{type(failure).__name__}: {first_line[:200]}".rstrip(".")
