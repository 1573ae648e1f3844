"""What must agree for two robot datasets' numbers to mean the same: frame rate, motor names and quaternion order."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from offline_rl.errors import InputError
from offline_rl.sources.imported_files import Record
from offline_rl.storage.dataset import Dataset

_MEANINGS = {"format_version": "format_version (Isaac Lab's order of quaternions)"}


def robot_records(dataset: Dataset) -> list[Record]:
    """The records of the recordings that a dataset was imported from."""
    return [record for record in dataset.manifest.origin.get("files", []) if "conventions" in record]


def recorded_conventions(imported: Sequence[Record]) -> dict[str, Any]:
    return {name: value for record in imported for name, value in record.get("conventions", {}).items()}


def require_same_conventions(by_source: Mapping[str, Mapping[str, Any]], advice: str) -> None:
    for (first_name, first), (second_name, second) in combinations(by_source.items(), 2):
        for name in sorted(first.keys() & second.keys()):
            if first[name] != second[name]:
                raise InputError(
                    f"The {_MEANINGS.get(name, name)} of {second_name} is {second[name]}, but that of {first_name} is "
                    f"{first[name]}. {advice}"
                )


def require_compatible_datasets(datasets: Sequence[Dataset]) -> None:
    require_same_conventions(
        {dataset.reference: recorded_conventions(robot_records(dataset)) for dataset in datasets},
        "Their numbers do not mean the same, so convert one of the recordings and import it again, or use them apart.",
    )
