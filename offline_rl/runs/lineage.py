"""Finds the training data of a policy and of its ancestor runs, and keeps it out of off-policy evaluation."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.off_policy.holdout import HoldoutSet, as_holdout, ids_digest, seen_in, split_holdout
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.training_overlap import copied_episodes, repeated_steps, repeated_trajectories
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import stored_provenance
from offline_rl.policy.widening import widened_for
from offline_rl.registry.datasets import open_dataset, open_pinned
from offline_rl.runs.mix_overlap import trainable_rows
from offline_rl.runs.run import Run
from offline_rl.runs.run_record import RunRecord, TrainingSet
from offline_rl.runs.selection_bias import is_biased
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes
from offline_rl.storage.parquet import open_parquet

_UNKNOWN_DATA = (
    "The training data of the policy, or of one that it started from, is not known, and may include these episodes. "
    "Name that policy by its run, or promote it."
)
_DELETED_DATA = "The training data {} is gone, and may have included these episodes. Import it again under that name."
BIASED_SAMPLE = (
    "The policy was trained on episodes that were filtered by their return or success. Without them, these episodes "
    "are a biased sample of the log. Evaluate on other episodes, or split the log before you filter it."
)


def ancestors_of(job: Mapping[str, Any], visited: frozenset[str] = frozenset()) -> list[TrainingSet]:
    """The training sets of the runs that a resolved job is initialised from, and of their ancestors."""
    ancestors: list[TrainingSet] = []
    for init in {job["init"], *(module["init"] for module in job["modules"].values())} - {None, *visited}:
        inherited = training_sets_at(locate(init).resolve(), visited | {init})
        if inherited is None:
            inherited = [TrainingSet.unknown(init)]
            if job["evaluation"]["holdout"] is not None:
                warn(f"{init} is not in a run's folder, so its training data is unknown. The verdict will be unclear.")
        ancestors += [training_set for training_set in inherited if training_set not in ancestors]
    return ancestors


def training_sets_at(folder: AnyPath, visited: frozenset[str] = frozenset()) -> list[TrainingSet] | None:
    """The folder is a promoted policy's, or a run's, or that of a run's policy, best weights or checkpoint."""
    provenance = stored_provenance(folder)
    if provenance is not None:
        return [TrainingSet(**training_set) for training_set in provenance["training_sets"]]
    run = next((Run(path) for path in (folder, folder.parent, folder.parent.parent) if Run.is_at(path)), None)
    return None if run is None else training_sets(run.record, visited)


def own_training_set(job: Mapping[str, Any], episode_ids: str | None) -> TrainingSet:
    holdout = job["evaluation"]["holdout"]
    return TrainingSet(dataset=job["dataset"], fingerprint=job["fingerprint"], holdout=holdout, episode_ids=episode_ids)


def training_sets(record: RunRecord, visited: frozenset[str] = frozenset()) -> list[TrainingSet]:
    """The run's training set, followed by those of its ancestors."""
    ancestors = ancestors_of(record.job, visited) if record.ancestors is None else record.ancestors
    return [own_training_set(record.job, record.episode_ids), *ancestors]


def exclude_trained_episodes(
    holdout_set: HoldoutSet, policy: Policy, trained_sets: Sequence[TrainingSet], memory: int
) -> HoldoutSet:
    """Removes the episodes that were trained on. If fewer than two would remain, all stay, marked `trained_on`.

    The result has doubts if some training data cannot be checked, or if the episodes that remain are a biased sample.
    """
    evaluated = holdout_set.dataset
    finder = _TrainingDataFinder(evaluated, memory)
    opened: list[tuple[Dataset, Array]] = []
    doubts = []
    for training_set in trained_sets:
        if not training_set.known:
            doubts.append(_UNKNOWN_DATA)
        elif (found := finder.find(training_set)) is not None:
            opened.append(found)
        else:
            doubts.append(_DELETED_DATA.format(training_set.dataset))
            warn(doubts[-1])
    seen = np.zeros(len(holdout_set.chosen), bool)
    overlaps = []
    for dataset, trained in opened:
        if dataset.path == evaluated.path:
            digests, lengths = codes(evaluated.index["digest"]), evaluated.index["length"].to_numpy()
            repeats = trained | copied_episodes(digests, lengths, trained)
        else:
            repeats = _seen_by_content(evaluated, dataset, trained, policy, memory)
        overlaps.append((dataset, repeats & holdout_set.chosen))
        seen |= repeats
    episodes = codes(evaluated.index["episode_id"])
    seen = (np.bincount(episodes, seen) > 0)[episodes] & holdout_set.chosen
    unseen = holdout_set.chosen & ~seen
    if seen.any() and len(np.unique(episodes[unseen])) < 2:
        return replace(holdout_set, trained_on=True)
    # Short categorical episodes cannot be recognised by their content, but their ids may still match.
    suspect = any(
        dataset.path != evaluated.path and seen_in(evaluated.index.filter(unseen), dataset.index.filter(trained))
        for dataset, trained in opened
    )
    if is_biased(evaluated, unseen, overlaps):
        doubts.append(BIASED_SAMPLE)
    return replace(
        holdout_set,
        chosen=unseen,
        left_out=len(np.unique(episodes[seen])),
        trained_on=suspect,
        doubts=tuple(dict.fromkeys([*holdout_set.doubts, *doubts])),
    )


