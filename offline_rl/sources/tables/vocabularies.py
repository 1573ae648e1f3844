"""Counts a column's categories, and chooses its vocabulary."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.source_table_naming import OTHER
from offline_rl.errors import InputError
from offline_rl.sources.size_limits import MAX_CATEGORIES

_MAX_COUNTED = 200_000
"""Beyond this many values the rarer half is forgotten, so that a column of unique ids need not fit in memory."""


def count_categories(counts: Counter[str], strings: pa.Array) -> None:
    values, occurrences = pc.value_counts(strings.drop_null()).flatten()
    counts.update(dict(zip(values.to_pylist(), occurrences.to_pylist(), strict=True)))
    if len(counts) > _MAX_COUNTED:
        for category, _ in counts.most_common()[_MAX_COUNTED // 2 :]:
            del counts[category]


def refuse_too_many(column: str, categories: Collection[str]) -> None:
    """For values that cannot share a category, such as actions."""
    if len(categories) > MAX_CATEGORIES:
        raise InputError(
            f"{column!r} holds text with more than {MAX_CATEGORIES:,} different values, which is the limit."
        )


def within_limit(column: str, counts: Mapping[str, int], stored: Sequence[str]) -> tuple[set[str], list[str]]:
    """The categories to keep, and warnings. Those `stored` already stay, and the most frequent others fill the room."""
    kept = set(stored) - {OTHER}
    new = sorted(counts.keys() - kept - {OTHER}, key=lambda category: (-counts[category], category))
    room = max(MAX_CATEGORIES - len(kept), 0)
    if len(new) <= room:
        return set(counts), []
    warning = f"{column!r} has over {MAX_CATEGORIES:,} different values, so the rarest new ones are stored as {OTHER}."
    return kept | {*new[:room], OTHER}, [warning]
