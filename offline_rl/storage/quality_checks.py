"""What is suspicious about a dataset: gathered file by file, and told once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Box
from pydantic import BaseModel

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.placeholders import SMALLEST_PLACEHOLDER, PlaceholderCounter, placeholder_mask
from offline_rl.episodes.spaces import AgentSpaces, Array, categories, leaves
from offline_rl.episodes.validation import Locate, mask_positions
from offline_rl.formatting import listing
from offline_rl.storage.index import repeated_episodes
from offline_rl.storage.warning_counts import WarningCounts

_WIDEST_INSPECTED = 1024
_JUMP_FACTOR, _USUAL_QUANTILE, _SAMPLED_ROWS = 25, 0.9, 50_000
_SHORTEST_TIME_LIMIT = 10


class QualityFindings(BaseModel):
    notes: WarningCounts = WarningCounts()
    chosen: list[int]
    """The positions, as in an action mask, of the discrete choices that occur."""
    ranges: dict[str, tuple[list[float], list[float]]] = {}
    """The least and greatest value of each element of the observation's leaves."""


def inspect(block: EpisodeBlock, locate: Locate) -> QualityFindings:
    acted = block.columns["env_step"].present
    findings = QualityFindings(chosen=np.flatnonzero(np.bincount(mask_positions(block)[acted].ravel())).tolist())
    for name, leaf in leaves(block.spaces.action, "action").items():
        if isinstance(leaf, Box):
            _find_out_of_bounds(block, name, leaf, locate, findings.notes)
    jumps = np.zeros(block.rows, bool)
    for name in leaves(block.spaces.observation, "obs"):
        values = block.columns[name].values.reshape(block.rows, -1)
        if values.shape[1] <= _WIDEST_INSPECTED:
            observed = values if block.observed.all() else values[block.observed]
            findings.ranges[name] = (observed.min(axis=0).tolist(), observed.max(axis=0).tolist())
            if values.dtype.kind == "f":
                tally = PlaceholderCounter()
                if np.abs(findings.ranges[name]).max() >= SMALLEST_PLACEHOLDER:
                    tally.add(observed, str, str)
                jumps |= _jumps(values, block.observed & (block.step > 0), tally)
    findings.notes.add_rows(
        f"Steps to which the observation jumps over {_JUMP_FACTOR} times its usual change, with no end flag: {{}}. "
        "That looks like a missed reset: if so, mark the episodes' ends in the source.",
        jumps,
        locate,
    )
    return findings


def _find_out_of_bounds(block: EpisodeBlock, name: str, leaf: Box, locate: Locate, notes: WarningCounts) -> None:
    values, present = block.columns[name].values, block.columns[name].present
    notes.add_rows(
        f"Steps whose {name} is out of bounds: {{}}. Training clips them; --clip-actions stores them clipped.",
        ((values < leaf.low) | (values > leaf.high)).reshape(block.rows, -1).any(axis=1) & present,
        lambda row: f"{name} is {values[row].tolist()} at {locate(row)}",
    )


def _jumps(values: Array, follows: Array, tally: PlaceholderCounter) -> Array:
    """The rows at which an element that usually moves a little moves by far more, and by much of its whole range."""
    changes = np.abs(np.diff(values, axis=0, prepend=values[:1]))
    if placeholders := tally.placeholders():
        # A step to or from a placeholder is no reset, and must not widen the range that real ones are judged by.
        unread = placeholder_mask(values, placeholders)
        changes[unread | np.roll(unread, 1, axis=0)] = 0
        values = np.where(unread, tally.low, values).astype(values.dtype)
    rows = np.flatnonzero(follows)
    if len(rows) < 4:
        return np.zeros_like(follows)
    sampled = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    usual = np.quantile(changes[sampled], _USUAL_QUANTILE, axis=0, method="lower")
    limit = np.where(usual > 0, np.maximum(_JUMP_FACTOR * usual, np.ptp(values[sampled], axis=0) / 2), np.inf)
    found: Array = (changes > limit.astype(values.dtype)).any(axis=1) & follows
    return found


def all_warnings(
    spaces: Sequence[dict[str, Any]], found: Sequence[tuple[int, QualityFindings]], index: pa.Table
) -> list[str]:
    """`found` holds each file's index into `spaces`, and its findings."""
    warnings = []
    for number, pair in enumerate(spaces):
        warnings += _content_warnings(AgentSpaces.from_json(pair), [own for at, own in found if at == number])
    return warnings + _index_warnings(index)


def _content_warnings(spaces: AgentSpaces, findings: Sequence[QualityFindings]) -> list[str]:
    """For the files that have these spaces."""
    warnings = WarningCounts.combine(found.notes for found in findings).warnings()
    chosen, offset, naming = {position for found in findings for position in found.chosen}, 0, spaces.naming
    for name, leaf in leaves(spaces.action, "action").items():
        counts, starts = ([], []) if isinstance(leaf, Box) else (own.tolist() for own in categories(leaf))
        for element, (count, start) in enumerate(zip(counts, starts, strict=True)):
            if unseen := [naming.value_name(name, start + at) for at in range(count) if offset + at not in chosen]:
                where = naming.element_name(name, element, len(counts))
                warnings.append(
                    f"These values of {where} never occur, so no policy can learn about them: {listing(unseen)}."
                )
            offset += count
    constant = []
    for name in findings[0].ranges:
        ranges = np.array([found.ranges[name] for found in findings])
        same = ranges[:, 0].min(axis=0) == ranges[:, 1].max(axis=0)
        constant += [naming.element_name(name, int(element), len(same)) for element in np.flatnonzero(same)]
    if constant:
        warnings.append(f"These observation columns are constant, so they tell a policy nothing: {listing(constant)}.")
    return warnings


def likely_time_limit(lengths: Array, terminated: Array) -> int | None:
    longest = int(lengths.max())
    at_limit, terminals = int((terminated & (lengths == longest)).sum()), int(terminated.sum())
    many = at_limit == terminals > 1 or at_limit >= max(5, terminals / 20)
    return longest if many and longest >= _SHORTEST_TIME_LIMIT else None


def _index_warnings(index: pa.Table) -> list[str]:
    warnings, lengths = [], index["length"].to_numpy()
    terminated = pc.equal(index["end"], "terminated").to_numpy()
    if (longest := likely_time_limit(lengths, terminated)) is not None:
        at_limit, terminals = int((terminated & (lengths == longest)).sum()), int(terminated.sum())
        warnings.append(
            f"{at_limit:,} of {terminals:,} terminals fall exactly on step {longest}, and no episode is longer. "
            f"These look like time limits: if they are, pass --time-limit {longest}."
        )
    if repeats := index["episode_id"].filter(repeated_episodes(index)).unique().to_pylist():
        warnings.append(
            f"{len(repeats):,} episodes repeat an earlier one exactly: {listing(repeats)}. "
            "`datasets filter --unique` leaves them out."
        )
    return warnings
