"""What is suspicious about recorded actions, gathered file by file and told once."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box
from pydantic import BaseModel

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.spaces import AgentSpaces, categories, leaves
from offline_rl.episodes.validation import Locate, first_row, mask_positions

_LISTED = 10


class Findings(BaseModel):
    chosen: list[int]
    """The positions, as in an action mask, of the discrete choices that occur."""
    out_of_bounds: int = 0
    first_out_of_bounds: str | None = None


def inspect_actions(block: EpisodeBlock, locate: Locate) -> Findings:
    acted = block.columns["env_step"].present
    findings = Findings(chosen=np.unique(mask_positions(block)[acted]).tolist())
    outside = np.zeros(block.rows, bool)
    for name, leaf in leaves(block.spaces.action, "action").items():
        if isinstance(leaf, Box):
            values = block.columns[name].values
            flags = ((values < leaf.low) | (values > leaf.high)).reshape(block.rows, -1).any(axis=1) & acted
            outside |= flags
            if findings.first_out_of_bounds is None and (row := first_row(flags)) is not None:
                findings.first_out_of_bounds = f"{name} is {values[row].tolist()} at {locate(row)}"
    findings.out_of_bounds = int(outside.sum())
    return findings


def action_warnings(spaces: AgentSpaces, findings: Sequence[Findings]) -> list[str]:
    warnings = []
    if count := sum(found.out_of_bounds for found in findings):
        first = next(found.first_out_of_bounds for found in findings if found.out_of_bounds)
        warnings.append(f"{count:,} steps have an action outside the bounds, and training clips it. First: {first}.")
    chosen, offset = {position for found in findings for position in found.chosen}, 0
    for name, leaf in leaves(spaces.action, "action").items():
        if isinstance(leaf, Box):
            continue
        counts, starts = categories(leaf)
        for element, (count, start) in enumerate(zip(counts.tolist(), starts.tolist(), strict=True)):
            if unseen := [str(start + value) for value in range(count) if offset + value not in chosen]:
                listed = ", ".join(unseen[:_LISTED]) + (f" and {len(unseen) - _LISTED} more" * (len(unseen) > _LISTED))
                where = f"{name}[{element}]" if len(counts) > 1 else name
                warnings.append(f"These values of {where} never occur, so no policy can learn about them: {listed}.")
            offset += count
    return warnings
