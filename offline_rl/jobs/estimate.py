"""The `estimate` verb."""

from collections.abc import Collection
from contextlib import suppress
from typing import Literal

import numpy as np

from offline_rl.errors import InputError
from offline_rl.estimation.assessor import Assessor, Evidence
from offline_rl.estimation.results import Assessment
from offline_rl.estimation.settings import USUAL_DISCOUNT, EstimateSettings
from offline_rl.jobs.evaluate import adding_to
from offline_rl.loading.offline_data import memory_bytes
from offline_rl.policy.saving import load_policy
from offline_rl.registry.datasets import Reference, open_dataset
from offline_rl.runs.holdout import Holdout, divide, seen_in
from offline_rl.runs.job import EvaluationSettings
from offline_rl.runs.run import Run, open_run
from offline_rl.runs.writer import RunWriter
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.paths import AnyPath


def estimate(
    run: Run | AnyPath | str,
    dataset: Reference | None = None,
    *,
    discount: float | None = None,
    behaviour: Literal["logged", "fitted"] | None = None,
    fqe_updates: int | None = None,
    best: bool = False,
    allow: Collection[str] = (),
) -> Assessment:
    """Judges a run's policy by logged episodes, with no environment, and adds the result to its report.

    The episodes are those of `dataset`, or else the run's holdout. What is not given comes from the run's job.
    """
    run = open_run(run)
    job = run.record.job
    stored = EvaluationSettings(**job["evaluation"])
    given = {"discount": discount, "behaviour": behaviour, "fqe_updates": fqe_updates}
    settings = EstimateSettings(**stored.estimates.model_dump() | {k: v for k, v in given.items() if v is not None})
    policy = load_policy(run.policy_folder(best), allow=allow)
    assessor = Assessor(
        policy,
        _evidence(run, stored.holdout, dataset),
        settings,
        discount_for(settings, job["algorithm"].get("discount")),
        memory_bytes(job["resources"]["memory"]),
    )
    assessment = assessor.assess(policy)
    with adding_to(run):
        RunWriter(run.path).add_assessment(assessment)
    return assessment


def discount_for(settings: EstimateSettings, algorithms: float | None) -> float:
    return next(own for own in (settings.discount, algorithms, USUAL_DISCOUNT) if own is not None)


def _training_data(run: Run) -> Dataset:
    dataset = open_dataset(run.record.job["dataset"])
    if dataset.fingerprint != run.record.job["fingerprint"]:
        raise InputError(f"{dataset.reference} is no longer what {run.path} was trained on. Name a dataset.")
    return dataset


def _evidence(run: Run, holdout: Holdout, named: Reference | None) -> Evidence:
    if named is None:
        if holdout is None:
            raise InputError(f"{run.path} has no holdout. Name the episodes to judge it by with --dataset.")
        evidence = divide(_training_data(run), holdout)[1]
        assert evidence is not None
        return evidence
    dataset = open_dataset(named)
    trained_on = dataset.fingerprint == run.record.job["fingerprint"]
    # The training data may be gone, or on another machine.
    with suppress(InputError):
        trained = _training_data(run)
        trained_on |= seen_in(dataset, trained, divide(trained, holdout)[0])
    return Evidence(dataset, np.ones(len(dataset.index), bool), trained_on=trained_on)
