"""The folder that a training run writes."""

import hashlib
import json
import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, Literal

from pydantic import BaseModel

from offline_rl.errors import InputError
from offline_rl.estimation.results import Assessment, Interval
from offline_rl.evaluation.results import Evaluation
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.policy.saving import DESCRIPTION, Snapshot
from offline_rl.runs.claim import LOCK
from offline_rl.runs.job_file import dump_job
from offline_rl.runs.journal import Journal
from offline_rl.runs.measures import Measure
from offline_rl.storage.atomic import remove_leftovers, write_atomically
from offline_rl.storage.manifest import versioned_json
from offline_rl.storage.paths import AnyPath, entries, locate, remove_tree

FORMAT_VERSION = 1
_RECORD, _METRICS, _EVALUATIONS = "run.json", "metrics.jsonl", "evaluations.jsonl"
_JOB, _CHECKPOINTS, _ASSESSMENTS = "job.yaml", "checkpoints", "assessments.jsonl"
ANIMATION = "rollout.gif"


class Best(Interval):
    """The score of the weights in `best/`."""

    updates: int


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
    ranked_by: Measure | None = None
    best: Best | None = None

    @property
    def judging(self) -> str:
        """A digest of the settings that decide what a judgement of the weights comes to."""
        settings = self.job["evaluation"] | {"every": 0, "runners": 0, "animate": False, "rank_by": self.ranked_by}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


class Run:
    def __init__(self, path: AnyPath | str) -> None:
        self.path = locate(path).resolve()
        if not self.is_at(self.path):
            raise InputError(f"{path} is not a run's folder: it has no {_RECORD}.")
        with versioned_json(self.path / _RECORD, FORMAT_VERSION) as document:
            self.record = RunRecord.model_validate(document)
        self._metrics, self._evaluations = Journal(self.path / _METRICS), Journal(self.path / _EVALUATIONS)
        self._assessments = Journal(self.path / _ASSESSMENTS)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, {self.record.status}, updates={self.record.updates})"

    @staticmethod
    def is_at(path: AnyPath) -> bool:
        return (path / _RECORD).is_file()

    @staticmethod
    def check_free(path: AnyPath, resume: bool) -> None:
        # A run that was killed as it began has left nothing of worth.
        ours = [LOCK, f".{_JOB}.*.partial", f".{_RECORD}.*.partial"]
        ours += [_JOB, _CHECKPOINTS] if resume and (path / LOCK).exists() else []
        if path.is_file() or (
            path.is_dir() and not all(any(fnmatchcase(own.name, each) for each in ours) for own in path.iterdir())
        ):
            cure = "Pass --resume to go on with it, or choose" if Run.is_at(path) else "Choose"
            raise InputError(f"{path} already exists and is not an empty folder. {cure} another place for this run.")

    @classmethod
    def create(cls, path: AnyPath, record: RunRecord) -> "Run":
        """Also starts a resumed run's record afresh."""
        (path / _CHECKPOINTS).mkdir(exist_ok=True)
        write_atomically(path / _JOB, dump_job(record.job))
        write_atomically(path / _RECORD, record.model_dump_json(indent=1))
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
        write_atomically(self.path / _RECORD, self.record.model_dump_json(indent=1))

    def metrics(self) -> list[dict[str, Any]]:
        return self._metrics.read()

    def add_metrics(self, row: Mapping[str, float]) -> None:
        """JSON has no NaN, so a number that is not finite is written as null."""
        self._metrics.append(json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}))

    def evaluations(self) -> list[Evaluation]:
        """Those made during training, then any made since."""
        return [Evaluation.model_validate(line) for line in self._evaluations.read()]

    def add_evaluation(self, evaluation: Evaluation) -> None:
        finite = {name: value for name, value in evaluation.metrics.items() if math.isfinite(value)}
        self._evaluations.append(evaluation.model_copy(update={"metrics": finite}).model_dump_json(fallback=repr))
        self._evaluations.flush()

    @property
    def evaluation(self) -> Evaluation | None:
        """The saved policy's newest, under the job's conditions or, if it had none, those of the first."""
        finals = [own for own in self.evaluations() if own.updates == self.record.updates]
        leading = [own for own in finals if own.asked_by == self.record.judging] + finals
        return next((own for own in reversed(finals) if own.conditions == leading[0].conditions), None)

    def assessments(self) -> list[Assessment]:
        """What logged episodes said of the policy: during training, then since."""
        return [Assessment.model_validate(line) for line in self._assessments.read()]

    def add_assessment(self, assessment: Assessment) -> None:
        self._assessments.append(assessment.model_dump_json())
        self._assessments.flush()

    @property
    def assessment(self) -> Assessment | None:
        """The saved policy's newest, by the job's holdout or else the first episodes that it was not trained on."""
        finals = [own for own in self.assessments() if own.updates == self.record.updates]
        leading = sorted(finals, key=lambda own: (own.asked_by != self.record.judging, own.trained_on))
        evidence = attrgetter("fingerprint", "held_out", "discount")
        return next((own for own in reversed(finals) if evidence(own) == evidence(leading[0])), None)

    def policy_folder(self, best: bool = False) -> AnyPath:
        if best and self.record.best is None:
            raise InputError(f"{self.path} has no best weights, since no rollouts or estimates ranked its checkpoints.")
        return self.path / ("best" if best else "policy")

    def save_best(self, snapshot: Snapshot, score: Interval) -> None:
        snapshot.save(self.path / "best")
        self.update(best=Best(**score.model_dump(), updates=snapshot.updates))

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

    def summary(self) -> dict[str, Any]:
        """What `train --json` prints."""
        evaluation, judged = self.evaluation, self.assessment
        assessment = None if judged is None else judged.model_dump(mode="json")
        return {
            "run": str(self.path),
            **self.record.model_dump(
                include={"status", "updates", "updates_per_second", "data_wait_fraction", "warnings", "best"}
            ),
            "evaluation": None if evaluation is None else evaluation.model_dump(mode="json"),
            "normalised_score": evaluation and self._normalised(evaluation),
            "estimates": assessment and assessment["estimates"],
            "assessment": assessment,
            "report": str(self.path / "report.html"),
        }

    def _normalised(self, evaluation: Evaluation) -> dict[str, float] | None:
        """0 is the reference's random play, and 100 its expert."""
        if not (scores := self.record.dataset["reference_scores"]) or scores["expert"] <= scores["random"]:
            return None
        own = {"value": evaluation.mean_return, "low": evaluation.low, "high": evaluation.high}
        return {key: 100 * (own[key] - scores["random"]) / (scores["expert"] - scores["random"]) for key in own}


def _is_whole(checkpoint: AnyPath) -> bool:
    """This file is written last and removed first."""
    return (checkpoint / DESCRIPTION).is_file()


def checkpoint_folder(run: AnyPath, updates: int) -> AnyPath:
    return run / _CHECKPOINTS / f"{updates:09d}"


def open_run(run: "Run | AnyPath | str") -> Run:
    return run if isinstance(run, Run) else Run(run)
