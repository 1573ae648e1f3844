"""Data quality checks. Findings are gathered file by file, and combined into one warning per problem."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Box
from pydantic import BaseModel

from offline_rl.cures import cure
from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.sentinel_values import MIN_PLACEHOLDER_MAGNITUDE, PlaceholderCounter, placeholder_mask
from offline_rl.episodes.spaces import AgentSpaces, Array, categories, leaves
from offline_rl.episodes.validation import Locate, mask_positions
from offline_rl.formatting import listing
from offline_rl.storage.index import repeated_episodes
from offline_rl.storage.warning_counts import WarningCounts

_MAX_INSPECTED_ELEMENTS = 1024
_JUMP_FACTOR = 25
_USUAL_QUANTILE = 0.9
_MAX_SAMPLED_ROWS = 50_000
_MIN_TIME_LIMIT = 10
_MAX_WRAP_STEP = 0.5
"""In radians, how far an angle may move in the step at which it wraps around."""


class QualityFindings(BaseModel):
    warning_counts: WarningCounts = WarningCounts()
    seen_choices: list[int]
    """The positions, as in an action mask, of the discrete choices that occur."""
    ranges: dict[str, tuple[list[float], list[float]]] = {}
    """For each observation leaf, the minimum and maximum of each element."""


def inspect_block(block: EpisodeBlock, locate: Locate) -> QualityFindings:
    has_action = block.columns["env_step"].present
    choice_counts = np.bincount(mask_positions(block)[has_action].ravel())
    findings = QualityFindings(seen_choices=np.flatnonzero(choice_counts).tolist())
    for name, leaf in leaves(block.spaces.action, "action").items():
        if isinstance(leaf, Box):
            _find_out_of_bounds(block, name, leaf, locate, findings.warning_counts)
    jumps = np.zeros(block.rows, bool)
    for name in leaves(block.spaces.observation, "obs"):
        values = block.columns[name].values.reshape(block.rows, -1)
        if values.shape[1] <= _MAX_INSPECTED_ELEMENTS:
            observed = values if block.observed.all() else values[block.observed]
            findings.ranges[name] = (observed.min(axis=0).tolist(), observed.max(axis=0).tolist())
            if values.dtype.kind == "f":
                counter = PlaceholderCounter()
                if np.abs(findings.ranges[name]).max() >= MIN_PLACEHOLDER_MAGNITUDE:
                    counter.add(observed, column_name=str, locate=str)
                jumps |= _find_jumps(values, block.observed & (block.step > 0), counter)
    findings.warning_counts.add_rows(
        f"Steps to which the observation jumps over {_JUMP_FACTOR} times its usual change, with no end flag: {{}}. "
        "That looks like a missed reset: if so, mark the episodes' ends in the source.",
        jumps,
        locate,
    )
    return findings


def _find_out_of_bounds(
    block: EpisodeBlock, name: str, leaf: Box, locate: Locate, warning_counts: WarningCounts
) -> None:
    values, present = block.columns[name].values, block.columns[name].present
    warning_counts.add_rows(
        f"Steps whose {name} is out of bounds: {{}}. Training clips them; "
        f"{cure(clip_actions=True)} stores them clipped.",
        ((values < leaf.low) | (values > leaf.high)).reshape(block.rows, -1).any(axis=1) & present,
        lambda row: f"{name} is {values[row].tolist()} at {locate(row)}",
    )


def _find_jumps(values: Array, has_predecessor: Array, counter: PlaceholderCounter) -> Array:
    """Mask of the rows where an element changes by far more than usual, and by over half of its range."""
    changes = np.abs(np.diff(values, axis=0, prepend=values[:1]))
    # An angle that wraps around has hardly moved.
    wraps = np.abs(changes - 2 * np.pi) < _MAX_WRAP_STEP
    if wraps.any():
        changes[wraps & (np.ptp(values, axis=0) < 2 * np.pi + _MAX_WRAP_STEP)] = 0
    if placeholders := counter.placeholders():
        # A step to or from a placeholder is not a reset, and must not widen the range that jumps are compared with.
        is_placeholder = placeholder_mask(values, placeholders)
        changes[is_placeholder | np.roll(is_placeholder, 1, axis=0)] = 0
        values = np.where(is_placeholder, counter.low, values).astype(values.dtype)
    rows = np.flatnonzero(has_predecessor)
    if len(rows) < 4:
        return np.zeros_like(has_predecessor)
    sampled = rows[:: len(rows) // _MAX_SAMPLED_ROWS + 1]
    usual_change = np.quantile(changes[sampled], _USUAL_QUANTILE, axis=0, method="lower")
    half_range = np.ptp(values[sampled], axis=0) / 2
    threshold = np.where(usual_change > 0, np.maximum(_JUMP_FACTOR * usual_change, half_range), np.inf)
    jumps: Array = (changes > threshold.astype(values.dtype)).any(axis=1) & has_predecessor
    return jumps


def all_warnings(
    spaces: Sequence[dict[str, Any]], file_findings: Sequence[tuple[int, QualityFindings]], index: pa.Table
) -> list[str]:
    """The warnings for a whole dataset. `file_findings` holds each file's index into `spaces`, and its findings."""
    warnings = []
    for spaces_index, pair in enumerate(spaces):
        matching = [findings for file_spaces, findings in file_findings if file_spaces == spaces_index]
        warnings += _content_warnings(AgentSpaces.from_json(pair), matching)
    return warnings + _index_warnings(index)


