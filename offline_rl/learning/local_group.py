"""Makes the updates of one run, or of several that differ only in their seed, in the way that their job asks for."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from offline_rl.errors import InputError
from offline_rl.learning.settings import TrainingSettings
from offline_rl.learning.worker import LearnerWorker, WorkerReport

UPDATES_THAT_REPAY_COMPILING = 100_000


class UpdateMode(NamedTuple):
    cuda_graphs: bool
    compile: bool

    @classmethod
    def choose(cls, training: TrainingSettings, device: torch.device, learners: int) -> "UpdateMode":
        alone_on_gpu = device.type == "cuda" and learners == 1
        if training.cuda_graphs is True and not alone_on_gpu:
            raise InputError(
                f"training.cuda_graphs needs one learner on a GPU, but this job has {learners} on {device.type}. "
                "Leave it out."
            )
        if training.compile is True and learners > 1:
            raise InputError(f"training.compile needs one learner, but this job has {learners}. Leave it out.")
        cuda_graphs = alone_on_gpu if training.cuda_graphs == "auto" else training.cuda_graphs
        repays = cuda_graphs and training.updates >= UPDATES_THAT_REPAY_COMPILING
        return cls(cuda_graphs, repays if training.compile == "auto" else training.compile)


class LocalLearnerGroup:
    """The ranks are each of another run, and have made equally many updates."""

    def __init__(self, ranks: Sequence[LearnerWorker]) -> None:
        self.ranks, first = ranks, ranks[0]
        mode = UpdateMode.choose(first.training, first.device, first.seat.learners)
        self._traced = {}
        if any(mode) or len(ranks) > 1:
            # It imports torch's compiler, which takes seconds.
            from offline_rl.learning.traced_learner import TracedLearner

            self._traced = {
                name: TracedLearner([rank.learners[name] for rank in ranks], **mode._asdict())
                for name in first.learners
            }

    def update(self, most: int) -> int:
        """Makes at least one update, returns soon, and says how many it made."""
        asked = time.perf_counter()
        count = min(most, *(feed.ready() for rank in self.ranks for feed in rank.feeds.values()))
        waited = time.perf_counter() - asked
        if not self._traced or any(traced.gave_up or not traced.has_started for traced in self._traced.values()):
            count = 1
        for name in self.ranks[0].learners:
            if self._traced:
                self._traced[name].update([rank.feeds[name].take(count) for rank in self.ranks])
            else:
                self.ranks[0].learners[name].update(self.ranks[0].feeds[name].take_one())
        for rank in self.ranks:
            rank.waited += waited
        return count

    def reports(self, checkpoint: bool) -> list[WorkerReport]:
        self.flush_metrics()
        return [rank.report(checkpoint) for rank in self.ranks]

    def flush_metrics(self) -> None:
        for traced in self._traced.values():
            traced.flush_metrics()
