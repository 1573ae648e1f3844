"""The `estimate` verb."""

from collections.abc import Collection
from typing import Literal

from offline_rl.config.job import EvaluationSettings
from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.evaluation.limits import Limits
from offline_rl.evaluation.off_policy.holdout import HoldoutSet, ids_digest, split_holdout
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.jobs.evaluate import adding_to
from offline_rl.jobs.judging_setup import all_episodes, judging_setup, unseen_episodes
from offline_rl.jobs.policy_source import AnyPolicy, PolicySource, open_policy
from offline_rl.progress import ProgressBar
from offline_rl.registry.datasets import Reference, open_dataset, open_pinned
from offline_rl.runs.resuming import check_same_split
from offline_rl.runs.run import Run
from offline_rl.runs.writer import RunWriter
from offline_rl.storage.dataset import Dataset


def estimate(
    run: AnyPolicy,
    dataset: Reference | None = None,
    *,
    discount: float | None = None,
    behaviour: Literal["logged", "fitted"] | None = None,
    fqe_updates: int | None = None,
    max_seconds: float | None = None,
    limits: Limits | None = None,
    best: bool = False,
    allow: Collection[str] = (),
    progress: bool = True,
) -> Assessment:
    """Judges a run, a policy's folder, a promoted name, a Policy or a function by logged episodes.

    The episodes are those of `dataset`, or else a run's holdout. What is not given comes from a run's job, and the
    result is added to its report. `limits` are added to the policy's own, and the result is then only returned.
    """
    source = open_policy(run, allow, best)
    arguments = {"discount": discount, "behaviour": behaviour, "fqe_updates": fqe_updates, "max_seconds": max_seconds}
    with ProgressBar("judging", progress) as bar:
        holdout_set = _holdout_of(source) if dataset is None else all_episodes(open_dataset(dataset))
        setup = judging_setup(source, holdout_set.dataset, arguments, limits)
        evaluator = setup.evaluator(setup.policy, unseen_episodes(holdout_set, [setup]))
        assessment = evaluator.assess(setup.policy, monitor=ProgressMonitor(bar.stage, setup.seconds))
    # The report's verdict is under the job's own limits.
    if source.run is not None and source.is_run and not limits:
        with adding_to(source.run):
            RunWriter(source.run.path).add_assessment(assessment)
    return assessment


def _training_data(run: Run) -> Dataset:
    dataset = open_pinned(run.record.job["dataset"], run.record.job["fingerprint"])
    if dataset.fingerprint != run.record.job["fingerprint"]:
        raise InputError(f"{dataset.reference} is no longer what {run.path} was trained on. Name a dataset.")
    check_same_split(run.record, dataset.reference, ids_digest(dataset))
    return dataset


def _holdout_of(source: PolicySource) -> HoldoutSet:
    holdout = None if source.run is None else EvaluationSettings(**source.run.record.job["evaluation"]).holdout
    if source.run is None or holdout is None:
        raise InputError(f"{source.name} has no holdout. Name the episodes to judge it by with {cure(dataset=...)}.")
    holdout_set = split_holdout(_training_data(source.run), holdout)[1]
    assert holdout_set is not None
    return holdout_set
