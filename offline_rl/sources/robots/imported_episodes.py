"""Remembers which episodes a dataset holds, so that appending a recording that has grown takes only its new ones."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.sources.imported_files import Record
from offline_rl.sources.robots.recording import Recording


def new_episodes(
    recording: Recording, digests: Sequence[str], split: str | None, imported: Sequence[Record], source: str
) -> tuple[list[int], list[Record]]:
    """Returns the positions of the entries that are new, and a record for each dataset that has any."""
    _require_same_conventions(recording.conventions, recorded_conventions(imported), source)
    earlier = [record for record in imported if "episodes" in record]
    positions: list[int] = []
    records: list[Record] = []
    for place, group in groupby(range(len(digests)), lambda position: recording.entries[position].place):
        members = list(group)
        digest = hashlib.sha256()
        prefixes = [""]
        for position in members:
            digest.update(digests[position].encode())
            prefixes.append(digest.hexdigest())
        known = {record["sha256"] for record in (*earlier, *records)}
        stored = max((count for count, prefix in enumerate(prefixes) if prefix in known), default=0)
        if not stored and any((record["place"], record["split"]) == (place, split) for record in earlier):
            raise InputError(
                f"The episodes of {place} have changed since they were imported, so appending could repeat some. "
                f"Import everything again without {cure(append=...)}."
            )
        if stored < len(members):
            positions += members[stored:]
            # With the fields of a table's record, since a later append may be of files.
            as_file = {"name": place.rpartition("/")[2], "place": place, "folders": "", "bytes": 0}
            content = {"sha256": prefixes[-1], "episodes": len(members), "split": split}
            records.append(as_file | content | {"conventions": dict(recording.conventions)})
    return positions, records


def recorded_conventions(imported: Sequence[Record]) -> dict[str, Any]:
    return {name: value for record in imported for name, value in record.get("conventions", {}).items()}


def _require_same_conventions(new: Mapping[str, Any], stored: Mapping[str, Any], source: str) -> None:
    for name in sorted(new.keys() & stored.keys()):
        if new[name] != stored[name]:
            raise InputError(
                f"The {name} of {source} is {new[name]}, but the dataset's is {stored[name]}. "
                f"Import it under a name of its own, without {cure(append=...)}."
            )