class _TrainingDataFinder:
    """Finds a dataset that has a training set's episodes, and a mask of its rows that may have been trained on."""

    def __init__(self, evaluated: Dataset, memory: int) -> None:
        self._evaluated, self._memory = evaluated, memory
        self._earlier_versions: dict[str, dict[str, Dataset]] = {}

    def find(self, training_set: TrainingSet) -> tuple[Dataset, Array] | None:
        """None if the data is gone, and a leak cannot be ruled out."""
        evaluated = self._evaluated
        holdout = None if isinstance(training_set.holdout, str) else as_holdout(training_set.holdout)
        if (dataset := _open_unchanged(training_set)) is not None:
            if training_set.mixed_into is not None:
                return dataset, self._mixed_rows(dataset, training_set.mixed_into)
            return dataset, split_holdout(dataset, holdout if _has_same_ids(dataset, training_set) else None)[0]
        if evaluated.fingerprint == training_set.fingerprint:
            # The same content may have other ids, and so another holdout.
            return evaluated, np.ones(len(evaluated.index), bool)
        if (appended := self._in_later_version(training_set)) is not None:
            later, earlier = appended
            return later, np.pad(split_holdout(earlier, holdout)[0], (0, len(later.index) - len(earlier.index)))
        if training_set.mixed_into is not None and training_set.mixed_into.fingerprint == evaluated.fingerprint:
            # Whatever was mixed in, this dataset's holdout was kept out of it.
            return self.find(training_set.mixed_into)
        return None

    def _mixed_rows(self, mixed: Dataset, own: TrainingSet) -> Array:
        dataset = _open_unchanged(own)
        if dataset is None and (appended := self._in_later_version(own)) is not None:
            later, earlier = appended
            held_out = ~split_holdout(earlier, as_holdout(own.holdout))[0]
            held_out = np.pad(held_out, (0, len(later.index) - len(earlier.index)))
            return trainable_rows(mixed, later, held_out, self._memory)
        if dataset is None or not _has_same_ids(dataset, own):
            return np.ones(len(mixed.index), bool)
        return trainable_rows(mixed, dataset, ~split_holdout(dataset, as_holdout(own.holdout))[0], self._memory)

    def _in_later_version(self, training_set: TrainingSet) -> tuple[Dataset, Dataset] | None:
        """A version that was made by appending to the deleted one, and a view of it with only that one's index."""
        candidates = [self._evaluated]
        with suppress(InputError):
            candidates.append(open_dataset(training_set.dataset.partition("@")[0]))
        for later in candidates:
            if later.reference not in self._earlier_versions:
                views = _before_each_append(later)
                self._earlier_versions[later.reference] = {ids_digest(view): view for view in views}
            if (earlier := self._earlier_versions[later.reference].get(training_set.episode_ids or "")) is not None:
                return later, earlier
        return None


def _open_unchanged(training_set: TrainingSet) -> Dataset | None:
    try:
        dataset = open_pinned(training_set.dataset, training_set.fingerprint)
    except InputError:
        return None
    return dataset if dataset.fingerprint == training_set.fingerprint else None


def _has_same_ids(dataset: Dataset, training_set: TrainingSet) -> bool:
    return dataset.reference == training_set.dataset or ids_digest(dataset) == training_set.episode_ids


def _before_each_append(dataset: Dataset) -> Iterator[Dataset]:
    """Views whose index is that of an earlier version. Each append adds a file to the index."""
    rows = 0
    for name in list(dataset.manifest.index_files())[:-1]:
        with open_parquet(dataset.path / name) as parquet:
            rows += parquet.metadata.num_rows
        view = copy.copy(dataset)
        view.index = dataset.index.slice(0, rows)
        yield view


def _seen_by_content(evaluated: Dataset, earlier: Dataset, trained: Array, policy: Policy, memory: int) -> Array:
    """A mask of the rows of `evaluated` whose steps repeat those of the `trained` rows of `earlier`."""
    # Both are read in one pair of spaces, so that equal steps have equal hashes.
    policy = widened_for(widened_for(policy, earlier.spaces), evaluated.spaces)

    def logs_by_module(dataset: Dataset) -> dict[str, LoggedEpisodes]:
        agents = pc.unique(dataset.index["agent"]).to_pylist()
        all_rows = np.ones(len(dataset.index), bool)
        logs = {}
        for name, indices in policy.mapping.to_modules(agents).items():
            module_agents = [agents[index] for index in indices]
            logs[name] = LoggedEpisodes(policy.modules[name], dataset, module_agents, all_rows, 1, memory)
        return logs

    seen = np.zeros(len(evaluated.index), bool)
    earlier_logs = logs_by_module(earlier)
    for name, log in logs_by_module(evaluated).items():
        if (earlier_log := earlier_logs.get(name)) is not None:
            trained_steps = np.repeat(trained[earlier_log.chosen], earlier_log.lengths)
            repeated = repeated_steps(log.step_hashes(), earlier_log.step_hashes(), trained_steps)
            seen[log.chosen] = repeated_trajectories(repeated, log.lengths)
    return seen
