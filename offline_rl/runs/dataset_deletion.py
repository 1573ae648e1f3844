"""Deletes and prunes dataset versions. It lies here, since it must know which runs need them."""

import uuid
from contextlib import closing
from typing import NamedTuple

from offline_rl.cures import cure
from offline_rl.errors import InputError, warn
from offline_rl.registry.cleanup import ScratchFolder, clear_leftovers
from offline_rl.registry.datasets import NAME_AND_VERSION
from offline_rl.registry.dependents import dependents_of_version
from offline_rl.registry.usage_locks import is_in_use
from offline_rl.registry.version_queries import list_datasets, remove_versions
from offline_rl.runs.registration import register_stored_runs
from offline_rl.storage.dataset import Dataset


class Pruned(NamedTuple):
    deleted: list[str]
    spared: dict[str, str]
    """The old versions that stay, each with what needs it."""


def delete_dataset(dataset: Dataset | str, *, all_versions: bool = False) -> list[str]:
    """Deletes `NAME@3`, or `NAME` if it has one version or `all_versions` is set. Returns what was deleted."""
    reference = dataset.reference if isinstance(dataset, Dataset) else str(dataset)
    match = NAME_AND_VERSION.fullmatch(reference)
    if match is None or (all_versions and match[2]):
        raise InputError(
            f"Only a registered dataset can be deleted: give NAME@VERSION, or NAME with {cure(all_versions=True)}."
        )
    name = match[1]
    clear_leftovers()
    register_stored_runs()
    with closing(ScratchFolder(f"deleting-{uuid.uuid4().hex[:12]}")) as scratch:
        removed = remove_versions(name, None if match[2] is None else int(match[2]), all_versions)
        scratch.schedule_removal("deleted", list(removed.values()))
    deleted = [f"{name}@{version}" for version in removed]
    for version in deleted:
        if dependents := dependents_of_version(version):
            warn(
                f"These need {version} to resume, or to be judged: {dependents}. "
                "Importing the same data again serves them too."
            )
    return deleted


def prune_dataset(name: str, *, keep: int = 1, force: bool = False, dry_run: bool = False) -> Pruned:
    """Deletes all but the newest `keep` versions of a name.

    A version that a run or a promoted policy needs is spared, unless `force` is set. With `dry_run`, nothing is
    deleted, and the result says what would be.
    """
    if keep < 1:
        raise InputError(f"{cure(keep=...)} must be at least 1. To remove every version, delete the dataset.")
    register_stored_runs()
    pruned = Pruned([], {})
    for version in list_datasets(name=name)[:-keep]:
        reference = f"{name}@{version['version']}"
        if is_in_use(name, version["version"]):
            pruned.spared[reference] = "a run that is training"
        elif not force and (dependents := dependents_of_version(reference)):
            pruned.spared[reference] = str(dependents)
        else:
            pruned.deleted.extend([reference] if dry_run else delete_dataset(reference))
    return pruned
