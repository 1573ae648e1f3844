"""The training loop: updates, with metrics, checkpoints and evaluations between them."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Event
from typing import NamedTuple

from offline_rl.algorithms.catalogue import name_of
from offline_rl.config.job import Job
from offline_rl.config.periods import Periods
from offline_rl.errors import LearnerLost, TrainingDiverged, warn
from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.learning.checkpoint import ModuleProgress, TrainingProgress, TrainingState
from offline_rl.learning.group import LearnerGroup
from offline_rl.learning.worker import LearnerSpec, WorkerReport
from offline_rl.policy.saving import Snapshot
from offline_rl.progress import Advance
from offline_rl.runs.tensorboard import tensorboard_events
from offline_rl.runs.writer import RunWriter
from offline_rl.training.evaluation_scheduler import EvaluationScheduler
from offline_rl.training.format_upgrades import upgraded_state
from offline_rl.training.stop_signals import stop_requests

StartGroup = Callable[[TrainingState | None], AbstractContextManager[LearnerGroup]]
"""Takes the state from which the learners go on."""
ShowProgress = Callable[[int], AbstractContextManager[Advance]]
"""Takes the update from which training starts."""

_SECONDS_BETWEEN_PROGRESS = 0.2


class LogInterval(NamedTuple):
    metrics: dict[str, float]
    saved: bool
    stopping: bool


class _StopJudging(Exception):
    pass


class TrainingLoop:
    """It runs in the job's own process, which alone writes the run's folder, wherever the learners are."""

    def __init__(
        self,
        job: Job,
        work: LearnerSpec,
        run: RunWriter,
        judge: EvaluationScheduler,
        hooks: CallbackList,
        check_claim: Callable[[], None],
    ) -> None:
        self._job, self.work, self._run, self._judge, self._hooks = job, work, run, judge, hooks
        self._check_claim, self._periods = check_claim, Periods.of(job)
        self._mirrors: list[Callable[[dict[str, float]], None]] = []
        self.updates, self.seconds, self.waited = 0, 0.0, 0.0
        self.newest: Snapshot | None = None
        self.last_good: Snapshot | None = None
        """The newest weights with which a loss was computed and came out finite."""
        self.stop = Event()

    def train(self, start_group: StartGroup, state: TrainingState | None, show: ShowProgress) -> None:
        """Raises KeyboardInterrupt, after a checkpoint, if a signal asks it to stop."""
        losses = 0
        while True:
            self.go_back_to(state)
            first = self.updates
            try:
                with start_group(state) as group, self.mirrored():
                    self._train(group, show)
                break
            except LearnerLost as error:
                # The signal may have been sent to the learners too.
                if self.stop.is_set():
                    raise KeyboardInterrupt from error
                self._take_evaluations(wait=True)
                checkpoint = self._run.newest_checkpoint()
                state = (
                    None if checkpoint is None else upgraded_state(TrainingState.load(checkpoint), self.work.trainees)
                )
                kept = 0 if state is None else state.progress.updates
                if (losses := 1 if kept > first else losses + 1) > self._job.resources.restarts:
                    error.add_note(f"No restart is left (resources.restarts). --resume goes on from update {kept:,}.")
                    raise
                warn(f"{error}\nRestarting the learners from update {kept:,}.")
                note = f"A learner died after update {self.updates:,}, and training went back to update {kept:,}."
                self._run.update(warnings=[*self._run.record.warnings, note])

    def go_back_to(self, state: TrainingState | None) -> None:
        self.updates, self.seconds, self.waited = (
            (0, 0.0, 0.0) if state is None else (state.progress.updates, state.progress.seconds, state.progress.waited)
        )
        self._check_claim()
        self._run.rewind(self.updates)
        self._hooks.updates, self._hooks.last_evaluation = self.updates, next(reversed(self._run.evaluations()), None)

    @contextmanager
    def mirrored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._mirrors.clear)
            if self._job.training.tensorboard:
                self._mirrors.append(stack.enter_context(tensorboard_events(self._run)))
            yield

    def _train(self, group: LearnerGroup, show: ShowProgress) -> None:
        reports = group.reports(checkpoint=False)
        with show(self.updates) as advance, stop_requests(self.stop):
            self.begin(reports, advance)
            while not self.is_finished:
                started = time.perf_counter()
                self._update_until(self.next_row(), group, advance)
                if not self.judge_row(self.close_row(group.reports, started), advance):
                    raise KeyboardInterrupt
            advance(self.updates, self._judge.note)

    @property
    def is_finished(self) -> bool:
        return self.updates == self._job.training.updates

    def begin(self, reports: list[WorkerReport], advance: Advance) -> None:
        self.newest = self.last_good = snapshot = _snapshot_in(reports)
        if self.updates:
            self._run.save_policy(snapshot)
            # The process may have been killed between this checkpoint and its evaluation.
            if self._evaluation_is_due():
                judged = self._submit(snapshot, advance, again=True)
                self._take_evaluations(wait=judged and self.is_finished)
                if not judged:
                    raise KeyboardInterrupt

    def _submit(self, snapshot: Snapshot, advance: Advance, again: bool = False) -> bool:
        """Returns False if judging was given up because of a request to stop."""
        shown = 0.0

        def tell(stage: str, share: float) -> None:
            nonlocal shown
            if self.stop.is_set():
                raise _StopJudging
            if (now := time.perf_counter()) - shown > _SECONDS_BETWEEN_PROGRESS:
                advance(self.updates, f"judging: {stage}, {share:.0%}")
                shown = now

        self._judge.time.trained(self.updates, self.seconds)
        try:
            self._judge.submit(snapshot, self.updates == self._job.training.updates, tell, again)
        except _StopJudging:
            return False
        return True

    def _evaluation_is_due(self) -> bool:
        every = self._periods.evaluation
        return self.updates == self._job.training.updates or (every > 0 and self.updates % every == 0)

    def next_row(self) -> int:
        """The update of the next row of metrics, checkpoint or evaluation."""
        periods = self._periods if self._judge.has_work else self._periods._replace(evaluation=0)
        return min(self._job.training.updates, *((self.updates // period + 1) * period for period in periods if period))

    def close_row(self, ask: Callable[[bool], list[WorkerReport]], started: float) -> LogInterval:
        """Takes the metrics of the updates since `started`, and saves a checkpoint if one is due."""
        assert self.newest is not None
        first, stopping = self.newest.updates, self.stop.is_set() and not self.is_finished
        saving = self.is_finished or stopping or self.updates % self._periods.checkpoint == 0
        reports = ask(saving)
        self._check_claim()
        metrics = {"update": self.updates, **reports[0].metrics}
        self.newest = self._checked_snapshot(reports)
        # Learners move in step, so the one that waited longest held up all.
        self.waited += (waited := max(report.waited for report in reports))
        self._hooks.updates = self.updates
        if saving:
            self._save_checkpoint(reports, self.seconds + time.perf_counter() - started)
        self.seconds += (seconds := time.perf_counter() - started)
        metrics |= {"updates_per_second": (self.updates - first) / seconds, "data_wait_fraction": waited / seconds}
        return LogInterval(metrics | self._logged_by_callbacks(), saving, stopping)

    def judge_row(self, row: LogInterval, advance: Advance) -> bool:
        """Evaluates if that is due, and writes the row. Returns whether to go on."""
        assert self.newest is not None
        stopping = row.stopping
        # Without a checkpoint here, the next row answers a request to stop.
        if self._evaluation_is_due() and not stopping and not self._submit(self.newest, advance):
            stopping = row.saved
        self._take_evaluations(wait=self.is_finished, row=row.metrics)
        return not stopping

    def _update_until(self, target: int, group: LearnerGroup, advance: Advance) -> None:
        shown = 0.0
        while self.updates < target:
            self.updates += group.update(target - self.updates)
            if self.stop.is_set():
                return
            if (
                self.updates < self._job.training.updates
                and (now := time.perf_counter()) - shown > _SECONDS_BETWEEN_PROGRESS
            ):
                advance(self.updates, self._judge.note)
                shown = now

    def _save_checkpoint(self, reports: list[WorkerReport], seconds: float) -> None:
        modules = {
            name: ModuleProgress(
                algorithm=name_of(trainee.algorithm),
                target_pieces=[piece.spec() for piece in trainee.data.connectors.learner],
                positions=[report.positions[name] for report in reports],
            )
            for name, trainee in self.work.trainees.items()
        }
        state = TrainingState(
            TrainingProgress(updates=self.updates, seconds=seconds, waited=self.waited, modules=modules),
            {key: tensor for report in reports for key, tensor in report.tensors.items()},
        )
        folder = self._run.save_checkpoint(_snapshot_in(reports), state, self._job.training.keep_checkpoints)
        self._run.save_policy(_snapshot_in(reports))
        self._hooks.call("on_checkpoint_saved", checkpoint=folder)

    def _checked_snapshot(self, reports: list[WorkerReport]) -> Snapshot:
        assert self.newest is not None
        assert self.last_good is not None
        snapshot, failures = _snapshot_in(reports), list(reports[0].failures)
        # The first update since the last snapshot used that snapshot's weights.
        if all(update > self.newest.updates + 1 for update, _ in failures):
            self.last_good = self.newest
        if not all(tensor.isfinite().all() for tensor in snapshot.weights.values()):
            failures.append((self.updates + 1, "A weight"))
        if failures:
            update, culprit = min(failures)
            self._run.add_metrics({"update": self.updates, **reports[0].metrics})
            raise TrainingDiverged(
                f"{culprit} stopped being finite at update {min(update, self.updates):,}, so training stopped. "
                f"The last good policy, from update {self.last_good.updates:,}, is in {self._run.path / 'policy'}. "
                "Try a lower algorithm.learning_rate or algorithm.max_gradient_norm."
            )
        return snapshot

    def _logged_by_callbacks(self) -> dict[str, float]:
        return {f"callback/{name}": value for name, value in self._hooks.take_logged().items()}

    def _take_evaluations(self, wait: bool, row: dict[str, float] | None = None) -> None:
        """Writes `row` too. An evaluation of earlier weights gets a row of its own, under their update."""
        rows = {updates: {"update": updates, **own} for updates, own in self._judge.collect(wait).items()}
        if row is not None:
            rows[self.updates] = row | rows.get(self.updates, {})
        self._check_claim()
        for updates, own in sorted(rows.items()):
            self._hooks.updates = updates
            self._hooks.call("on_train_result", metrics=dict(own))
            self._run.add_metrics(own := own | self._logged_by_callbacks())
            for mirror in self._mirrors:
                mirror(own)


def _snapshot_in(reports: list[WorkerReport]) -> Snapshot:
    assert reports[0].snapshot is not None
    return reports[0].snapshot
