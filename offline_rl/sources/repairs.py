"""Changes to what a source yields, whatever its format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box

from offline_rl.episodes.block import TERMINATED, TRUNCATED, Column, EpisodeBlock
from offline_rl.episodes.space_merging import moved_into, widened, with_unused_ids
from offline_rl.episodes.spaces import AgentSpaces, Array, leaves
from offline_rl.episodes.validation import Locate, any_in_row, first_row
from offline_rl.errors import InputError
from offline_rl.sources.options import ImportOptions
from offline_rl.storage.source import PartContent, Source, SourcePart
from offline_rl.storage.warning_counts import WarningCounts

_ROUNDING = 1e-4
_FAR_OUTSIDE, _OFTEN = 0.1, 0.05


def repaired(part: SourcePart, options: ImportOptions) -> PartContent:
    content, blocks = part(), []
    for block, locate in content.blocks:
        _refuse_impossible_probabilities(block, locate)
        if options.env is not None:
            _refuse_foreign_observations(block, locate, options.env)
        if options.time_limit is not None:
            block = _with_time_limit(block, options.time_limit, content.notes)
        if options.clip_actions:
            block = _with_clipped_actions(block, locate, content.notes)
        blocks.append((block, locate))
    return PartContent(blocks, content.notes)


def _refuse_impossible_probabilities(block: EpisodeBlock, locate: Locate) -> None:
    """Only a density can be above 1."""
    is_choice = not any(isinstance(leaf, Box) for leaf in leaves(block.spaces.action, "").values())
    logp = block.columns.get("action_logp")
    if is_choice and logp is not None and (row := first_row(logp.values > _ROUNDING)) is not None:
        raise InputError(
            f"The action at {locate(row)} has the log-probability {logp.values[row]:g}, but a choice's cannot be "
            "above 0. If the column holds probabilities, pass it as action_prob; otherwise leave it out."
        )


def _refuse_foreign_observations(block: EpisodeBlock, locate: Locate, env: str) -> None:
    """Environments overstep their own bounds a little, or now and then."""
    for name, leaf in leaves(block.spaces.observation, "obs").items():
        if not isinstance(leaf, Box) or leaf.low.dtype.kind != "f":
            continue
        low, high = leaf.low.ravel().astype(np.float64), leaf.high.ravel().astype(np.float64)
        values, slack = block.columns[name].values.reshape(block.rows, -1), _FAR_OUTSIDE * (high - low)
        outside = ((values < low - slack) | (values > high + slack)) & block.observed[:, None]
        if (counts := outside.sum(axis=0)).max() > _OFTEN * block.observed.sum():
            row = int(outside[:, element := int(counts.argmax())].argmax())
            raise InputError(
                f"{block.spaces.naming.element_name(name, element, len(low))} is {values[row, element]:g} at "
                f"{locate(row)}, and often far outside {env}'s bounds of {low[element]:g} to {high[element]:g}. The "
                "observations may have been normalised or filtered. Leave out --env, or record the raw ones."
            )


def _with_time_limit(block: EpisodeBlock, limit: int, notes: WarningCounts) -> EpisodeBlock:
    timed_out = (block.ends == TERMINATED) & (block.lengths >= limit)
    notes.add_rows(
        "Terminals at the time limit, stored as truncated: {}.",
        timed_out,
        lambda number: f"episode {block.labels['episode_id'][number]}",
    )
    return replace(block, ends=np.where(timed_out, TRUNCATED, block.ends))


def _with_clipped_actions(block: EpisodeBlock, locate: Locate, notes: WarningCounts) -> EpisodeBlock:
    columns = dict(block.columns)
    for name, leaf in leaves(block.spaces.action, "action").items():
        if isinstance(leaf, Box):
            values, present = columns[name].values, columns[name].present
            # What is not finite is left for the checks to refuse.
            outside: Array = ((values < leaf.low) | (values > leaf.high)) & np.isfinite(values)
            outside[~present] = False
            notes.add_rows(f"Steps whose {name} was clipped: {{}}.", any_in_row(outside), locate)
            columns[name] = Column(np.where(outside, values.clip(leaf.low, leaf.high), values), present)
    return replace(block, columns=columns)


def common_spaces(several: Iterable[Mapping[str, AgentSpaces]]) -> dict[str, AgentSpaces]:
    """Agents that share their spaces in any of these still do in the result."""
    teams: list[tuple[set[str], AgentSpaces]] = []
    for by_agent in several:
        for agent, spaces in by_agent.items():
            alike = {other for other, own in by_agent.items() if own is spaces}
            related = [team for team in teams if team[0] & alike]
            teams = [team for team in teams if not team[0] & alike]
            wider = reduce(widened, [*(own for _, own in related), spaces])
            teams.append((alike.union([agent], *(agents for agents, _ in related)), wider))
    return {agent: spaces for agents, spaces in teams for agent in agents}


def concatenated(sources: Sequence[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    spaces = common_spaces(source.spaces for source in sources)
    return replace(
        sources[0],
        parts=[partial(_in_spaces, part, spaces) for source in sources for part in source.parts],
        decoded_bytes=sum(source.decoded_bytes for source in sources),
        warnings=[warning for source in sources for warning in source.warnings],
        one_end_flag=all(source.one_end_flag for source in sources),
        spaces=spaces,
    )


def _in_spaces(part: SourcePart, spaces: Mapping[str, AgentSpaces]) -> PartContent:
    content = part()
    return PartContent([(_moved(block, spaces), locate) for block, locate in content.blocks], content.notes)


def _moved(block: EpisodeBlock, spaces: Mapping[str, AgentSpaces]) -> EpisodeBlock:
    return moved_into(block, spaces[block.labels["agent"][0].as_py()])


def joined(
    part: SourcePart, spaces: Mapping[str, AgentSpaces], taken: pa.Array, suffix: str, warn: bool
) -> PartContent:
    """A part as it must be to join other episodes: in the spaces that they share, and with ids that are not taken."""
    content, blocks = part(), []
    for block, locate in content.blocks:
        renamed, clashes = with_unused_ids(block, taken, suffix)
        if warn and clashes:
            content.notes.add(
                f"Episodes whose id was taken, kept as separate ones with {suffix!r} after it: {{}}.",
                len(clashes),
                clashes[0],
            )
        blocks.append((_moved(renamed, spaces), locate))
    return PartContent(blocks, content.notes)
