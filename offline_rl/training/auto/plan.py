"""Settles what a job of `auto` can do with its data, before anything is trained."""

from dataclasses import dataclass

import numpy as np

from offline_rl.algorithms.auto import Auto
from offline_rl.config.job import Job
from offline_rl.errors import warn
from offline_rl.registry.datasets import open_dataset
from offline_rl.storage.dataset import Dataset
from offline_rl.training.auto.field import Candidate, challengers, outcome_prices
from offline_rl.training.auto.splits import HOLDOUT, Splits, split_episodes

_DEFAULT_HOLDOUT = 0.2
_MIN_PICKING_EPISODES = 10
_SMALL_DATASET_BYTES = 50e6
_NARROW_LAYERS = [128, 128]
_TOO_FEW = (
    "The policy is a clone of the log, which has too few episodes to tell a better one by. "
    "About 100 are needed, or an environment."
)


@dataclass(frozen=True)
class Plan:
    job: Job
    """With its dataset pinned, and its holdout filled in."""
    splits: Splits
    field: list[Candidate]
    obstacle: str | None = None
    """Why nothing but a clone is trained, if that is so."""

    @property
    def cross_fits_verdict(self) -> bool:
        """Not with a holdout by time, which is to test on later data, nor if `init` may have trained on other folds."""
        return self.splits.cross_fitted and isinstance(self.job.evaluation.holdout, float) and not _has_init(self.job)


def _has_init(job: Job) -> bool:
    return job.init is not None or any(module.init for module in job.modules.values())


def _with_model(job: Job, dataset: Dataset) -> Job:
    """A small dataset gets narrower networks by default, which train a whole field in the time of one wide run."""
    if "hidden" in job.model.model_fields_set or _has_init(job) or dataset.decoded_bytes > _SMALL_DATASET_BYTES:
        return job
    return job.model_copy(update={"model": job.model.model_copy(update={"hidden": _NARROW_LAYERS})})


def make_plan(job: Job, dataset: Dataset, has_rollouts: bool) -> Plan:
    assert isinstance(job.algorithm, Auto)
    if job.evaluation.every not in ("auto", 0):
        warn("evaluation.every is not used, since auto scores its candidates after each round.")
    holdout = job.evaluation.holdout
    if isinstance(holdout, str):
        holdout = open_dataset(holdout).reference
    picks_by_log = not has_rollouts or bool(job.limits)
    obstacle = _obstacle(dataset, picks_by_log)
    if obstacle is None:
        picking_holdout = _DEFAULT_HOLDOUT if holdout is None and picks_by_log else holdout
        splits = split_episodes(dataset, picking_holdout, picks_by_log)
        if all(np.count_nonzero(splits.folds == fold) >= _MIN_PICKING_EPISODES for fold in splits.picking):
            prices = outcome_prices(dataset, list(job.limits), splits.folds != HOLDOUT)
            field = challengers(job.algorithm, dataset, prices)
            return Plan(_pinned(_with_model(job, dataset), dataset, picking_holdout), splits, field)
        obstacle = _TOO_FEW
    return Plan(_pinned(job, dataset, holdout), split_episodes(dataset, holdout, picks_by_log=False), [], obstacle)


def _obstacle(dataset: Dataset, picks_by_log: bool) -> str | None:
    statistics = dataset.manifest.statistics
    if statistics.returns is None:
        return "The policy is a clone of the log, which has no rewards."
    if picks_by_log and (len(dataset.index) > statistics.episodes or len(dataset.manifest.spaces) > 1):
        return "The policy is a clone of the log, since only an environment can tell a better one for several agents."
    if picks_by_log and statistics.episodes < 4 * _MIN_PICKING_EPISODES:
        return _TOO_FEW
    return None


def _pinned(job: Job, dataset: Dataset, holdout: object) -> Job:
    evaluation = job.evaluation.model_copy(update={"holdout": holdout})
    return job.model_copy(
        update={"dataset": dataset.reference, "fingerprint": dataset.fingerprint, "evaluation": evaluation}
    )
