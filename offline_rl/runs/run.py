"""The folder that a training run writes."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from offline_rl.errors import InputError
from offline_rl.evaluation.results import Evaluation
from offline_rl.policy.saving import Snapshot
from offline_rl.runs.job_file import dump_job
from offline_rl.storage.atomic import write_atomically
from offline_rl.storage.manifest import versioned_json

FORMAT_VERSION = 1
_RECORD, _METRICS, _EVALUATIONS = "run.json", "metrics.jsonl", "evaluations.jsonl"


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
        if not (self.path / _RECORD).is_file():
            raise InputError(f"{path} is not a run's folder: it has no {_RECORD}.")
        with versioned_json(self.path / _RECORD, FORMAT_VERSION) as document:
            self.record = RunRecord.model_validate(document)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.record.status}, updates={self.record.updates})"

    @staticmethod
    def check_free(path: Path) -> None:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} already exists and is not an empty folder. Choose another place for this run.")

    @classmethod
    def create(cls, path: Path, record: RunRecord) -> "Run":
        cls.check_free(path)
        try:
            # Making this folder claims the run, so of two that start together only one gets it.
            (path / "checkpoints").mkdir(parents=True)
        except OSError as error:
            raise InputError(f"Cannot make the run's folder {path}: {error.strerror}.") from None
        write_atomically(path / "job.yaml", dump_job(record.job))
        write_atomically(path / _RECORD, record.model_dump_json(indent=1))
        return cls(path)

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

    def save_checkpoint(self, snapshot: Snapshot, keep: int) -> Path:
        folder = self.path / "checkpoints" / f"{snapshot.updates:09d}"
        snapshot.save(folder)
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


def open_run(run: "Run | Path | str") -> Run:
    return run if isinstance(run, Run) else Run(run)
