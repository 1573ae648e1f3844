"""The training loop: updates, with metrics, checkpoints and evaluations between them."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from threading import Event
from typing import NamedTuple

from offline_rl.algorithms.catalogue import name_of
from offline_rl.config.job import Job
from offline_rl.config.periods import Periods
from offline_rl.errors import LearnerLost, TrainingDiverged, warn
from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.fs.paths import AnyPath
from offline_rl.learning.checkpoint import ModuleProgress, TrainingProgress, TrainingState
from offline_rl.learning.group import LearnerGroup
from offline_rl.learning.worker import LearnerSpec, WorkerReport
from offline_rl.policy.saving import Snapshot
from offline_rl.progress import ProgressBar
from offline_rl.runs.tensorboard import tensorboard_events
from offline_rl.runs.writer import RunWriter
from offline_rl.training.evaluation_scheduler import EvaluationScheduler
from offline_rl.training.format_upgrades import upgraded_state
from offline_rl.training.stop_signals import stop_requests

StartGroup = Callable[[TrainingState | None], AbstractContextManager[LearnerGroup]]
"""Starts the learners, from a checkpoint's state if one is given."""
ShowProgress = Callable[[int], ProgressBar]
"""Opens a progress display, given the update at which training starts."""

_SECONDS_BETWEEN_PROGRESS = 0.2


class LogInterval(NamedTuple):
    """The outcome of the updates between two rows of `metrics.jsonl`."""

    metrics: dict[str, float]
    saved: bool
    stopping: bool


class _EvaluationInterrupted(Exception):
    pass


