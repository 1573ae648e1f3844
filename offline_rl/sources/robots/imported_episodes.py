"""Remembers which episodes a dataset holds, so that an append takes only those of a recording that it lacks."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import groupby

from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.sources.imported_files import Record
from offline_rl.sources.robots.conventions import recorded_conventions, require_same_conventions
from offline_rl.sources.robots.recording import Recording

_DIGEST_LENGTH = 16
"""The manifest has a digest for each episode, so they are short."""


def new_episodes(
    recording: Recording, digests: Sequence[str], split: str | None, imported: Sequence[Record], source: str
) -> tuple[list[int], list[Record]]:
    """Returns the positions of the entries that are new, and a record for each dataset that has any."""
    require_same_conventions(
        {"the dataset": recorded_conventions(imported), source: recording.conventions},
        f"Import it under a name of its own, without {cure(append=...)}.",
    )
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
            raise _changed_error(place)
        # An id has its file's name in front only when several files are imported together.
        ids = {position: recording.entries[position].id.rpartition(":")[2] for position in members}
        by_id = {name: digests[position][:_DIGEST_LENGTH] for position, name in ids.items()}
        stored_ids = _stored_ids(by_id, place, [*earlier, *records])
        if new := [position for position in members[stored:] if ids[position] not in stored_ids]:
            positions += new
            # With the fields of a table's record, since a later append may be of files.
            as_file = {"name": place.rpartition("/")[2], "place": place, "folders": "", "bytes": 0}
            content = {"sha256": prefixes[-1], "episodes": len(members), "split": split}
            new_digests = {ids[position]: by_id[ids[position]] for position in new}
            records.append(as_file | content | {"digests": new_digests, "conventions": dict(recording.conventions)})
    return positions, records


def _stored_ids(digests: Mapping[str, str], place: str, records: Sequence[Record]) -> set[str]:
    """The ids that any split of this recording, or of a copy of it, has already given."""
    stored: set[str] = set()
    for record in records:
        earlier = record.get("digests", {})
        shared = digests.keys() & earlier.keys()
        if all(digests[name] == earlier[name] for name in shared):
            stored |= shared
        elif record["place"] == place:
            raise _changed_error(place)
    return stored


def _changed_error(place: str) -> InputError:
    return InputError(
        f"The episodes of {place} have changed since they were imported, so appending could repeat some. "
        f"Import everything again without {cure(append=...)}."
    )
