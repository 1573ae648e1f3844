"""Opens, checks and deletes datasets by name."""

import re
import uuid
from contextlib import closing
from pathlib import Path
from typing import Any

from offline_rl.allow_lists import Restrictions
from offline_rl.cures import cure
from offline_rl.distributed.engine import Engine
from offline_rl.errors import InputError, NotFound, warn
from offline_rl.formatting import listing
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.cleanup import ScratchFolder, clear_leftovers
from offline_rl.registry.usage_locks import runs_that_used
from offline_rl.registry.version_queries import NAME, find_by_fingerprint, find_version, remove_versions
from offline_rl.storage import verification
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.manifest import MANIFEST

Reference = Dataset | AnyPath | str
_NAME_AND_VERSION = re.compile(rf"({NAME.pattern})(?:@(\d{{1,9}}))?")


def open_dataset(dataset: Reference) -> Dataset:
    """Opens `NAME` (its newest version), `NAME@3`, or the path or URI of a version's folder."""
    if isinstance(dataset, Dataset):
        return dataset
    match = _NAME_AND_VERSION.fullmatch(dataset) if isinstance(dataset, str) else None
    if match is None:
        return Dataset(dataset)
    try:
        version, folder = find_version(match[1], None if match[2] is None else int(match[2]))
    except InputError:
        if Restrictions.in_force() is None and (Path(match[0]) / MANIFEST).is_file():
            return Dataset(dataset)
        raise
    return Dataset(folder, name=match[1], version=version)


def open_pinned(reference: str, fingerprint: str | None) -> Dataset:
    """Opens a run's dataset. If that version was deleted, falls back to one with the same name and fingerprint."""
    try:
        return open_dataset(reference)
    except NotFound:
        name = reference.partition("@")[0]
        if fingerprint is None or (version := find_by_fingerprint(name, fingerprint)) is None:
            raise
        return open_dataset(f"{name}@{version}")


def parent_record(dataset: Dataset) -> dict[str, Any]:
    return {"dataset": dataset.reference, "fingerprint": dataset.fingerprint}


def check_dataset(dataset: Reference, *, engine: Engine = "auto") -> list[str]:
    """Runs the checks on the stored content again, and returns their warnings after those of the import."""
    return verification.check(open_dataset(dataset), engine)


def verify_dataset(dataset: Reference) -> int:
    """Compares every file with its checksum, and returns how many there are. Damage is an InputError."""
    return verification.verify(open_dataset(dataset))


def delete_dataset(dataset: Dataset | str, *, all_versions: bool = False) -> list[str]:
    """Deletes `NAME@3`, or `NAME` if it has one version or `all_versions` is set. Returns what was deleted."""
    reference = dataset.reference if isinstance(dataset, Dataset) else str(dataset)
    match = _NAME_AND_VERSION.fullmatch(reference)
    if match is None or (all_versions and match[2]):
        raise InputError(
            f"Only a registered dataset can be deleted: give NAME@VERSION, or NAME with {cure(all_versions=True)}."
        )
    name = match[1]
    clear_leftovers()
    with closing(ScratchFolder(f"deleting-{uuid.uuid4().hex[:12]}")) as scratch:
        removed = remove_versions(name, None if match[2] is None else int(match[2]), all_versions)
        scratch.schedule_removal("deleted", list(removed.values()))
    for version in removed:
        if runs := runs_that_used(name, version):
            warn(
                f"These runs need {name}@{version} to resume, or to be judged by their holdout: {listing(runs)}. "
                "Importing the same data again serves them too."
            )
    return [f"{name}@{version}" for version in removed]
