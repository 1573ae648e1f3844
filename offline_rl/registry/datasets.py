"""Opens and checks datasets by name."""

import re
from pathlib import Path
from typing import Any

from offline_rl.allow_lists import Restrictions
from offline_rl.distributed.engine import Engine
from offline_rl.errors import InputError, NotFound
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.version_queries import NAME, find_by_fingerprint, find_version
from offline_rl.storage import verification
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.manifest import MANIFEST

Reference = Dataset | AnyPath | str
NAME_AND_VERSION = re.compile(rf"({NAME.pattern})(?:@(\d{{1,9}}))?")


def open_dataset(dataset: Reference) -> Dataset:
    """Opens `NAME` (its newest version), `NAME@3`, or the path or URI of a version's folder."""
    if isinstance(dataset, Dataset):
        return dataset
    match = NAME_AND_VERSION.fullmatch(dataset) if isinstance(dataset, str) else None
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
