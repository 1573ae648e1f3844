"""Trains runs that differ only in their seed with one update for all. Each stays an ordinary run."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Event

import torch

from offline_rl.config.job import Job
from offline_rl.distributed.ray_session import release_ray
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.learning.local_group import LocalLearnerGroup
from offline_rl.learning.worker import LearnerWorker, WorkerReport
from offline_rl.loading.read_plan import RankInfo
from offline_rl.training.loop import LogInterval, TrainingLoop
from offline_rl.training.open_run import opened_run
from offline_rl.training.stop_signals import interruptible, stop_requests


def train_together(jobs: Mapping[str, Job], folder: AnyPath, allow: Collection[str]) -> dict[str, Exception]:
    """Starts or resumes each under its name in the folder. One that fails does not stop the others."""
    with interruptible(), torch.random.fork_rng(devices=[]), _Runs() as runs:
        for name, job in jobs.items():
            runs.open(name, job, folder / name, allow)
        if not runs.need_ray:
            release_ray()
        runs.train()
    return runs.errors


@dataclass(frozen=True)
class _Member:
    loop: TrainingLoop
    rank: LearnerWorker

    def reports(self, checkpoint: bool) -> list[WorkerReport]:
        return [self.rank.report(checkpoint)]


def _unshown(updates: int, note: str) -> None:
    """A sweep shows its trials, not their updates."""


class _Runs(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._stacks: dict[str, ExitStack] = {}
        self._members: dict[str, _Member] = {}
        self._stop = Event()
        self.need_ray = False
        self.errors: dict[str, Exception] = {}

    @contextmanager
    def _apart(self, name: str) -> Iterator[None]:
        """An error in the block ends only this run."""
        try:
            with ExitStack() as on_error:
                on_error.push(self._stacks[name])
                yield
                on_error.pop_all()
        except Exception as error:
            self.errors[name] = error
            self._members.pop(name, None)

    def open(self, name: str, job: Job, folder: AnyPath, allow: Collection[str]) -> None:
        stack = self._stacks[name] = self.enter_context(ExitStack())
        with self._apart(name):
            opened = stack.enter_context(opened_run(job, folder, True, allow))
            if opened.hardware.remote:
                raise InputError("On a cluster, sweep.together needs the trials to be Ray tasks. Leave out at_once.")
            self.need_ray |= opened.needs_ray
            loop, loop.stop = opened.loop, self._stop
            loop.go_back_to(opened.state)
            rank = stack.enter_context(
                LearnerWorker(loop.work, opened.loaders, RankInfo(), opened.hardware.device, opened.state)
            )
            stack.enter_context(loop.mirrored())
            member = self._members[name] = _Member(loop, rank)
            loop.begin(member.reports(checkpoint=False), _unshown)
            self._close_if_finished(name)

    def _close_if_finished(self, name: str) -> None:
        if self._members[name].loop.is_finished:
            del self._members[name]
            self._stacks[name].close()

    def train(self) -> None:
        lockstep = None
        with stop_requests(self._stop):
            while self._members:
                # After a kill some may have an older checkpoint, and catch up first.
                updates = min(member.loop.updates for member in self._members.values())
                behind = {name: member for name, member in self._members.items() if member.loop.updates == updates}
                ranks = [member.rank for member in behind.values()]
                lockstep = lockstep if lockstep is not None and lockstep.ranks == ranks else LocalLearnerGroup(ranks)
                self._train_one_row(behind, lockstep)

    def _train_one_row(self, members: Mapping[str, _Member], lockstep: LocalLearnerGroup) -> None:
        first, started = next(iter(members.values())).loop, time.perf_counter()
        updates, target = first.updates, first.next_row()
        while updates < target:
            updates += lockstep.update(target - updates)
            if self._stop.is_set():
                break
        lockstep.flush_metrics()
        rows: dict[str, LogInterval] = {}
        for name, member in members.items():
            member.loop.updates = updates
            with self._apart(name):
                rows[name] = member.loop.close_row(member.reports, started)
        going_on: list[bool] = []
        for name, row in rows.items():
            with self._apart(name):
                going_on.append(goes_on := members[name].loop.judge_row(row, _unshown))
                if goes_on:
                    self._close_if_finished(name)
        # If the request came between two checkpoints, another update gives every run one.
        if not all(going_on) and (first.is_finished or not any(going_on)):
            raise KeyboardInterrupt
