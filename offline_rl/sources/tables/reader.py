"""Groups a table's rows into episodes in two passes, with the rows on disk in between."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from offline_rl.distributed.engine import TaskRunner
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.placeholders import PlaceholderCounter
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.episodes.table_naming import column_key
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.options import ROLES, ImportOptions
from offline_rl.sources.space_inference import Declared, settle_spaces
from offline_rl.sources.tables.block_building import BlockBuilder
from offline_rl.sources.tables.column_layout import ColumnLayout, plan_layout
from offline_rl.sources.tables.partitioning import PARTITIONS, Partitioner, Spill, TableStatistics
from offline_rl.sources.tables.placeholder_check import screen
from offline_rl.sources.tables.roles import END_ROLES, FLAG_ROLES
from offline_rl.sources.tables.sorted_rows import Slice
from offline_rl.sources.tables.streams import ArrayStream, TableStream
from offline_rl.sources.tables.table_spaces import check_mask_width, has_few_levels, table_spaces
from offline_rl.storage.source import FILE_BYTES, Source
from offline_rl.storage.warning_counts import WarningCounts

TABLE_OPTIONS = (
    *("boundaries", "columns", "categorical", "episode_every", "episode_length", "max_gap", "reward_delay"),
    *("missing", "placeholders", "time_format", "timezone"),
)


@dataclass(frozen=True)
class Workspace:
    """What an import has to work with."""

    source: str
    """What the user called the source."""
    scratch: Path
    runner: TaskRunner
    earlier: Mapping[str, AgentSpaces] | None = None
    """The spaces of the dataset that is being appended to."""


def read_table(
    sheets: Sequence[TableStream], options: ImportOptions, work: Workspace, declared: Declared | None = None
) -> Source:
    declared = declared or Declared()
    files = {sheet.name: sheet for sheet in sheets}
    layout = plan_layout(sheets, options, work.source)
    surveys = _scatter(sheets, layout, work)
    seen = {key: name for survey in surveys for key, name in survey.columns.items()}
    if later := [seen[key] for key in sorted(seen.keys() - map(column_key, layout.columns))]:
        # The first rows lacked these columns. If any of them has a role, the rows must be read again.
        first, layout = layout, plan_layout(sheets, options, work.source, later)
        if layout.roles != first.roles:
            surveys = _scatter(sheets, layout, work)
    if _terminal_is_step_limit(layout, surveys):
        roles = {"truncated" if role == "terminated" else role: names for role, names in layout.roles.items()}
        warning = "'done' is never set and 'terminal' is at regular steps, so that is read as a step limit."
        surveys = _scatter(sheets, layout := replace(layout, roles=roles, warnings=[*layout.warnings, warning]), work)
    placeholders, doubts = screen(_tallies(surveys), options)
    if placeholders:
        # Only the whole column tells a placeholder. Reading again keeps them out of the actions' bounds, too.
        layout = replace(layout, placeholders=placeholders)
        surveys = _scatter(sheets, layout, work)
    earlier = next(iter(work.earlier.values())) if work.earlier else None
    if declared.action is None and declared.choices is None and has_few_levels(layout, surveys, earlier):
        fields = [
            replace(field, dtype="word", numeric=True) if field.name == "action" else field for field in layout.fields
        ]
        surveys = _scatter(sheets, layout := replace(layout, fields=fields), work)
    spills = [spill for survey in surveys for spill in survey.spills]
    if not spills:
        raise InputError(f"{work.source} holds no rows.")

    agents = sorted({agent for survey in surveys for agent in survey.agents})
    several = len(agents) > 1 or bool(agents and work.earlier and SINGLE_AGENT not in work.earlier)
    found, warnings = table_spaces(layout, surveys, earlier, declared)
    found, is_declared = declared.applied_to(found)
    spaces, guesses = settle_spaces(options, found, declared=is_declared, agent=agents[0] if several else SINGLE_AGENT)
    check_mask_width(layout, spaces)
    warnings += doubts

    gather = BlockBuilder(
        layout,
        spaces,
        several,
        [sheet.locate for sheet in files.values()],
        [sheet.id_prefix if isinstance(sheet, ArrayStream) else f"{sheet.short_name}:" for sheet in files.values()],
    )
    runs, decoded_bytes = _partition_runs(spills), sum(spill.nbytes for spill in spills)
    counts = np.zeros((len(runs), len(files)), np.int64)
    if layout.numbers_episodes and len(runs) > 1:
        counted = work.runner.run([partial(gather.count, slices) for slices in runs[:-1]], decoded_bytes)
        counts[1:] = [row for table in counted for row in table["counts"].to_pylist()]
    resolved = {
        "time_format": layout.time_format,
        "timezone": options.timezone,
        "columns": {role: layout.roles.get(role, []) for role in ROLES},
        "categorical": [
            field.columns[0]
            for field in layout.fields
            if field.name in spaces.naming.vocabularies and not (field.path or field.numeric)
        ],
    }
    return Source(
        [partial(gather, slices, before) for slices, before in zip(runs, counts.cumsum(axis=0), strict=True)],
        decoded_bytes,
        {"resolved": resolved | ({"episode_every": "row"} if layout.grouping == "row" else {})},
        warnings=_about(layout, spaces)
        + WarningCounts.combine(own.notes for own in surveys).warnings()
        + warnings
        + guesses,
        unused_files={
            name for number, name in enumerate(files) if not any(number in own.files_with_rows for own in surveys)
        },
        own_ids=layout.grouping == "episode",
        one_end_flag=layout.roles.keys() & set(FLAG_ROLES) in ({"done"}, {"start"}, {"done", "start"}),
        spaces=dict.fromkeys(agents if several else [SINGLE_AGENT], spaces),
    )


def _terminal_is_step_limit(layout: ColumnLayout, surveys: Sequence[TableStatistics]) -> bool:
    """As SCOPE-RL uses the two words. Elsewhere, `done` is set wherever `terminal` is."""
    names = [column_key(layout.roles.get(role, [""])[0]).removesuffix("s") for role in END_ROLES]
    if names != ["terminal", "", "done"] or "terminated" in layout.options.columns:
        return False
    terminals, dones = (sum(survey.flags.get(role, 0) for survey in surveys) for role in ("terminated", "done"))
    if dones or not terminals:
        return False
    spacing = math.gcd(*(survey.terminal_spacing for survey in surveys))
    if sum(survey.rows for survey in surveys) // spacing != terminals:
        (name,) = layout.roles["terminated"]
        raise InputError(
            f"{name!r} is set where {layout.roles['done'][0]!r} is not. If it marks a step limit, pass --column "
            f"truncated={name}; if nothing could have followed, --column terminated={name}."
        )
    return True


def _scatter(sheets: Sequence[TableStream], layout: ColumnLayout, work: Workspace) -> list[TableStatistics]:
    numbers = {name: number for number, name in enumerate(dict.fromkeys(sheet.name for sheet in sheets))}
    # A second pass over the same files replaces the first one's rows, but other files' are left alone.
    stem = f"rows-{hashlib.sha256(sheets[0].name.encode(errors='replace')).hexdigest()[:16]}"
    tasks = [
        partial(Partitioner(layout, work.scratch / f"{stem}-{at}").run, [(numbers[sheet.name], sheet) for sheet in own])
        for at, own in enumerate(_shares(sheets, layout))
    ]
    tables = work.runner.run(tasks, sum(sheet.nbytes for sheet in sheets))
    return [TableStatistics.model_validate_json(text) for table in tables for text in table["survey"].to_pylist()]


def _tallies(surveys: Sequence[TableStatistics]) -> dict[str, PlaceholderCounter]:
    totals: dict[str, PlaceholderCounter] = {}
    for survey in surveys:
        for name, tally in survey.tallies.items():
            totals.setdefault(name, PlaceholderCounter()).extend(tally.low, tally.high, tally.sightings.values())
    return totals


def _shares(sheets: Sequence[TableStream], layout: ColumnLayout) -> list[list[TableStream]]:
    """Small files are read by one task, and so is a whole file whose rows' order makes the episodes."""
    shares: list[list[TableStream]] = [[]]
    size = 0
    for sheet in sheets:
        if size >= FILE_BYTES and not (sheet.first_row and layout.grouping == "order"):
            shares.append([])
            size = 0
        shares[-1].append(sheet)
        size += sheet.nbytes
    return shares


