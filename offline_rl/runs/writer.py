"""Writes a training run's folder."""

import json
import math
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Any, Self

from offline_rl.config.job_yaml import dump_job
from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.statistics import Interval
from offline_rl.fs.atomic import remove_leftovers, write_atomically, write_folder
from offline_rl.fs.paths import AnyPath, entries, remove_tree
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.policy.saving import DESCRIPTION, Snapshot
from offline_rl.runs.lock import LOCK_FILE
from offline_rl.runs.run import CHECKPOINTS_FOLDER, JOB_FILE, RECORD_FILE, Run
from offline_rl.runs.run_record import BestScore, RunRecord
from offline_rl.runs.tensorboard import TENSORBOARD_FOLDER

_RECORD_LOCK = threading.Lock()
"""The thread that writes a checkpoint updates the record too."""
_TRAINING_FIELDS = ("modules", "updates", "updates_per_second", "data_wait_fraction")


class RunWriter(Run):
    _clock_start: float | None = None
    """The time at which a run that is training would have begun, had it never been stopped."""

    @staticmethod
    def check_free(path: AnyPath, resume: bool) -> None:
        """Refuses a path that holds anything but the leftovers of a run that was killed as it began."""
        leftovers = [LOCK_FILE, f".{JOB_FILE}.*.partial", f".{RECORD_FILE}.*.partial"]
        if resume and (path / LOCK_FILE).exists():
            leftovers += [JOB_FILE, CHECKPOINTS_FOLDER]

        def is_leftover(entry: AnyPath) -> bool:
            return any(fnmatchcase(entry.name, pattern) for pattern in leftovers)

        if path.is_file() or (path.is_dir() and not all(is_leftover(entry) for entry in path.iterdir())):
            advice = f"Pass {cure(resume=True)} to go on with it, or choose" if Run.is_at(path) else "Choose"
            raise InputError(f"{path} already exists and is not an empty folder. {advice} another place for this run.")

    @classmethod
    def create(cls, path: AnyPath, record: RunRecord) -> Self:
        """Writes the job and the record. For a resumed run, they replace the earlier ones."""
        (path / CHECKPOINTS_FOLDER).mkdir(exist_ok=True)
        write_atomically(path / JOB_FILE, dump_job(record.job))
        write_atomically(path / RECORD_FILE, record.model_dump_json(indent=1))
        writer = cls(path)
        writer._clock_start = time.monotonic() - (record.seconds or 0)
        return writer

    def _checkpoints(self) -> list[AnyPath]:
        """The checkpoint folders, oldest first. In object storage, a killed process may leave one incomplete."""
        return [entry for entry in entries(self.path / CHECKPOINTS_FOLDER) if entry.name.isdecimal()]

    def newest_checkpoint(self) -> AnyPath | None:
        return next((folder for folder in reversed(self._checkpoints()) if _is_complete(folder)), None)

    def rewind(self, updates: int) -> None:
        """Deletes the results from after that update, and any files that a killed process left half written."""
        self._metrics.keep_up_to("update", updates)
        self._evaluations.keep_up_to("updates", updates)
        self._assessments.keep_up_to("updates", updates)
        for folder in self._checkpoints():
            if not _is_complete(folder):
                remove_tree(folder)
        remove_leftovers(self.path)
        remove_leftovers(self.path / CHECKPOINTS_FOLDER)

    def update(self, **fields: Any) -> None:
        self._metrics.flush()
        self._update_record(**fields)

    def _update_record(self, **fields: Any) -> None:
        if self._clock_start is not None:
            fields["seconds"] = time.monotonic() - self._clock_start
        with _RECORD_LOCK:
            self.record = self.record.model_copy(update=fields)
            write_atomically(self.path / RECORD_FILE, self.record.model_dump_json(indent=1))

    def add_metrics(self, row: Mapping[str, float]) -> None:
        """JSON has no NaN, so a number that is not finite is written as null."""
        self._metrics.append(json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}))

    def add_evaluation(self, evaluation: Evaluation) -> None:
        finite = {name: value for name, value in evaluation.metrics.items() if math.isfinite(value)}
        self._evaluations.append(evaluation.model_copy(update={"metrics": finite}).model_dump_json(fallback=repr))
        self._evaluations.flush()

    def add_assessment(self, assessment: Assessment) -> None:
        self._assessments.append(assessment.model_dump_json())
        self._assessments.flush()

    def save_best(self, snapshot: Snapshot, score: Interval, doubted: bool) -> None:
        snapshot.save(self.path / "best")
        self.update(best=BestScore(**score.model_dump(), updates=snapshot.updates, doubted=doubted))

    def save_policy(self, snapshot: Snapshot) -> None:
        snapshot.save(self.path / "policy")
        self.update(updates=snapshot.updates)

    def take_over(self, other: Run) -> None:
        """Replaces this run's results with the metrics, the last checkpoint and the policy of a finished run."""
        self.update(best=None)
        self.rewind(0)
        for old_folder in (*self._checkpoints(), self.path / "best", self.path / TENSORBOARD_FOLDER):
            remove_tree(old_folder)
        record = other.record
        checkpoint = f"{CHECKPOINTS_FOLDER}/{checkpoint_folder(other.path, record.updates).name}"
        for name in (TENSORBOARD_FOLDER, checkpoint, "policy"):
            files = sorted(entries(other.path / name), key=lambda file: file.name == DESCRIPTION)
            if files:
                write_folder(self.path / name, {file.name: file.read_bytes() for file in files})
        for row in other.metrics():
            self._metrics.append(json.dumps(row))
        self.update(**{key: getattr(record, key) for key in _TRAINING_FIELDS})

    def start_checkpoint(self, snapshot: Snapshot, state: TrainingState, keep: int) -> Future[AnyPath]:
        """Writes a checkpoint and `policy/` in a thread. Wait for it before writing either again."""
        self._metrics.flush()
        thread = ThreadPoolExecutor(1, "offline-rl-checkpoint")
        folder = thread.submit(self._write_checkpoint, snapshot.on_cpu(), state, keep)
        thread.shutdown(wait=False)
        return folder

    def _write_checkpoint(self, snapshot: Snapshot, state: TrainingState, keep: int) -> AnyPath:
        folder = checkpoint_folder(self.path, snapshot.updates)
        snapshot.save(folder, state.files())
        for old_folder in self._checkpoints()[:-keep]:
            (old_folder / DESCRIPTION).unlink(missing_ok=True)
            remove_tree(old_folder)
        snapshot.save(self.path / "policy")
        self._update_record(updates=snapshot.updates)
        return folder


def _is_complete(checkpoint: AnyPath) -> bool:
    """The description is written last and removed first, so it marks a complete checkpoint."""
    return (checkpoint / DESCRIPTION).is_file()


def checkpoint_folder(run: AnyPath, updates: int) -> AnyPath:
    return run / CHECKPOINTS_FOLDER / f"{updates:09d}"
