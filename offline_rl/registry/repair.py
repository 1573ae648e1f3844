"""Repairs damaged versions with the files of a fresh import of the same source."""

from collections.abc import Mapping
from contextlib import suppress

from offline_rl.errors import InputError, warn
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.version_queries import version_folders
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.verification import checksums, damaged_files


def repair_from(fresh: Dataset, name: str, identity: str) -> set[int]:
    """Repairs the versions of `name` from `fresh`. Returns those with this identity that are still damaged."""
    replacements = {checksum: fresh.path / path for path, checksum in checksums(fresh).items()}
    same_identity = version_folders(name, identity)
    intact = set()
    was_damaged = False
    for version, folder in same_identity.items():
        with suppress(InputError):
            dataset = Dataset(folder, name=name, version=version)
            damaged = damaged_files(dataset)
            was_damaged |= bool(damaged)
            if _repair_files(dataset, damaged, replacements):
                intact.add(version)
    if was_damaged:
        # A version that was appended to a damaged one shares its files.
        for version, folder in version_folders(name).items():
            if version not in same_identity:
                with suppress(InputError):
                    dataset = Dataset(folder, name=name, version=version)
                    _repair_files(dataset, damaged_files(dataset), replacements)
    return same_identity.keys() - intact


def _repair_files(dataset: Dataset, damaged: Mapping[str, str], replacements: Mapping[str, AnyPath]) -> bool:
    """Returns whether every damaged file was repaired. `replacements` maps checksums to intact files."""
    expected = checksums(dataset)
    repairable = [path for path in damaged if expected[path] in replacements]
    for path in repairable:
        (dataset.path / path).parent.mkdir(exist_ok=True)
        write_atomically(dataset.path / path, replacements[expected[path]].read_bytes())
    if repairable:
        warn(f"{dataset.reference} had {len(damaged):,} damaged files, and this import repaired {len(repairable):,}.")
    return len(repairable) == len(damaged)