def _partition_runs(spills: Sequence[Spill]) -> list[list[Slice]]:
    """For each run of partitions that makes about one file, where its rows lie."""
    sizes = sum(np.diff(spill.offsets) * (spill.nbytes / spill.offsets[-1]) for spill in spills)
    _, starts = np.unique((np.cumsum(sizes) - sizes) // FILE_BYTES, return_index=True)
    runs = [
        [(own.path, own.offsets[start], own.offsets[stop]) for own in spills if own.offsets[stop] > own.offsets[start]]
        for start, stop in pairwise([*starts, PARTITIONS])
    ]
    return [run for run in runs if run]


def _about(layout: ColumnLayout, spaces: AgentSpaces) -> list[str]:
    warnings, options = [], layout.options
    if layout.grouping == "row" and options.episode_every is None:
        warnings.append(
            "No column says where episodes end, so each row is an episode of one step. "
            "If the rows follow each other, pass --column episode=COLUMN, --episode-length N or --episode-every file."
        )
    if not layout.roles.keys() & {"reward", "cost"} and "reward" not in options.columns:
        warnings.append(
            "No column holds the reward, so the data can only be cloned. If one does, pass --column reward=COLUMN."
        )
    if words := [
        f"{field.source()} ({len(spaces.naming.vocabularies[field.name])} values)"
        for field in layout.fields
        if field.name in spaces.naming.vocabularies and not field.numeric
    ]:
        warnings.append(f"These columns are read as categories: {listing(words)}.")
    if spaces.naming.numeric:
        warnings.append(
            f"The actions take few values, so they are choices: {listing(spaces.naming.vocabularies['action'])}. "
            "If any number between would do, pass --action-space box:LOW:HIGH."
        )
    return warnings + layout.warnings
