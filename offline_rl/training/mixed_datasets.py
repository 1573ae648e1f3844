"""Opens the datasets of a job's `mix`, and checks that they can share batches with its own."""

from collections.abc import Iterable, Sequence

import numpy as np

from offline_rl.config.job import Job
from offline_rl.episodes.space_merging import merged_spaces
from offline_rl.episodes.spaces import AgentSpaces, Array
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.off_policy.holdout import ids_digest
from offline_rl.loading.data_spec import MixedDataset
from offline_rl.loading.seen_categories import seen_categories
from offline_rl.registry.datasets import open_dataset
from offline_rl.runs.mix_overlap import trainable_rows
from offline_rl.runs.run_record import TrainingSet
from offline_rl.sources.robots.conventions import require_compatible_datasets
from offline_rl.storage.dataset import Dataset


def open_mix(job: Job, dataset: Dataset) -> list[MixedDataset]:
    """Sorted by reference, since a dataset's position decides its seed and its rows of the batch."""
    opened = [(open_dataset(reference), weight) for reference, weight in job.mix.items()]
    opened.sort(key=lambda entry: entry[0].reference)
    mixed = [MixedDataset(other, weight, np.ones(len(other.index), bool)) for other, weight in opened]
    paths = [dataset.path]
    for other, _ in opened:
        if other.path in paths:
            raise InputError(
                f"The job names {other.reference} twice. The weights in `mix` are against 1 for `dataset`."
            )
        if lacking := sorted(dataset.spaces.keys() - other.spaces.keys()):
            raise InputError(f"{other.reference} of `mix` lacks the agent {lacking[0]!r} of {dataset.reference}.")
        paths.append(other.path)
    require_compatible_datasets([dataset, *(other for other, _ in opened)])
    return mixed


def without_held_out(
    mixed: Sequence[MixedDataset], dataset: Dataset, held_out: Array, memory: int, is_candidate: bool
) -> list[MixedDataset]:
    """Keeps the `held_out` rows of `dataset` out of training, in whichever dataset they turn up."""
    kept = []
    for other in mixed:
        rows = trainable_rows(other.dataset, dataset, held_out, memory)
        problem = f"Every episode of {other.dataset.reference} of `mix` is held out of {dataset.reference}."
        if rows.any():
            kept.append(other._replace(rows=rows))
        elif is_candidate:
            # A few episodes can all fall into a validation fold, which is no fault of the job.
            warn(f"{problem} A candidate is trained without it.")
        else:
            raise InputError(f"{problem} Remove it from `mix`, or change evaluation.holdout.")
    return kept


def with_pinned_mix(job: Job, mixed: Sequence[MixedDataset]) -> Job:
    return job.model_copy(update={"mix": {other.reference: weight for other, weight, _ in mixed}}) if mixed else job


def mixed_training_sets(references: Iterable[str], own: TrainingSet) -> list[TrainingSet]:
    is_split = own.holdout is not None and not isinstance(own.holdout, str)
    return [
        TrainingSet(
            dataset=other.reference,
            fingerprint=other.fingerprint,
            holdout=None,
            episode_ids=ids_digest(other),
            mixed_into=own if is_split else None,
        )
        for other in map(open_dataset, references)
    ]


def covering_spaces(dataset: Dataset, mixed: Sequence[MixedDataset], agent: str) -> AgentSpaces:
    spaces = dataset.spaces[agent]
    for other, _, _ in mixed:
        try:
            spaces = merged_spaces(spaces, other.spaces[agent])
        except InputError as error:
            raise InputError(f"{other.reference} of `mix` does not fit {dataset.reference}. {error}") from None
    return spaces


def with_mixed_categories(
    seen: dict[str, list[str]], mixed: Sequence[MixedDataset], agents: Sequence[str]
) -> dict[str, list[str]]:
    for other in mixed:
        more = seen_categories(other.dataset, agents, other.rows)
        seen = {name: list(dict.fromkeys([*words, *more[name]])) for name, words in seen.items()}
    return seen
