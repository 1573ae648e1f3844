"""Mends stored versions with the files of a fresh import of the same source."""

from collections.abc import Mapping
from contextlib import suppress

from offline_rl.errors import InputError, warn
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.catalogue import version_folders
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.verification import checksums, damaged_files


def repair_from(fresh: Dataset, name: str, identity: str) -> set[int]:
    """Returns the versions with this identity that are still damaged."""
    spare = {checksum: fresh.path / path for path, checksum in checksums(fresh).items()}
    same, whole, was_damaged = version_folders(name, identity), set(), False
    for version, folder in same.items():
        with suppress(InputError):
            damaged = damaged_files(dataset := Dataset(folder, name=name, version=version))
            was_damaged |= bool(damaged)
            if _mended(dataset, damaged, spare):
                whole.add(version)
    # A version that was appended to a damaged one shares its files.
    for version, folder in version_folders(name).items() if was_damaged else ():
        with suppress(InputError):
            if version not in same:
                _mended(dataset := Dataset(folder, name=name, version=version), damaged_files(dataset), spare)
    return same.keys() - whole


def _mended(dataset: Dataset, damaged: Mapping[str, str], spare: Mapping[str, AnyPath]) -> bool:
    expected = checksums(dataset)
    mendable = [path for path in damaged if expected[path] in spare]
    for path in mendable:
        (dataset.path / path).parent.mkdir(exist_ok=True)
        write_atomically(dataset.path / path, spare[expected[path]].read_bytes())
    if mendable:
        warn(f"{dataset.reference} had {len(damaged):,} damaged files, and this import repaired {len(mendable):,}.")
    return len(mendable) == len(damaged)
