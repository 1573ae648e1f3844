"""Refuses a table in which a column without a role looks as if it marked the episodes or the units."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.spaces import Array
from offline_rl.episodes.table_naming import column_key
from offline_rl.errors import InputError

_EPISODE_WORDS = (
    "session|run|trial|rollout|game|match|trip|journey|visit|stay|conversation|dialog(ue)?|demo|seq(uence)?"
)
_LIKE_AN_EPISODE = re.compile(rf"(.*[_.-])?({_EPISODE_WORDS})([_.-]?(id|no|nr|num|number|idx|index|key|uuid|name))?")
_LIKE_AN_ID = re.compile(r"(.*[_.-])?(id|uuid)|user|customer|patient|subject")
_FEWEST_ROWS_PER_UNIT, _SMOOTHER = 5, 0.5


def _codes(column: pa.Array) -> Array | None:
    if pa.types.is_nested(column.type) or column.null_count:
        return None
    return np.asarray(pc.dictionary_encode(column).indices)


def refuse_episode_column(unused: Mapping[str, pa.Array]) -> None:
    """For rows that would each be an episode: a column named like an episode's, or an id that comes in runs."""
    for name, column in unused.items():
        by_name, is_id = (pattern.fullmatch(column_key(name)) for pattern in (_LIKE_AN_EPISODE, _LIKE_AN_ID))
        if not (by_name or is_id) or (codes := _codes(column)) is None:
            continue
        values, runs = codes.max() + 1, np.count_nonzero(np.diff(codes)) + 1
        if 1 < values < len(codes) and (by_name or runs == values <= len(codes) / 2):
            raise InputError(
                f"No column is named as the episode, but rows share their {name!r}. If those follow each other, pass "
                f"--column episode={name}. If every row is a separate decision, pass --episode-every row."
            )


def refuse_group_column(unused: Mapping[str, pa.Array], observations: Array, times: Array | None) -> None:
    """For rows that would be one stream: a column whose values take turns, each with observations of its own."""
    order = np.arange(len(observations)) if times is None else np.argsort(times, kind="stable")
    observations = observations[order]
    for name, column in unused.items():
        if (codes := _codes(column)) is None or not 1 < codes.max() + 1 <= len(codes) / _FEWEST_ROWS_PER_UNIT:
            continue
        codes = codes[order]
        if np.mean(np.diff(codes) != 0) < 1 / 3:
            continue
        by_unit = np.argsort(codes, kind="stable")
        same = np.diff(codes[by_unit]) == 0
        within, across = np.abs(np.diff(observations[by_unit], axis=0))[same], np.abs(np.diff(observations, axis=0))
        moving = across.sum(axis=0) > 0
        if moving.any() and np.mean(within.mean(axis=0)[moving] < _SMOOTHER * across.mean(axis=0)[moving]) >= 0.5:
            raise InputError(
                f"The rows take turns between the values of {name!r}, and each has observations of its own. If those "
                f"are separate units, pass --column group={name}. If not, pass --column group= to say so."
            )
