"""`run.json`: the job, the dataset and the status of a run."""

import hashlib
import json
from typing import Any, Literal

from pydantic import BaseModel

from offline_rl.evaluation.statistics import Interval
from offline_rl.evaluation.verdict import VerdictTerms
from offline_rl.runs.ranking_measures import Measure
from offline_rl.runs.selection_record import Selection

FORMAT_VERSION = 2


class BestScore(Interval):
    """The score of the weights in `best/`."""

    updates: int
    doubted: bool = False
    """True if every score was doubted. These are then the final weights, not ones chosen by a score."""


class TrainingSet(BaseModel):
    """A dataset that was trained on, minus its holdout."""

    dataset: str
    fingerprint: str
    holdout: Any
    episode_ids: str | None = None
    mixed_into: "TrainingSet | None" = None
    """For a dataset of `mix`, the job's own. The episodes held out of that were not trained on here either."""
    known: bool = True
    """If false, `dataset` names a policy whose training data is not known."""

    @classmethod
    def unknown(cls, policy: str) -> "TrainingSet":
        return cls(dataset=policy, fingerprint="", holdout=None, known=False)


class RunRecord(BaseModel):
    """`run.json`. It holds all that a report needs to know of the job and the dataset, and names no code to load."""

    format_version: int = FORMAT_VERSION
    name: str | None = None
    """None if it was given no name, and so goes by its folder's."""
    status: Literal["running", "finished", "diverged", "interrupted", "failed"] = "running"
    error: str | None = None
    started: str
    nonce: str = ""
    """Tells it from another run that started in the same second. Empty in runs of format 1."""
    seconds: float | None = None
    """How long it has run, judging included, over all the times that it was resumed. None in runs of format 1."""
    job: dict[str, Any]
    dataset: dict[str, Any]
    dataset_returns: list[float]
    """Evenly spaced quantiles of the episodes' returns; all the returns, if there are few."""
    episode_ids: str | None = None
    """A digest of which episode has which id. None in runs of format 1."""
    terms: VerdictTerms = VerdictTerms()
    ancestors: list[TrainingSet] | None = None
    """What else it has learned from: its `mix`, and the data of the runs it started from. None in runs of format 1."""
    modules: dict[str, dict[str, Any]]
    software: dict[str, str]
    warnings: list[str] = []
    updates: int = 0
    """The update count of the weights in `policy/`."""
    updates_per_second: float | None = None
    """Includes the time for data loading, metrics and checkpoints, but not for evaluation."""
    data_wait_fraction: float | None = None
    ranked_by: Measure | None = None
    best: BestScore | None = None
    selection: Selection | None = None
    """Set once a run of `algorithm: auto` has its winner."""

    @property
    def evaluation_digest(self) -> str:
        """A digest of the settings that affect the result of an evaluation."""
        settings = self.job["evaluation"] | {"every": 0, "runners": 0, "animate": False, "rank_by": self.ranked_by}
        settings["estimates"] = {key: value for key, value in settings["estimates"].items() if key != "max_seconds"}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