class TrainingLoop:
    """Runs in the job's own process, which alone writes the run's folder, wherever the learners are."""

    def __init__(
        self,
        job: Job,
        learner_spec: LearnerSpec,
        run: RunWriter,
        scheduler: EvaluationScheduler,
        callbacks: CallbackList,
        check_lock: Callable[[], None],
    ) -> None:
        self._job = job
        self.learner_spec = learner_spec
        self._run = run
        self._scheduler = scheduler
        self._callbacks = callbacks
        self._check_lock = check_lock
        self._periods = Periods.of(job)
        self._metric_sinks: list[Callable[[dict[str, float]], None]] = []
        self._checkpoint_in_progress: Future[AnyPath] | None = None
        self.updates = 0
        self.seconds = 0.0
        self.wait_seconds = 0.0
        self.latest_snapshot: Snapshot | None = None
        self.last_good_snapshot: Snapshot | None = None
        """The newest weights with which a loss was computed and came out finite."""
        self.stop_requested = Event()

    def train(self, start_group: StartGroup, state: TrainingState | None, show_progress: ShowProgress) -> None:
        """Trains to the end, and restarts the learners from the last checkpoint if one dies.

        If a signal asks it to stop, it saves a checkpoint and raises KeyboardInterrupt.
        """
        failures = 0
        while True:
            self.rewind_to(state)
            start_update = self.updates
            try:
                with start_group(state) as group, self.tensorboard_logging():
                    self._train(group, show_progress)
                break
            except LearnerLost as error:
                # The signal may have been sent to the learners too.
                if self.stop_requested.is_set():
                    raise KeyboardInterrupt from error
                self._log_evaluations(wait=True)
                self.wait_for_checkpoint()
                checkpoint = self._run.newest_checkpoint()
                state = None
                if checkpoint is not None:
                    state = upgraded_state(TrainingState.load(checkpoint), self.learner_spec.trainable_modules)
                resume_update = 0 if state is None else state.progress.updates
                # Only failures in a row count, so a new checkpoint resets the count.
                failures = 1 if resume_update > start_update else failures + 1
                if failures > self._job.resources.restarts:
                    error.add_note(
                        f"No restart is left (resources.restarts). Resuming goes on from update {resume_update:,}."
                    )
                    raise
                warn(f"{error}\nRestarting the learners from update {resume_update:,}.")
                warning = (
                    f"A learner died after update {self.updates:,}, and training went back to update {resume_update:,}."
                )
                self._run.update(warnings=[*self._run.record.warnings, warning])

    def rewind_to(self, state: TrainingState | None) -> None:
        """Sets the counters and the run's folder back to a checkpoint, or to the start."""
        self.updates = 0 if state is None else state.progress.updates
        self.seconds = 0.0 if state is None else state.progress.seconds
        self.wait_seconds = 0.0 if state is None else state.progress.waited
        self._check_lock()
        self._run.rewind(self.updates)
        self._callbacks.updates = self.updates
        self._callbacks.last_evaluation = next(reversed(self._run.evaluations()), None)

    @contextmanager
    def tensorboard_logging(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._metric_sinks.clear)
            if self._job.training.tensorboard:
                self._metric_sinks.append(stack.enter_context(tensorboard_events(self._run)))
            yield

    def _train(self, group: LearnerGroup, show_progress: ShowProgress) -> None:
        reports = group.reports(checkpoint=False)
        with show_progress(self.updates) as bar, stop_requests(self.stop_requested):
            self.begin(reports, bar)
            while not self.is_finished:
                started = time.perf_counter()
                self._update_until(self.interval_end(), group, bar)
                interval = self.finish_interval(group.reports, started)
                if not self.evaluate_and_log(interval, bar):
                    raise KeyboardInterrupt
            bar.advance(self.updates, self._scheduler.status_text)

    @property
    def is_finished(self) -> bool:
        return self.updates == self._job.training.updates

    def begin(self, reports: list[WorkerReport], bar: ProgressBar) -> None:
        self.latest_snapshot = self.last_good_snapshot = snapshot = _snapshot_in(reports)
        if self.updates:
            self._run.save_policy(snapshot)
            # The process may have been killed between this checkpoint and its evaluation.
            if self._evaluation_is_due():
                evaluated = self._submit(snapshot, bar, only_missing=True)
                self._log_evaluations(wait=evaluated and self.is_finished)
                if not evaluated:
                    raise KeyboardInterrupt

    def _submit(self, snapshot: Snapshot, bar: ProgressBar, only_missing: bool = False) -> bool:
        """Evaluates the snapshot. Returns False if a request to stop interrupted that."""
        last_shown = 0.0

        def on_progress(stage: str, share: float) -> None:
            nonlocal last_shown
            if self.stop_requested.is_set():
                raise _EvaluationInterrupted
            now = time.perf_counter()
            if now - last_shown > _SECONDS_BETWEEN_PROGRESS:
                bar.stage(f"judging: {stage}", share, self.updates)
                last_shown = now

        if self._scheduler.has_evaluators:
            bar.stage("judging", done=self.updates)
        self._scheduler.budget.record_progress(self.updates, self.seconds)
        try:
            self._scheduler.submit(snapshot, self.updates == self._job.training.updates, on_progress, only_missing)
        except _EvaluationInterrupted:
            return False
        return not self._is_stopped_while_judging

    @property
    def _is_stopped_while_judging(self) -> bool:
        """Rollouts go on to their end, whatever is requested meanwhile, so this is asked after them."""
        return self._scheduler.has_evaluators and self.stop_requested.is_set()

    def _evaluation_is_due(self) -> bool:
        every = self._periods.evaluation
        return self.updates == self._job.training.updates or (every > 0 and self.updates % every == 0)

    def interval_end(self) -> int:
        """The next update at which a row of metrics, a checkpoint or an evaluation is due."""
        periods = self._periods if self._scheduler.has_evaluators else self._periods._replace(evaluation=0)
        return min(self._job.training.updates, *((self.updates // period + 1) * period for period in periods if period))

    def finish_interval(self, get_reports: Callable[[bool], list[WorkerReport]], started: float) -> LogInterval:
        """Collects the metrics of the updates since the time `started`, and saves a checkpoint if one is due."""
        assert self.latest_snapshot is not None
        start_update = self.latest_snapshot.updates
        stopping = self.stop_requested.is_set() and not self.is_finished
        saving = self.is_finished or stopping or self.updates % self._periods.checkpoint == 0
        reports = get_reports(saving)
        self._check_lock()
        metrics = {"update": self.updates, **reports[0].metrics}
        self.latest_snapshot = self._checked_snapshot(reports)
        # Learners run in lockstep, so the one that waited longest held up all.
        waited = max(report.wait_seconds for report in reports)
        self.wait_seconds += waited
        self._callbacks.updates = self.updates
        # A write that has failed is raised here.
        if saving or (self._checkpoint_in_progress is not None and self._checkpoint_in_progress.done()):
            self.wait_for_checkpoint()
        if saving:
            self._start_checkpoint(reports, self.seconds + time.perf_counter() - started)
            # A callback may read the checkpoint.
            if self.is_finished or stopping or self._job.callbacks:
                self._callbacks.call("on_checkpoint_saved", checkpoint=self.wait_for_checkpoint())
        seconds = time.perf_counter() - started
        self.seconds += seconds
        metrics |= {
            "updates_per_second": (self.updates - start_update) / seconds,
            "data_wait_fraction": waited / seconds,
        }
        return LogInterval(metrics | self._logged_by_callbacks(), saving, stopping)

    def evaluate_and_log(self, interval: LogInterval, bar: ProgressBar) -> bool:
        """Evaluates if that is due, and writes the interval's row of metrics. Returns whether training continues."""
        assert self.latest_snapshot is not None
        stopping = interval.stopping
        # If this interval saved no checkpoint, a request to stop waits for the next one, which will.
        if self._evaluation_is_due() and not stopping and not self._submit(self.latest_snapshot, bar):
            stopping = interval.saved
        self._log_evaluations(wait=self.is_finished, row=interval.metrics)
        # Remote runners may have been waited for just now.
        return not (stopping or (self.is_finished and self._is_stopped_while_judging))

    def _update_until(self, target: int, group: LearnerGroup, bar: ProgressBar) -> None:
        last_shown = 0.0
        while self.updates < target:
            self.updates += group.update(target - self.updates)
            if self.stop_requested.is_set():
                return
            now = time.perf_counter()
            if self.updates < self._job.training.updates and now - last_shown > _SECONDS_BETWEEN_PROGRESS:
                bar.advance(self.updates, self._scheduler.status_text)
                last_shown = now

    def _start_checkpoint(self, reports: list[WorkerReport], seconds: float) -> None:
        modules = {
            name: ModuleProgress(
                algorithm=name_of(module.algorithm),
                target_pieces=[piece.spec() for piece in module.data.connectors.learner],
                positions=[report.positions[name] for report in reports],
            )
            for name, module in self.learner_spec.trainable_modules.items()
        }
        state = TrainingState(
            TrainingProgress(updates=self.updates, seconds=seconds, waited=self.wait_seconds, modules=modules),
            {key: tensor for report in reports for key, tensor in report.tensors.items()},
        )
        keep = self._job.training.keep_checkpoints
        self._checkpoint_in_progress = self._run.start_checkpoint(_snapshot_in(reports), state, keep)

    def outlast_checkpoint(self) -> None:
        """For a run that is ending anyway: nothing may be writing once its lock is released."""
        while self._checkpoint_in_progress is not None and not self._checkpoint_in_progress.done():
            with suppress(KeyboardInterrupt):
                self._checkpoint_in_progress.exception()

    def wait_for_checkpoint(self) -> AnyPath | None:
        """Returns the folder of the checkpoint that was being written, if any, or raises the error of that write."""
        if self._checkpoint_in_progress is None:
            return None
        folder = self._checkpoint_in_progress.result()
        self._checkpoint_in_progress = None
        return folder

    def _checked_snapshot(self, reports: list[WorkerReport]) -> Snapshot:
        """The reported weights. Raises `TrainingDiverged` if they, or a loss, are not finite."""
        assert self.latest_snapshot is not None
        assert self.last_good_snapshot is not None
        snapshot = _snapshot_in(reports)
        failures = list(reports[0].failures)
        # The first update since the last snapshot used that snapshot's weights.
        if all(update > self.latest_snapshot.updates + 1 for update, _ in failures):
            self.last_good_snapshot = self.latest_snapshot
        if not snapshot.is_finite():
            failures.append((self.updates + 1, "A weight"))
        if failures:
            update, culprit = min(failures)
            self._run.add_metrics({"update": self.updates, **reports[0].metrics})
            raise TrainingDiverged(
                f"{culprit} stopped being finite at update {min(update, self.updates):,}, so training stopped. "
                f"The last good policy, from update {self.last_good_snapshot.updates:,}, is in "
                f"{self._run.path / 'policy'}. Try a lower algorithm.learning_rate or algorithm.max_gradient_norm."
            )
        return snapshot

    def _logged_by_callbacks(self) -> dict[str, float]:
        return {f"callback/{name}": value for name, value in self._callbacks.take_logged().items()}

    def _log_evaluations(self, wait: bool, row: dict[str, float] | None = None) -> None:
        """Writes finished evaluations and `row`. An evaluation of earlier weights gets its own row, at their update."""
        rows = {updates: {"update": updates, **metrics} for updates, metrics in self._scheduler.collect(wait).items()}
        if row is not None:
            rows[self.updates] = row | rows.get(self.updates, {})
        self._check_lock()
        for updates, metrics in sorted(rows.items()):
            self._callbacks.updates = updates
            self._callbacks.call("on_train_result", metrics=dict(metrics))
            full_row = metrics | self._logged_by_callbacks()
            self._run.add_metrics(full_row)
            for sink in self._metric_sinks:
                sink(full_row)


def _snapshot_in(reports: list[WorkerReport]) -> Snapshot:
    assert reports[0].snapshot is not None
    return reports[0].snapshot
