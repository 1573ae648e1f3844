"""The training loop: updates, with metrics, checkpoints and evaluations between them."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from threading import Event

import torch

from offline_rl.algorithms.catalogue import name_of
from offline_rl.connectors.batch import Batch
from offline_rl.errors import TrainingDiverged
from offline_rl.evaluation.callbacks import Hooks
from offline_rl.evaluation.runner import EnvRunner
from offline_rl.jobs.assembly import Assembly
from offline_rl.jobs.progress import Advance
from offline_rl.jobs.stopping import stop_requests
from offline_rl.learning.checkpoint import ModuleProgress, Progress, TrainingState, prefixed
from offline_rl.loading.plan import Position
from offline_rl.policy.saving import Snapshot
from offline_rl.runs.job import Job
from offline_rl.runs.run import Run

Streams = Mapping[str, Iterator[tuple[Batch, Position]]]

_SECONDS_BETWEEN_PROGRESS = 0.2


class TrainingLoop:
    def __init__(
        self, job: Job, assembly: Assembly, run: Run, runner: EnvRunner | None, resumed: TrainingState | None
    ) -> None:
        self._job, self._assembly, self._run, self._runner = job, assembly, run, runner
        self._hooks = Hooks(job.callbacks) if runner is None else runner.hooks
        self.updates, self.seconds, self.waited = 0, 0.0, 0.0
        self._positions = dict.fromkeys(assembly.trainees, Position())
        if resumed is not None:
            self._restore(resumed)
        self.newest = self.last_good = self._snapshot()
        """`last_good` holds the newest weights with which a loss was computed and came out finite."""
        self._note = ""

    def _restore(self, state: TrainingState) -> None:
        progress = state.progress
        self.updates, self.seconds, self.waited = progress.updates, progress.seconds, progress.waited
        for name, trainee in self._assembly.trainees.items():
            trainee.learner.restore(state.part(name), self.updates)
            self._positions[name] = progress.modules[name].position
        torch.set_rng_state(state.tensors["random"])
        self._hooks.updates, self._hooks.last_evaluation = self.updates, next(reversed(self._run.evaluations()), None)

    def train(self, advance: Advance) -> None:
        """Raises KeyboardInterrupt, after a checkpoint, if a signal asks it to stop."""
        training = self._job.training
        if self.updates:
            self._run.save_policy(self.newest)
        with ExitStack() as stack:
            stop = stack.enter_context(stop_requests())
            streams = {
                name: stack.enter_context(
                    closing(own.data.stream(training.batch_size, training.seed, self._positions[name]))
                )
                for name, own in self._assembly.trainees.items()
            }
            while self.updates < training.updates:
                if not self._train_one_row(streams, stop, advance):
                    raise KeyboardInterrupt
        # The process may have been killed between its last checkpoint and its last evaluation.
        if self._run.evaluation is None:
            self._evaluate()
        advance(self.updates, self._note)

    def _train_one_row(self, streams: Streams, stop: Event, advance: Advance) -> bool:
        """Up to the next row of metrics, checkpoint or evaluation. Returns whether to go on."""
        training, every = self._job.training, self._job.evaluation.every if self._runner else 0
        periods = [period for period in (training.log_every, training.checkpoint_every, every) if period]
        first, started, waited = self.updates, time.perf_counter(), self.waited
        self._update_until(
            min(training.updates, *((first // period + 1) * period for period in periods)), streams, stop, advance
        )
        row = {"update": self.updates, **self._checked_metrics()}
        last = self.updates == training.updates
        stopping = stop.is_set() and not last
        self._hooks.updates = self.updates
        if last or stopping or self.updates % training.checkpoint_every == 0:
            self._save_checkpoint(self.seconds + time.perf_counter() - started)
        seconds = time.perf_counter() - started
        self.seconds += seconds
        row |= {
            "updates_per_second": (self.updates - first) / seconds,
            "data_wait_fraction": (self.waited - waited) / seconds,
        }
        row |= self._logged_by_callbacks()
        if last or (every and self.updates % every == 0 and not stopping):
            row |= self._evaluate()
        self._hooks.call("on_train_result", metrics=dict(row))
        self._run.add_metrics(row | self._logged_by_callbacks())
        return not stopping

    def _update_until(self, target: int, streams: Streams, stop: Event, advance: Advance) -> None:
        shown = 0.0
        while self.updates < target:
            for name, trainee in self._assembly.trainees.items():
                asked = time.perf_counter()
                batch, self._positions[name] = next(streams[name])
                self.waited += time.perf_counter() - asked
                trainee.learner.update(batch)
            self.updates += 1
            if stop.is_set():
                return
            if (
                self.updates < self._job.training.updates
                and (now := time.perf_counter()) - shown > _SECONDS_BETWEEN_PROGRESS
            ):
                advance(self.updates, self._note)
                shown = now

    def _save_checkpoint(self, seconds: float) -> None:
        tensors, modules = {"random": torch.get_rng_state()}, {}
        for name, trainee in self._assembly.trainees.items():
            targets = trainee.data.connectors.learner
            tensors |= prefixed(name, trainee.learner.state() | prefixed("targets", targets.state_dict()))
            modules[name] = ModuleProgress(
                algorithm=name_of(trainee.algorithm),
                target_pieces=[piece.spec() for piece in targets],
                position=self._positions[name],
            )
        state = TrainingState(
            Progress(updates=self.updates, seconds=seconds, waited=self.waited, modules=modules), tensors
        )
        folder = self._run.save_checkpoint(self.newest, state, self._job.training.keep_checkpoints)
        self._run.save_policy(self.newest)
        self._hooks.call("on_checkpoint_saved", checkpoint=folder)

    def _snapshot(self) -> Snapshot:
        return Snapshot.take(self._assembly.modules, self._assembly.mapping, self.updates)

    def _checked_metrics(self) -> dict[str, float]:
        row: dict[str, float] = {}
        failures = []
        for name, trainee in self._assembly.trainees.items():
            prefix = f"{name}/" if len(self._assembly.modules) > 1 else ""
            metrics, failure = trainee.learner.drain()
            row |= {prefix + key: value for key, value in metrics.items()}
            failures += [] if failure is None else [(failure[0], prefix + failure[1])]
        # The first update since the last snapshot used that snapshot's weights.
        if all(update > self.newest.updates + 1 for update, _ in failures):
            self.last_good = self.newest
        snapshot = self._snapshot()
        if not all(tensor.isfinite().all() for tensor in snapshot.weights.values()):
            failures.append((self.updates + 1, "A weight"))
        if failures:
            update, culprit = min(failures)
            self._run.add_metrics({"update": self.updates, **row})
            raise TrainingDiverged(
                f"{culprit} stopped being finite at update {min(update, self.updates):,}, so training stopped. "
                f"The last good policy, from update {self.last_good.updates:,}, is in {self._run.path / 'policy'}. "
                "Try a lower algorithm.learning_rate, algorithm.max_gradient_norm, or the reward_scaling piece."
            )
        self.newest = snapshot
        return row

    def _logged_by_callbacks(self) -> dict[str, float]:
        return {f"callback/{name}": value for name, value in self._hooks.take_logged().items()}

    def _evaluate(self) -> dict[str, float]:
        if self._runner is None:
            return {}
        evaluation = self._runner.evaluate(
            self.newest.restore(), self._job.evaluation.episodes, self._job.evaluation.seed
        )
        self._run.add_evaluation(evaluation)
        self._note = f"return {evaluation.mean_return:,.1f}"
        row = {f"evaluation/{key}": getattr(evaluation, key) for key in ("mean_return", "low", "high", "mean_length")}
        if len(evaluation.modules) > 1:
            row |= {f"{name}/mean_return": own.mean_return for name, own in evaluation.modules.items()}
        return row | {f"callback/{name}": value for name, value in evaluation.metrics.items()}
