"""The `estimate` verb."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np

from offline_rl.config.job import EvaluationSettings
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.holdout import Holdout, HoldoutSet, ids_digest, split_holdout
from offline_rl.evaluation.off_policy.progress_monitor import FREE_SECONDS, ProgressMonitor
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.off_policy.settings import EstimateSettings, discount_for
from offline_rl.fs.paths import AnyPath
from offline_rl.jobs.evaluate import adding_to
from offline_rl.policy.saving import load_policy
from offline_rl.progress import stages
from offline_rl.registry.datasets import Reference, open_dataset, open_pinned
from offline_rl.runs.lineage import training_sets, without_trained
from offline_rl.runs.resuming import check_same_split
from offline_rl.runs.run import Run, open_run
from offline_rl.runs.writer import RunWriter
from offline_rl.settings import memory_bytes
from offline_rl.storage.dataset import Dataset


def estimate(
    run: Run | AnyPath | str,
    dataset: Reference | None = None,
    *,
    discount: float | None = None,
    behaviour: Literal["logged", "fitted"] | None = None,
    fqe_updates: int | None = None,
    max_seconds: float | None = None,
    best: bool = False,
    allow: Collection[str] = (),
    progress: bool = True,
) -> Assessment:
    """Judges a run's policy by logged episodes, with no environment, and adds the result to its report.

    The episodes are those of `dataset`, or else the run's holdout. What is not given comes from the run's job.
    """
    run = open_run(run)
    job = run.record.job
    stored = EvaluationSettings(**job["evaluation"])
    given = {"discount": discount, "behaviour": behaviour, "fqe_updates": fqe_updates, "max_seconds": max_seconds}
    settings = EstimateSettings(**stored.estimates.model_dump() | {k: v for k, v in given.items() if v is not None})
    policy = load_policy(run.policy_folder(best), allow=allow)
    memory, record = memory_bytes(job["resources"]["memory"]), run.record
    trained = record.updates / record.updates_per_second if record.updates_per_second else 0
    with stages("judging", progress) as tell:
        evidence = without_trained(_evidence(run, stored.holdout, dataset), policy, training_sets(record), memory)
        evidence = replace(evidence, running=record.terms.measure == "reward_per_step")
        assessor = OffPolicyEvaluator(
            policy, evidence, settings, discount_for(settings, job["algorithm"].get("discount")), memory
        )
        assessment = assessor.assess(
            policy, watch=ProgressMonitor(tell, settings.max_seconds or FREE_SECONDS + trained)
        )
    with adding_to(run):
        RunWriter(run.path).add_assessment(assessment)
    return assessment


def _training_data(run: Run) -> Dataset:
    dataset = open_pinned(run.record.job["dataset"], run.record.job["fingerprint"])
    if dataset.fingerprint != run.record.job["fingerprint"]:
        raise InputError(f"{dataset.reference} is no longer what {run.path} was trained on. Name a dataset.")
    check_same_split(run.record, dataset.reference, ids_digest(dataset))
    return dataset


def _evidence(run: Run, holdout: Holdout, named: Reference | None) -> HoldoutSet:
    if named is None:
        if holdout is None:
            raise InputError(f"{run.path} has no holdout. Name the episodes to judge it by with --dataset.")
        evidence = split_holdout(_training_data(run), holdout)[1]
        assert evidence is not None
        return evidence
    dataset = open_dataset(named)
    return HoldoutSet(dataset, np.ones(len(dataset.index), bool))
