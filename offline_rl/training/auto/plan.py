"""Settles what a job of `auto` can do with its data, before anything is trained."""

from dataclasses import dataclass

import numpy as np

from offline_rl.algorithms.auto import Auto
from offline_rl.config.job import Job
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.episodes.space_merging import merged_spaces
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.limits import check_limits
from offline_rl.registry.datasets import open_dataset
from offline_rl.storage.dataset import Dataset
from offline_rl.training.auto.field import FLOW_CLONE, Candidate, challengers, is_tried, outcome_prices
from offline_rl.training.auto.splits import HOLDOUT, Splits, has_several_agents, split_episodes

_DEFAULT_HOLDOUT = 0.2
_MIN_PICKING_EPISODES = 10
_SMALL_DATASET_BYTES = 50e6
_NARROW_LAYERS = [128, 128]
_CLONED = "The policy is a clone of the log"


@dataclass(frozen=True)
class Plan:
    job: Job
    """With its dataset pinned, and its holdout filled in."""
    splits: Splits
    field: list[Candidate]
    obstacle: str | None = None
    """Why nothing but a clone is trained, if that is so."""
    tries_flow: bool = False
    """Whether a clone of the log may be a flow."""

    @property
    def cross_fits_verdict(self) -> bool:
        """Not with a holdout by time, which is to test on later data, nor if `init` or `mix` may hold other folds."""
        job = self.job
        return (
            self.splits.cross_fitted and isinstance(job.evaluation.holdout, float) and not (_has_init(job) or job.mix)
        )


def _has_init(job: Job) -> bool:
    return job.init is not None or any(module.init for module in job.modules.values())


def _with_model(job: Job, dataset: Dataset) -> Job:
    """A small dataset gets narrower networks by default, which train a whole field in the time of one wide run."""
    if "hidden" in job.model.model_fields_set or _has_init(job) or dataset.decoded_bytes > _SMALL_DATASET_BYTES:
        return job
    return job.model_copy(update={"model": job.model.model_copy(update={"hidden": _NARROW_LAYERS})})


def make_plan(job: Job, dataset: Dataset, has_rollouts: bool) -> Plan:
    assert isinstance(job.algorithm, Auto)
    _check_evaluation(job, dataset, has_rollouts)
    if job.action_chunk is not None:
        for spaces in dataset.spaces.values():
            job.action_chunk.check_actions(ActionLayout(spaces.action))
    tries_flow = is_tried(FLOW_CLONE, job, dataset)
    holdout = job.evaluation.holdout
    if isinstance(holdout, str):
        holdout = open_dataset(holdout).reference
    picks_by_log = not has_rollouts or bool(job.limits)
    obstacle = _obstacle(job, dataset, picks_by_log)
    if obstacle is None:
        picking_holdout = _DEFAULT_HOLDOUT if holdout is None and picks_by_log else holdout
        splits = split_episodes(dataset, picking_holdout, picks_by_log)
        if all(np.count_nonzero(splits.folds == fold) >= _MIN_PICKING_EPISODES for fold in splits.picking):
            prices = outcome_prices(dataset, list(job.limits), splits.folds != HOLDOUT)
            field = challengers(job, dataset, prices)
            return Plan(_pinned(_with_model(job, dataset), dataset, picking_holdout), splits, field, None, tries_flow)
        obstacle = _too_few(job)
    splits = split_episodes(dataset, holdout, picks_by_log=tries_flow)
    return Plan(_pinned(job, dataset, holdout), splits, [], obstacle, tries_flow)


def _check_evaluation(job: Job, dataset: Dataset, has_rollouts: bool) -> None:
    """Raises now what judging the winner would raise after the whole search."""
    settings = job.evaluation
    if settings.every not in ("auto", 0):
        warn("evaluation.every is not used, since auto scores its candidates after each round.")
    if settings.rank_by != "auto":
        raise InputError("auto has its own way to pick the winner. Remove evaluation.rank_by, or name an algorithm.")
    if settings.animate and not has_rollouts:
        raise InputError("evaluation.animate needs rollouts, and this job has none.")
    if isinstance(settings.holdout, str):
        holdout = open_dataset(settings.holdout)
        check_limits(job.limits, holdout.outcomes, holdout.reference)
        for agent in dataset.spaces.keys() & holdout.spaces.keys():
            try:
                merged_spaces(dataset.spaces[agent], holdout.spaces[agent])
            except InputError as error:
                raise InputError(f"The holdout {holdout.reference} does not fit {dataset.reference}. {error}") from None


def _too_few(job: Job) -> str:
    alternative = "to check limits by" if job.limits else "or an environment"
    return f"{_CLONED}, which has too few episodes to tell a better one by. About 200 are needed, {alternative}."


def _obstacle(job: Job, dataset: Dataset, picks_by_log: bool) -> str | None:
    statistics = dataset.manifest.statistics
    if statistics.returns is None:
        return f"{_CLONED}, which has no rewards."
    if picks_by_log and has_several_agents(dataset):
        why = "limits cannot be checked" if job.limits else "only an environment can tell a better one"
        return f"{_CLONED}, since {why} for several agents."
    if picks_by_log and statistics.episodes < 4 * _MIN_PICKING_EPISODES:
        return _too_few(job)
    return None


def _pinned(job: Job, dataset: Dataset, holdout: object) -> Job:
    evaluation = job.evaluation.model_copy(update={"holdout": holdout})
    return job.model_copy(
        update={"dataset": dataset.reference, "fingerprint": dataset.fingerprint, "evaluation": evaluation}
    )
