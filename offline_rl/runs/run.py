"""The folder that a training run writes."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from offline_rl.errors import InputError
from offline_rl.evaluation.results import Evaluation
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.policy.saving import Snapshot
from offline_rl.runs.job_file import dump_job
from offline_rl.storage.atomic import remove_leftovers, write_atomically
from offline_rl.storage.manifest import versioned_json

FORMAT_VERSION = 1
_RECORD, _METRICS, _EVALUATIONS = "run.json", "metrics.jsonl", "evaluations.jsonl"
_JOB, _CHECKPOINTS, _LOCK = "job.yaml", "checkpoints", ".lock"


class RunRecord(BaseModel):
    """`run.json`. It holds all that a report needs to know of the job and the dataset, and names no code to load."""

    format_version: int = FORMAT_VERSION
    status: Literal["running", "finished", "diverged", "interrupted", "failed"] = "running"
    error: str | None = None
    started: str
    job: dict[str, Any]
    dataset: dict[str, Any]
    dataset_returns: list[float]
    """Evenly spaced quantiles of the episodes' returns; all the returns, if there are few."""
    modules: dict[str, dict[str, Any]]
    software: dict[str, str]
    warnings: list[str] = []
    updates: int = 0
    """Of the weights in `policy/`."""
    updates_per_second: float | None = None
    """With data, metrics and checkpoints, but without evaluation."""
    data_wait_fraction: float | None = None


class Run:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser().resolve()
        if not self.is_at(self.path):
            raise InputError(f"{path} is not a run's folder: it has no {_RECORD}.")
        with versioned_json(self.path / _RECORD, FORMAT_VERSION) as document:
            self.record = RunRecord.model_validate(document)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.record.status}, updates={self.record.updates})"

    @staticmethod
    def is_at(path: Path) -> bool:
        return (path / _RECORD).is_file()

    @staticmethod
    def check_free(path: Path, resume: bool) -> None:
        # A run that was killed as it began has left nothing of worth.
        ours = {_LOCK, *((_JOB, _CHECKPOINTS) if resume and (path / _LOCK).exists() else ())}
        if path.exists() and (
            not path.is_dir() or any(own.name not in ours and own.suffix != ".partial" for own in path.iterdir())
        ):
            cure = "Pass --resume to go on with it, or choose" if Run.is_at(path) else "Choose"
            raise InputError(f"{path} already exists and is not an empty folder. {cure} another place for this run.")

    @classmethod
    def create(cls, path: Path, record: RunRecord) -> "Run":
        """Also starts a resumed run's record afresh."""
        (path / _CHECKPOINTS).mkdir(exist_ok=True)
        write_atomically(path / _JOB, dump_job(record.job))
        write_atomically(path / _RECORD, record.model_dump_json(indent=1))
        return cls(path)

    def newest_checkpoint(self) -> Path | None:
        return max(self.path.glob(f"{_CHECKPOINTS}/[0-9]*"), default=None)

    def rewind(self, updates: int) -> None:
        """Forgets what came after an update, and what a killed process had half written."""
        for name, key in ((_METRICS, "update"), (_EVALUATIONS, "updates")):
            kept = [json.dumps(line) + "\n" for line in self._read_lines(name) if line[key] <= updates]
            write_atomically(self.path / name, "".join(kept))
        remove_leftovers(self.path)
        remove_leftovers(self.path / _CHECKPOINTS)

    def update(self, **fields: Any) -> None:
        self.record = self.record.model_copy(update=fields)
        write_atomically(self.path / _RECORD, self.record.model_dump_json(indent=1))

    def metrics(self) -> list[dict[str, Any]]:
        return self._read_lines(_METRICS)

    def add_metrics(self, row: Mapping[str, float]) -> None:
        """JSON has no NaN, so a number that is not finite is written as null."""
        self._append(_METRICS, json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}))

    def evaluations(self) -> list[Evaluation]:
        """Those made during training, then any made since."""
        return [Evaluation.model_validate(line) for line in self._read_lines(_EVALUATIONS)]

    def add_evaluation(self, evaluation: Evaluation) -> None:
        finite = {name: value for name, value in evaluation.metrics.items() if math.isfinite(value)}
        self._append(_EVALUATIONS, evaluation.model_copy(update={"metrics": finite}).model_dump_json(fallback=repr))

    @property
    def evaluation(self) -> Evaluation | None:
        """The newest evaluation of the saved policy under the conditions of its first: the job's, if it had any."""
        finals = [own for own in self.evaluations() if own.updates == self.record.updates]
        return next((own for own in reversed(finals) if own.conditions == finals[0].conditions), None)

    def save_policy(self, snapshot: Snapshot) -> None:
        snapshot.save(self.path / "policy")
        self.update(updates=snapshot.updates)

    def save_checkpoint(self, snapshot: Snapshot, state: TrainingState, keep: int) -> Path:
        folder = checkpoint_folder(self.path, snapshot.updates)
        snapshot.save(folder, state.files())
        for old in sorted(folder.parent.glob("[0-9]*"))[:-keep]:
            shutil.rmtree(old)
        return folder

    def summary(self) -> dict[str, Any]:
        """What `train --json` prints."""
        evaluation = self.evaluation
        return {
            "run": str(self.path),
            **self.record.model_dump(
                include={"status", "updates", "updates_per_second", "data_wait_fraction", "warnings"}
            ),
            "evaluation": None if evaluation is None else evaluation.model_dump(mode="json"),
            "report": str(self.path / "report.html"),
        }

    def _append(self, name: str, line: str) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def _read_lines(self, name: str) -> list[dict[str, Any]]:
        path = self.path / name
        try:
            # What follows the last newline is a line that is still being written, or that a crash cut off.
            return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None


def checkpoint_folder(run: Path, updates: int) -> Path:
    return run / _CHECKPOINTS / f"{updates:09d}"


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Makes a run's folder, and keeps other processes from training in it. The claim ends with the process."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is training in {path}.") from None
    except OSError as error:
        raise InputError(f"Cannot make the run's folder {path}: {error.strerror}.") from None
    with lock:
        yield


def open_run(run: "Run | Path | str") -> Run:
    return run if isinstance(run, Run) else Run(run)
