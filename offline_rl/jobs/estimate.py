"""The `estimate` verb."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from offline_rl.config.job import EvaluationSettings
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.off_policy.holdout import Holdout, HoldoutSet, ids_digest, split_holdout
from offline_rl.evaluation.off_policy.progress_and_deadline import BASE_BUDGET_SECONDS, ProgressMonitor
from offline_rl.evaluation.off_policy.results import Assessment
from offline_rl.evaluation.off_policy.settings import EstimateSettings, discount_for
from offline_rl.fs.paths import AnyPath
from offline_rl.jobs.evaluate import adding_to
from offline_rl.policy.saving import load_policy
from offline_rl.progress import stages
from offline_rl.registry.datasets import Reference, open_dataset, open_pinned
from offline_rl.runs.lineage import exclude_trained_episodes, training_sets
from offline_rl.runs.resuming import check_same_split
from offline_rl.runs.run import Run, open_run
from offline_rl.runs.writer import RunWriter
from offline_rl.settings_base import memory_bytes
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
    run_settings = EvaluationSettings(**job["evaluation"])
    arguments = {"discount": discount, "behaviour": behaviour, "fqe_updates": fqe_updates, "max_seconds": max_seconds}
    overrides = {key: value for key, value in arguments.items() if value is not None}
    settings = EstimateSettings(**run_settings.estimates.model_dump() | overrides)
    policy = load_policy(run.policy_folder(best), allow=allow)
    memory = memory_bytes(job["resources"]["memory"])
    record = run.record
    training_seconds = record.updates / record.updates_per_second if record.updates_per_second else 0
    with stages("judging", progress) as on_progress:
        holdout_set = _holdout_set(run, run_settings.holdout, dataset)
        holdout_set = exclude_trained_episodes(holdout_set, policy, training_sets(record), memory)
        holdout_set = replace(holdout_set, running=record.terms.measure == "reward_per_step")
        discount = discount_for(settings, job["algorithm"].get("discount"))
        # The run may have been trained on a GPU that this machine lacks.
        use_gpu = job["resources"]["device"] != "cpu" and torch.cuda.is_available()
        device = torch.device("cuda" if use_gpu else "cpu")
        evaluator = OffPolicyEvaluator(policy, holdout_set, settings, discount, memory, device)
        monitor = ProgressMonitor(on_progress, settings.max_seconds or BASE_BUDGET_SECONDS + training_seconds)
        assessment = evaluator.assess(policy, monitor=monitor)
    with adding_to(run):
        RunWriter(run.path).add_assessment(assessment)
    return assessment


def _training_data(run: Run) -> Dataset:
    dataset = open_pinned(run.record.job["dataset"], run.record.job["fingerprint"])
    if dataset.fingerprint != run.record.job["fingerprint"]:
        raise InputError(f"{dataset.reference} is no longer what {run.path} was trained on. Name a dataset.")
    check_same_split(run.record, dataset.reference, ids_digest(dataset))
    return dataset


def _holdout_set(run: Run, holdout: Holdout, reference: Reference | None) -> HoldoutSet:
    if reference is None:
        if holdout is None:
            raise InputError(f"{run.path} has no holdout. Name the episodes to judge it by with --dataset.")
        holdout_set = split_holdout(_training_data(run), holdout)[1]
        assert holdout_set is not None
        return holdout_set
    dataset = open_dataset(reference)
    return HoldoutSet(dataset, np.ones(len(dataset.index), bool))
