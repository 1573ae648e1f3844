"""Finds the training data of a policy and of its ancestor runs, and keeps it out of off-policy evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.off_policy.holdout import HoldoutSet, as_holdout, ids_digest, seen_in, split_holdout
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.training_overlap import copied_episodes, repeated_steps
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import stored_provenance
from offline_rl.policy.widening import widened_for
from offline_rl.registry.datasets import open_pinned
from offline_rl.runs.run import Run
from offline_rl.runs.run_record import RunRecord, TrainingSet
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes

_MAX_SEEN_SHARE = 0.1
"""An episode is left out if more than this share of its steps is in the training data."""


def ancestors_of(job: Mapping[str, Any], visited: frozenset[str] = frozenset()) -> list[TrainingSet]:
    """The training sets of the runs that a resolved job is initialised from, and of their ancestors."""
    ancestors: list[TrainingSet] = []
    for init in {job["init"], *(module["init"] for module in job["modules"].values())} - {None, *visited}:
        inherited = _training_sets_at(locate(init).resolve(), visited | {init})
        if inherited is not None:
            ancestors += [training_set for training_set in inherited if training_set not in ancestors]
        elif job["evaluation"]["holdout"] is not None:
            warn(f"{init} is not in a run's folder, so what it was trained on cannot be kept out of the verdict.")
    return ancestors


def _training_sets_at(folder: AnyPath, visited: frozenset[str]) -> list[TrainingSet] | None:
    """The folder is a promoted policy's, or a run's, or that of a run's policy, best weights or checkpoint."""
    provenance = stored_provenance(folder)
    if provenance is not None:
        return [TrainingSet(**training_set) for training_set in provenance["training_sets"]]
    run = next((Run(path) for path in (folder, folder.parent, folder.parent.parent) if Run.is_at(path)), None)
    return None if run is None else training_sets(run.record, visited)


def training_sets(record: RunRecord, visited: frozenset[str] = frozenset()) -> list[TrainingSet]:
    """The run's training set, followed by those of its ancestors."""
    job = record.job
    direct = TrainingSet(
        dataset=job["dataset"],
        fingerprint=job["fingerprint"],
        holdout=job["evaluation"]["holdout"],
        episode_ids=record.episode_ids,
    )
    return [direct, *(ancestors_of(job, visited) if record.ancestors is None else record.ancestors)]


def exclude_trained_episodes(
    holdout_set: HoldoutSet, policy: Policy, trained_sets: Sequence[TrainingSet], memory: int
) -> HoldoutSet:
    """Removes the episodes that were trained on. If fewer than two would remain, all stay, marked `trained_on`."""
    evaluated = holdout_set.dataset
    seen = np.zeros(len(holdout_set.chosen), bool)
    opened = list(_open_training_sets(trained_sets, evaluated))
    for dataset, trained in opened:
        if dataset.path == evaluated.path:
            digests, lengths = codes(evaluated.index["digest"]), evaluated.index["length"].to_numpy()
            seen |= trained | copied_episodes(digests, lengths, trained)
        else:
            seen |= _seen_by_content(evaluated, dataset, trained, policy, memory)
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
    return replace(holdout_set, chosen=unseen, left_out=len(np.unique(episodes[seen])), trained_on=suspect)


def _open_training_sets(trained_sets: Sequence[TrainingSet], evaluated: Dataset) -> Iterator[tuple[Dataset, Array]]:
    """Each dataset, with a mask of the rows of its index that were trained on."""
    for training_set in trained_sets:
        try:
            dataset = open_pinned(training_set.dataset, training_set.fingerprint)
        except InputError:
            dataset = None
        holdout = None if isinstance(training_set.holdout, str) else as_holdout(training_set.holdout)
        if dataset is not None and dataset.fingerprint == training_set.fingerprint:
            same_ids = dataset.reference == training_set.dataset or ids_digest(dataset) == training_set.episode_ids
            yield dataset, split_holdout(dataset, holdout if same_ids else None)[0]
        elif evaluated.fingerprint == training_set.fingerprint:
            # The same content may have other ids, and so another holdout.
            yield evaluated, np.ones(len(evaluated.index), bool)
        else:
            warn(
                f"The training data {training_set.dataset} is gone, "
                f"so it could not be looked for in {evaluated.reference}."
            )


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
            counts = np.add.reduceat(repeated, np.cumsum(log.lengths) - log.lengths, dtype=int)
            seen[log.chosen] = counts > _MAX_SEEN_SHARE * log.lengths
    return seen
