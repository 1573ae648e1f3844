"""Refuses a table in which a column without a role looks like the episode or the group column."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError

_EPISODE_WORDS = (
    "session|run|trial|rollout|game|match|trip|journey|visit|stay|conversation|dialog(ue)?|demo|seq(uence)?"
)
_LIKE_AN_EPISODE = re.compile(rf"(.*[_.-])?({_EPISODE_WORDS})([_.-]?(id|no|nr|num|number|idx|index|key|uuid|name))?")
_LIKE_AN_ID = re.compile(r"(.*[_.-])?(id|uuid)|user|customer|patient|subject")
_MIN_ROWS_PER_GROUP = 5
_SMOOTHNESS_RATIO = 0.5
"""Within a real group, observations change by less than this fraction of their change from row to row."""


def _codes(column: pa.Array) -> Array | None:
    if pa.types.is_nested(column.type) or column.null_count:
        return None
    return np.asarray(pc.dictionary_encode(column).indices)


def refuse_episode_column(unused: Mapping[str, pa.Array]) -> None:
    """Before each row becomes an episode, refuses a column named like an episode's, or an id that comes in runs."""
    for name, column in unused.items():
        is_episode_name, is_id = (pattern.fullmatch(column_key(name)) for pattern in (_LIKE_AN_EPISODE, _LIKE_AN_ID))
        if not (is_episode_name or is_id) or (codes := _codes(column)) is None:
            continue
        distinct = codes.max() + 1
        runs = np.count_nonzero(np.diff(codes)) + 1
        if 1 < distinct < len(codes) and (is_episode_name or runs == distinct <= len(codes) / 2):
            raise InputError(
                f"No column is named as the episode, but rows share their {name!r}. If those follow each other, pass "
                f"{column_cure(episode=name)}. If every row is a separate decision, pass {cure(episode_every='row')}."
            )


def refuse_group_column(unused: Mapping[str, pa.Array], observations: Array, times: Array | None) -> None:
    """Before the rows become one sequence, refuses a column whose values alternate, each with its own observations."""
    order = np.arange(len(observations)) if times is None else np.argsort(times, kind="stable")
    observations = observations[order]
    for name, column in unused.items():
        codes = _codes(column)
        if codes is None or not 1 < codes.max() + 1 <= len(codes) / _MIN_ROWS_PER_GROUP:
            continue
        codes = codes[order]
        if np.mean(np.diff(codes) != 0) < 1 / 3:
            continue
        by_group = np.argsort(codes, kind="stable")
        same_group = np.diff(codes[by_group]) == 0
        within = np.abs(np.diff(observations[by_group], axis=0))[same_group]
        across = np.abs(np.diff(observations, axis=0))
        moving = across.sum(axis=0) > 0
        if not moving.any():
            continue
        is_smoother = within.mean(axis=0)[moving] < _SMOOTHNESS_RATIO * across.mean(axis=0)[moving]
        if np.mean(is_smoother) >= 0.5:
            raise InputError(
                f"The rows take turns between the values of {name!r}, and each has observations of its own. If those "
                f"are separate units, pass {column_cure(group=name)}. If not, pass {column_cure(group=[])} to say so."
            )
