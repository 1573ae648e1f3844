"""What a policy and the runs that it started from were trained on, which must not count towards its verdict."""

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
from offline_rl.fs.paths import locate
from offline_rl.policy.policy import Policy
from offline_rl.registry.datasets import open_pinned
from offline_rl.runs.run import Run
from offline_rl.runs.run_record import RunRecord, TrainingSet
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes

_SEEN_SHARE = 0.1
"""An episode with more of its steps among the training data is left out."""


def ancestors_of(job: Mapping[str, Any], visited: frozenset[str] = frozenset()) -> list[TrainingSet]:
    """The training sets of the runs that a resolved job starts from, and of theirs."""
    found: list[TrainingSet] = []
    for init in {job["init"], *(module["init"] for module in job["modules"].values())} - {None, *visited}:
        # It may name a run's policy, best weights or checkpoint.
        folder = locate(init).resolve()
        if run := next((Run(path) for path in (folder, folder.parent, folder.parent.parent) if Run.is_at(path)), None):
            found += [each for each in training_sets(run.record, visited | {init}) if each not in found]
        elif job["evaluation"]["holdout"] is not None:
            warn(f"{init} is not in a run's folder, so what it was trained on cannot be kept out of the verdict.")
    return found


def training_sets(record: RunRecord, visited: frozenset[str] = frozenset()) -> list[TrainingSet]:
    job = record.job
    direct = TrainingSet(
        dataset=job["dataset"],
        fingerprint=job["fingerprint"],
        holdout=job["evaluation"]["holdout"],
        episode_ids=record.episode_ids,
    )
    return [direct, *(ancestors_of(job, visited) if record.ancestors is None else record.ancestors)]


def without_trained(evidence: HoldoutSet, policy: Policy, sets: Sequence[TrainingSet], memory: int) -> HoldoutSet:
    """If that would leave nothing to judge by, all episodes stay, and are marked as trained on."""
    judged, seen = evidence.dataset, np.zeros(len(evidence.chosen), bool)
    opened = list(_opened(sets, judged))
    for dataset, trained in opened:
        if dataset.path == judged.path:
            seen |= trained | copied_episodes(codes(judged.index["digest"]), judged.index["length"].to_numpy(), trained)
        else:
            seen |= _by_content(judged, dataset, trained, policy, memory)
    episodes = codes(judged.index["episode_id"])
    seen = (np.bincount(episodes, seen) > 0)[episodes] & evidence.chosen
    rest = evidence.chosen & ~seen
    if seen.any() and len(np.unique(episodes[rest])) < 2:
        return replace(evidence, trained_on=True)
    # Short episodes of categories cannot be told by their content, but their ids may give them away.
    suspect = any(
        dataset.path != judged.path and seen_in(judged.index.filter(rest), dataset.index.filter(trained))
        for dataset, trained in opened
    )
    return replace(evidence, chosen=rest, left_out=len(np.unique(episodes[seen])), trained_on=suspect)


def _opened(sets: Sequence[TrainingSet], judged: Dataset) -> Iterator[tuple[Dataset, Array]]:
    """Each dataset, with a flag for the rows of its index that were trained on."""
    for each in sets:
        try:
            dataset = open_pinned(each.dataset, each.fingerprint)
        except InputError:
            dataset = None
        holdout = None if isinstance(each.holdout, str) else as_holdout(each.holdout)
        if dataset is not None and dataset.fingerprint == each.fingerprint:
            same_ids = dataset.reference == each.dataset or ids_digest(dataset) == each.episode_ids
            yield dataset, split_holdout(dataset, holdout if same_ids else None)[0]
        elif judged.fingerprint == each.fingerprint:
            # The same content may have other ids, and so another holdout.
            yield judged, np.ones(len(judged.index), bool)
        else:
            warn(f"The training data {each.dataset} is gone, so it could not be looked for in {judged.reference}.")


def _by_content(judged: Dataset, earlier: Dataset, trained: Array, policy: Policy, memory: int) -> Array:
    def logs(dataset: Dataset) -> dict[str, LoggedEpisodes]:
        agents, every = pc.unique(dataset.index["agent"]).to_pylist(), np.ones(len(dataset.index), bool)
        return {
            name: LoggedEpisodes(policy.modules[name], dataset, [agents[at] for at in places], every, 1, memory)
            for name, places in policy.mapping.to_modules(agents).items()
        }

    seen, earlier_logs = np.zeros(len(judged.index), bool), logs(earlier)
    for name, log in logs(judged).items():
        if (other := earlier_logs.get(name)) is not None:
            flags = np.repeat(trained[other.chosen], other.lengths)
            steps = repeated_steps(log.step_hashes(), other.step_hashes(), flags)
            counts = np.add.reduceat(steps, np.cumsum(log.lengths) - log.lengths, dtype=int)
            seen[log.chosen] = counts > _SEEN_SHARE * log.lengths
    return seen