def _content_warnings(spaces: AgentSpaces, file_findings: Sequence[QualityFindings]) -> list[str]:
    """The warnings for the files that have these spaces."""
    warnings = WarningCounts.combine(findings.warning_counts for findings in file_findings).warnings()
    seen_choices = {position for findings in file_findings for position in findings.seen_choices}
    naming = spaces.naming
    offset = 0
    for name, leaf in leaves(spaces.action, "action").items():
        if isinstance(leaf, Box):
            continue
        counts, starts = (array.tolist() for array in categories(leaf))
        for element, (count, start) in enumerate(zip(counts, starts, strict=True)):
            unseen = [
                naming.value_name(name, start + choice)
                for choice in range(count)
                if offset + choice not in seen_choices
            ]
            if unseen:
                element_name = naming.element_name(name, element, len(counts))
                warnings.append(
                    f"These values of {element_name} never occur, so no policy can learn about them: {listing(unseen)}."
                )
            offset += count
    constant = []
    for name in file_findings[0].ranges:
        ranges = np.array([findings.ranges[name] for findings in file_findings])
        is_constant = ranges[:, 0].min(axis=0) == ranges[:, 1].max(axis=0)
        constant += [
            naming.element_name(name, int(element), len(is_constant)) for element in np.flatnonzero(is_constant)
        ]
    if constant:
        warnings.append(f"These observation columns are constant, so they tell a policy nothing: {listing(constant)}.")
    return warnings


def likely_time_limit(lengths: Array, terminated: Array) -> int | None:
    """The longest episode length, if so many terminals fall on it that they look like time limits."""
    longest = int(lengths.max())
    at_limit = int((terminated & (lengths == longest)).sum())
    terminals = int(terminated.sum())
    many_at_limit = at_limit == terminals > 1 or at_limit >= max(5, terminals / 20)
    return longest if many_at_limit and longest >= _MIN_TIME_LIMIT else None


def _index_warnings(index: pa.Table) -> list[str]:
    warnings = []
    lengths = index["length"].to_numpy()
    terminated = pc.equal(index["end"], "terminated").to_numpy()
    if (longest := likely_time_limit(lengths, terminated)) is not None:
        at_limit = int((terminated & (lengths == longest)).sum())
        terminals = int(terminated.sum())
        warnings.append(
            f"{at_limit:,} of {terminals:,} terminals fall exactly on step {longest}, and no episode is longer. "
            f"These look like time limits: if they are, pass {cure(time_limit=int(longest))}."
        )
    if repeats := index["episode_id"].filter(repeated_episodes(index)).unique().to_pylist():
        warnings.append(
            f"{len(repeats):,} episodes repeat an earlier one exactly: {listing(repeats)}. "
            f"Filtering the dataset with {cure(unique=True)} leaves them out."
        )
    return warnings
