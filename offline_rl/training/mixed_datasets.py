"""Opens the datasets of a job's `mix`, and checks that they can share batches with its own."""

from collections.abc import Iterable, Sequence

import numpy as np

from offline_rl.config.job import Job
from offline_rl.episodes.space_merging import merged_spaces
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.loading.data_spec import MixedDataset
from offline_rl.loading.seen_categories import seen_categories
from offline_rl.registry.datasets import open_dataset
from offline_rl.runs.run_record import TrainingSet
from offline_rl.sources.robots.conventions import require_compatible_datasets
from offline_rl.storage.dataset import Dataset


def open_mix(job: Job, dataset: Dataset) -> list[MixedDataset]:
    mixed = [MixedDataset(open_dataset(reference), weight) for reference, weight in job.mix.items()]
    paths = [dataset.path]
    for other, _ in mixed:
        if other.path in paths:
            raise InputError(
                f"The job names {other.reference} twice. The weights in `mix` are against 1 for `dataset`."
            )
        if lacking := sorted(dataset.spaces.keys() - other.spaces.keys()):
            raise InputError(f"{other.reference} of `mix` lacks the agent {lacking[0]!r} of {dataset.reference}.")
        paths.append(other.path)
    require_compatible_datasets([dataset, *(other for other, _ in mixed)])
    return mixed


def with_pinned_mix(job: Job, mixed: Sequence[MixedDataset]) -> Job:
    return job.model_copy(update={"mix": {other.reference: weight for other, weight in mixed}}) if mixed else job


def mixed_training_sets(references: Iterable[str]) -> list[TrainingSet]:
    datasets = map(open_dataset, references)
    return [TrainingSet(dataset=other.reference, fingerprint=other.fingerprint, holdout=None) for other in datasets]


def covering_spaces(dataset: Dataset, mixed: Sequence[MixedDataset], agent: str) -> AgentSpaces:
    spaces = dataset.spaces[agent]
    for other, _ in mixed:
        try:
            spaces = merged_spaces(spaces, other.spaces[agent])
        except InputError as error:
            raise InputError(f"{other.reference} of `mix` does not fit {dataset.reference}. {error}") from None
    return spaces


def with_mixed_categories(
    seen: dict[str, list[str]], mixed: Sequence[MixedDataset], agents: Sequence[str]
) -> dict[str, list[str]]:
    for other, _ in mixed:
        more = seen_categories(other, agents, np.ones(len(other.index), bool))
        seen = {name: list(dict.fromkeys([*words, *more[name]])) for name, words in seen.items()}
    return seen
