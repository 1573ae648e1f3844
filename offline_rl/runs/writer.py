"""Writes a training run's folder."""

import json
import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Self

from offline_rl.config.job_file import dump_job
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.statistics import Interval
from offline_rl.fs.atomic import remove_leftovers, write_atomically
from offline_rl.fs.paths import AnyPath, entries, remove_tree
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.policy.saving import DESCRIPTION, Snapshot
from offline_rl.runs.lock import LOCK
from offline_rl.runs.run import RECORD, Run
from offline_rl.runs.run_record import BestScore, RunRecord

_JOB, _CHECKPOINTS = "job.yaml", "checkpoints"


class RunWriter(Run):
    @staticmethod
    def check_free(path: AnyPath, resume: bool) -> None:
        # A run that was killed as it began has left nothing of worth.
        ours = [LOCK, f".{_JOB}.*.partial", f".{RECORD}.*.partial"]
        ours += [_JOB, _CHECKPOINTS] if resume and (path / LOCK).exists() else []
        if path.is_file() or (
            path.is_dir() and not all(any(fnmatchcase(own.name, each) for each in ours) for own in path.iterdir())
        ):
            cure = "Pass --resume to go on with it, or choose" if Run.is_at(path) else "Choose"
            raise InputError(f"{path} already exists and is not an empty folder. {cure} another place for this run.")

    @classmethod
    def create(cls, path: AnyPath, record: RunRecord) -> Self:
        """Also starts a resumed run's record afresh."""
        (path / _CHECKPOINTS).mkdir(exist_ok=True)
        write_atomically(path / _JOB, dump_job(record.job))
        write_atomically(path / RECORD, record.model_dump_json(indent=1))
        return cls(path)

    def _checkpoints(self) -> list[AnyPath]:
        """Oldest first. In object storage, a killed process may have left one that is not whole."""
        return [own for own in entries(self.path / _CHECKPOINTS) if own.name.isdecimal()]

    def newest_checkpoint(self) -> AnyPath | None:
        return next((own for own in reversed(self._checkpoints()) if _is_whole(own)), None)

    def rewind(self, updates: int) -> None:
        """Forgets what came after an update, and what a killed process had half written."""
        self._metrics.keep_up_to("update", updates)
        self._evaluations.keep_up_to("updates", updates)
        self._assessments.keep_up_to("updates", updates)
        for folder in self._checkpoints():
            if not _is_whole(folder):
                remove_tree(folder)
        remove_leftovers(self.path)
        remove_leftovers(self.path / _CHECKPOINTS)

    def update(self, **fields: Any) -> None:
        self._metrics.flush()
        self.record = self.record.model_copy(update=fields)
        write_atomically(self.path / RECORD, self.record.model_dump_json(indent=1))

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

    def save_checkpoint(self, snapshot: Snapshot, state: TrainingState, keep: int) -> AnyPath:
        self._metrics.flush()
        folder = checkpoint_folder(self.path, snapshot.updates)
        snapshot.save(folder, state.files())
        for old in self._checkpoints()[:-keep]:
            (old / DESCRIPTION).unlink(missing_ok=True)
            remove_tree(old)
        return folder


def _is_whole(checkpoint: AnyPath) -> bool:
    """This file is written last and removed first."""
    return (checkpoint / DESCRIPTION).is_file()


def checkpoint_folder(run: AnyPath, updates: int) -> AnyPath:
    return run / _CHECKPOINTS / f"{updates:09d}"
