"""Checks and adjustments that apply to a source's episodes, whatever its format."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box

from offline_rl.cures import cure
from offline_rl.episodes.block import TERMINATED, TRUNCATED, Column, EpisodeBlock
from offline_rl.episodes.space_merging import convert_block, merged_spaces, with_unused_ids
from offline_rl.episodes.spaces import AgentSpaces, Array, leaves
from offline_rl.episodes.validation import Locate, any_in_row, first_row
from offline_rl.errors import InputError
from offline_rl.sources.options import ImportOptions
from offline_rl.storage.source_interface import PartContent, Source, SourcePart
from offline_rl.storage.warning_counts import WarningCounts

_LOGP_TOLERANCE = 1e-4
_BOUNDS_SLACK = 0.1
"""How far an observation may lie outside the environment's bounds, as a fraction of their width."""
_MAX_OUT_OF_BOUNDS_FRACTION = 0.05


def read_repaired(part: SourcePart, options: ImportOptions) -> PartContent:
    """Reads a part, checks it, and applies the options' time limit and action clipping."""
    content = part()
    blocks = []
    for block, locate in content.blocks:
        _refuse_impossible_probabilities(block, locate)
        if options.env is not None:
            _refuse_out_of_bounds_observations(block, locate, options.env)
        if options.time_limit is not None:
            block = _with_time_limit(block, options.time_limit, bool(options.success_reward), content.warning_counts)
        if options.clip_actions:
            block = _with_clipped_actions(block, locate, content.warning_counts)
        blocks.append((block, locate))
    return PartContent(blocks, content.warning_counts)


def _refuse_impossible_probabilities(block: EpisodeBlock, locate: Locate) -> None:
    """A discrete action's probability cannot exceed 1, though a continuous action's density can."""
    is_discrete = not any(isinstance(leaf, Box) for leaf in leaves(block.spaces.action, "").values())
    logp = block.columns.get("action_logp")
    if is_discrete and logp is not None and (row := first_row(logp.values > _LOGP_TOLERANCE)) is not None:
        raise InputError(
            f"The action at {locate(row)} has the log-probability {logp.values[row]:g}, but a choice's cannot be "
            "above 0. If the column holds probabilities, pass it as action_prob; otherwise leave it out."
        )


def _refuse_out_of_bounds_observations(block: EpisodeBlock, locate: Locate, env: str) -> None:
    """Real environments overstep their own bounds slightly or rarely, so only frequent, large violations count."""
    for name, leaf in leaves(block.spaces.observation, "obs").items():
        if not isinstance(leaf, Box) or leaf.low.dtype.kind != "f":
            continue
        low, high = leaf.low.ravel().astype(np.float64), leaf.high.ravel().astype(np.float64)
        values = block.columns[name].values.reshape(block.rows, -1)
        slack = _BOUNDS_SLACK * (high - low)
        outside = ((values < low - slack) | (values > high + slack)) & block.observed[:, None]
        counts = outside.sum(axis=0)
        if counts.max() > _MAX_OUT_OF_BOUNDS_FRACTION * block.observed.sum():
            element = int(counts.argmax())
            row = int(outside[:, element].argmax())
            raise InputError(
                f"{block.spaces.naming.element_name(name, element, len(low))} is {values[row, element]:g} at "
                f"{locate(row)}, and often far outside {env}'s bounds of {low[element]:g} to {high[element]:g}. The "
                f"observations may have been normalised or filtered. Leave out {cure(env=...)}, or record the raw ones."
            )


def _with_time_limit(
    block: EpisodeBlock, limit: int, successes_terminate: bool, warning_counts: WarningCounts
) -> EpisodeBlock:
    timed_out = (block.ends == TERMINATED) & (block.lengths >= limit)
    if successes_terminate:
        timed_out &= [not json.loads(tags or "{}").get("success") for tags in block.labels["tags"].to_pylist()]
    warning_counts.add_rows(
        "Terminals at the time limit, stored as truncated: {}.",
        timed_out,
        lambda trajectory: f"episode {block.labels['episode_id'][trajectory]}",
    )
    return replace(block, ends=np.where(timed_out, TRUNCATED, block.ends))


def _with_clipped_actions(block: EpisodeBlock, locate: Locate, warning_counts: WarningCounts) -> EpisodeBlock:
    columns = dict(block.columns)
    for name, leaf in leaves(block.spaces.action, "action").items():
        if isinstance(leaf, Box):
            values, present = columns[name].values, columns[name].present
            # Non-finite values are not clipped, so that validation refuses them.
            outside: Array = ((values < leaf.low) | (values > leaf.high)) & np.isfinite(values)
            outside[~present] = False
            warning_counts.add_rows(f"Steps whose {name} was clipped: {{}}.", any_in_row(outside), locate)
            columns[name] = Column(np.where(outside, values.clip(leaf.low, leaf.high), values), present)
    return replace(block, columns=columns)


def common_spaces(agent_spaces: Iterable[Mapping[str, AgentSpaces]]) -> dict[str, AgentSpaces]:
    """Widens each agent's spaces to cover all the mappings. Agents that share spaces in one still do in the result."""
    teams: list[tuple[set[str], AgentSpaces]] = []
    for by_agent in agent_spaces:
        for agent, spaces in by_agent.items():
            sharing = {other for other, other_spaces in by_agent.items() if other_spaces is spaces}
            related = [team for team in teams if team[0] & sharing]
            teams = [team for team in teams if not team[0] & sharing]
            wider = reduce(merged_spaces, [*(team_spaces for _, team_spaces in related), spaces])
            teams.append((sharing.union([agent], *(agents for agents, _ in related)), wider))
    return {agent: spaces for agents, spaces in teams for agent in agents}


def concatenate_sources(sources: Sequence[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    spaces = common_spaces(source.spaces for source in sources)
    return replace(
        sources[0],
        parts=[partial(_read_in_spaces, part, spaces) for source in sources for part in source.parts],
        decoded_bytes=sum(source.decoded_bytes for source in sources),
        warnings=[warning for source in sources for warning in source.warnings],
        one_end_flag=all(source.one_end_flag for source in sources),
        spaces=spaces,
    )


def _read_in_spaces(part: SourcePart, spaces: Mapping[str, AgentSpaces]) -> PartContent:
    content = part()
    return PartContent(
        [(_block_in_spaces(block, spaces), locate) for block, locate in content.blocks], content.warning_counts
    )


def _block_in_spaces(block: EpisodeBlock, spaces: Mapping[str, AgentSpaces]) -> EpisodeBlock:
    return convert_block(block, spaces[block.labels["agent"][0].as_py()])


def read_for_merging(
    part: SourcePart, spaces: Mapping[str, AgentSpaces], taken: pa.Array, suffix: str, warn: bool
) -> PartContent:
    """Reads a part so that it can join other episodes: in their shared spaces, and with ids that are not `taken`."""
    content = part()
    blocks = []
    for block, locate in content.blocks:
        renamed, clashes = with_unused_ids(block, taken, suffix)
        if warn and clashes:
            content.warning_counts.add(
                f"Episodes whose id was taken, kept as separate ones with {suffix!r} after it: {{}}.",
                len(clashes),
                clashes[0],
            )
        blocks.append((_block_in_spaces(renamed, spaces), locate))
    return PartContent(blocks, content.warning_counts)
