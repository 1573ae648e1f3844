"""Groups a table's rows into episodes in two passes, with the rows on disk in between."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from offline_rl.cures import column_cure, cure
from offline_rl.distributed.engine import TaskRunner
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.sentinel_values import PlaceholderCounter
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.column_samples import ColumnSamples
from offline_rl.sources.options import ROLES, ImportOptions
from offline_rl.sources.space_inference import DeclaredSpaces, resolve_spaces
from offline_rl.sources.tables.block_building import BlockBuilder
from offline_rl.sources.tables.column_layout import ColumnLayout, plan_layout, with_next_obs
from offline_rl.sources.tables.placeholder_check import add_stored_ranges, check_placeholders
from offline_rl.sources.tables.roles import END_ROLES, FLAG_ROLES
from offline_rl.sources.tables.sorted_rows import Slice
from offline_rl.sources.tables.spill_by_episode import PARTITIONS, Partitioner, Spill, TableStatistics
from offline_rl.sources.tables.streams import ArrayStream, TableStream
from offline_rl.sources.tables.table_spaces import check_mask_width, has_few_levels, table_spaces
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.source_interface import FILE_BYTES, Source
from offline_rl.storage.warning_counts import WarningCounts

TABLE_OPTIONS = (
    "boundaries",
    "columns",
    "categorical",
    "episode_every",
    "episode_length",
    "max_gap",
    "reward_delay",
    "missing",
    "placeholders",
    "time_format",
    "timezone",
)


@dataclass(frozen=True)
class Workspace:
    """The resources and context of one import."""

    source: str
    """The source's name, for messages."""
    scratch: Path
    runner: TaskRunner
    parent: Dataset | None = None
    """The dataset that is being appended to."""
    samples: ColumnSamples = dataclasses.field(default_factory=ColumnSamples)

    @property
    def parent_spaces(self) -> Mapping[str, AgentSpaces] | None:
        return None if self.parent is None else self.parent.spaces


def read_table(
    streams: Sequence[TableStream], options: ImportOptions, workspace: Workspace, declared: DeclaredSpaces | None = None
) -> Source:
    declared = declared or DeclaredSpaces()
    files = {stream.name: stream for stream in streams}
    layout = plan_layout(streams, options, workspace.samples)
    task_statistics = _partition_rows(streams, layout, workspace)
    seen = {key: name for statistics in task_statistics for key, name in statistics.columns.items()}
    if late_columns := [seen[key] for key in sorted(seen.keys() - map(column_key, layout.columns))]:
        # The first rows lacked these columns. If any of them has a role, the rows must be read again.
        first_roles = layout.roles
        layout = plan_layout(streams, options, workspace.samples, late_columns)
        if layout.roles != first_roles:
            task_statistics = _partition_rows(streams, layout, workspace)
    if late := {name: field for statistics in task_statistics for name, field in statistics.late_fields.items()}:
        layout = replace(layout, fields=layout.fields + with_next_obs(list(late.values()), layout.roles))
        task_statistics = _partition_rows(streams, layout, workspace)
    if _terminal_is_step_limit(layout, task_statistics):
        roles = {"truncated" if role == "terminated" else role: names for role, names in layout.roles.items()}
        warning = "'done' is never set and 'terminal' is at regular steps, so that is read as a step limit."
        layout = replace(layout, roles=roles, warnings=[*layout.warnings, warning])
        task_statistics = _partition_rows(streams, layout, workspace)
    counters = _merge_placeholder_counters(task_statistics)
    if workspace.parent is not None:
        add_stored_ranges(counters, layout.fields, workspace.parent)
    placeholders, placeholder_warnings = check_placeholders(counters, options)
    if placeholders:
        # Placeholders are only known once the whole column is read. A new pass keeps them out of the action bounds.
        layout = replace(layout, placeholders=placeholders)
        task_statistics = _partition_rows(streams, layout, workspace)
    parent_spaces = next(iter(workspace.parent_spaces.values())) if workspace.parent_spaces else None
    if (
        declared.action is None
        and declared.discrete_actions is None
        and has_few_levels(layout, task_statistics, parent_spaces)
    ):
        fields = [
            replace(field, dtype="category", numeric=True) if field.name == "action" else field
            for field in layout.fields
        ]
        layout = replace(layout, fields=fields)
        task_statistics = _partition_rows(streams, layout, workspace)
    spills = [spill for statistics in task_statistics for spill in statistics.spills]
    if not spills:
        raise InputError(f"{workspace.source} holds no rows.")

    agents = sorted({agent for statistics in task_statistics for agent in statistics.agents})
    is_multi_agent = len(agents) > 1 or bool(
        agents and workspace.parent_spaces and SINGLE_AGENT not in workspace.parent_spaces
    )
    inferred, space_warnings = table_spaces(layout, task_statistics, parent_spaces, declared)
    inferred, is_declared = declared.applied_to(inferred)
    agent = agents[0] if is_multi_agent else SINGLE_AGENT
    spaces, guess_warnings = resolve_spaces(options, inferred, declared=is_declared, agent=agent)
    check_mask_width(layout, spaces)
    row_warnings = WarningCounts.combine(statistics.warning_counts for statistics in task_statistics).warnings()
    files_with_rows = {index for statistics in task_statistics for index in statistics.files_with_rows}

    builder = BlockBuilder(
        layout,
        spaces,
        is_multi_agent,
        [stream.locate for stream in files.values()],
        [stream.id_prefix if isinstance(stream, ArrayStream) else f"{stream.short_name}:" for stream in files.values()],
    )
    runs = _partition_runs(spills)
    decoded_bytes = sum(spill.nbytes for spill in spills)
    counts = np.zeros((len(runs), len(files)), np.int64)
    if layout.numbers_episodes and len(runs) > 1:
        counted = workspace.runner.run([partial(builder.count, slices) for slices in runs[:-1]], decoded_bytes)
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
    zones = {zone for statistics in task_statistics for zone in statistics.zones}
    return Source(
        [partial(builder, slices, before) for slices, before in zip(runs, counts.cumsum(axis=0), strict=True)],
        decoded_bytes,
        {
            "resolved": resolved | ({"episode_every": "row"} if layout.grouping == "row" else {}),
            "zones": [options.timezone] if options.timezone else sorted(zones),
        },
        warnings=_layout_warnings(layout, spaces, appending=workspace.parent is not None)
        + row_warnings
        + space_warnings
        + placeholder_warnings
        + guess_warnings,
        unused_files={name for index, name in enumerate(files) if index not in files_with_rows},
        has_user_ids=layout.grouping == "episode",
        one_end_flag=layout.roles.keys() & set(FLAG_ROLES) in ({"done"}, {"start"}, {"done", "start"}),
        spaces=dict.fromkeys(agents if is_multi_agent else [SINGLE_AGENT], spaces),
    )


def _terminal_is_step_limit(layout: ColumnLayout, task_statistics: Sequence[TableStatistics]) -> bool:
    """Detects SCOPE-RL's use of `terminal` for the step limit. Elsewhere, `done` is set wherever `terminal` is."""
    names = [column_key(layout.roles.get(role, [""])[0]).removesuffix("s") for role in END_ROLES]
    if names != ["terminal", "", "done"] or "terminated" in layout.options.columns:
        return False
    terminals, dones = (
        sum(statistics.flag_counts.get(role, 0) for statistics in task_statistics) for role in ("terminated", "done")
    )
    if dones or not terminals:
        return False
    spacing = math.gcd(*(statistics.terminal_spacing for statistics in task_statistics))
    if sum(statistics.rows for statistics in task_statistics) // spacing != terminals:
        (name,) = layout.roles["terminated"]
        raise InputError(
            f"{name!r} is set where {layout.roles['done'][0]!r} is not. If it marks a step limit, pass "
            f"{column_cure(truncated=name)}; if nothing could have followed, {column_cure(terminated=name)}."
        )
    return True


def _partition_rows(
    streams: Sequence[TableStream], layout: ColumnLayout, workspace: Workspace
) -> list[TableStatistics]:
    """Runs the first pass, and returns each task's statistics."""
    file_indices = {name: index for index, name in enumerate(dict.fromkeys(stream.name for stream in streams))}
    # A second pass over the same files replaces the first one's rows, but other files' are left alone.
    stem = f"rows-{hashlib.sha256(streams[0].name.encode(errors='replace')).hexdigest()[:16]}"
    tasks = []
    for index, task_streams in enumerate(_streams_by_task(streams, layout)):
        partitioner = Partitioner(layout, workspace.scratch / f"{stem}-{index}")
        tasks.append(partial(partitioner.run, [(file_indices[stream.name], stream) for stream in task_streams]))
    tables = workspace.runner.run(tasks, sum(stream.nbytes for stream in streams))
    return [TableStatistics.model_validate_json(text) for table in tables for text in table["statistics"].to_pylist()]


def _merge_placeholder_counters(task_statistics: Sequence[TableStatistics]) -> dict[str, PlaceholderCounter]:
    totals: dict[str, PlaceholderCounter] = {}
    for statistics in task_statistics:
        for name, counter in statistics.placeholder_counters.items():
            totals.setdefault(name, PlaceholderCounter()).extend(
                counter.low, counter.high, counter.occurrences.values()
            )
    return totals


def _streams_by_task(streams: Sequence[TableStream], layout: ColumnLayout) -> list[list[TableStream]]:
    """Groups the streams by task. Small files share one, and a file whose row order makes the episodes stays whole."""
    groups: list[list[TableStream]] = [[]]
    size = 0
    for stream in streams:
        if size >= FILE_BYTES and not (stream.first_row and layout.grouping == "order"):
            groups.append([])
            size = 0
        groups[-1].append(stream)
        size += stream.nbytes
    return groups


def _partition_runs(spills: Sequence[Spill]) -> list[list[Slice]]:
    """Groups the partitions into runs of about one output file each, and returns where each run's rows are."""
    sizes = sum(np.diff(spill.offsets) * (spill.nbytes / spill.offsets[-1]) for spill in spills)
    _, starts = np.unique((np.cumsum(sizes) - sizes) // FILE_BYTES, return_index=True)
    runs = []
    for start, stop in pairwise([*starts, PARTITIONS]):
        slices = [
            (spill.path, spill.offsets[start], spill.offsets[stop])
            for spill in spills
            if spill.offsets[stop] > spill.offsets[start]
        ]
        if slices:
            runs.append(slices)
    return runs


def _layout_warnings(layout: ColumnLayout, spaces: AgentSpaces, appending: bool) -> list[str]:
    warnings = []
    options = layout.options
    if layout.grouping == "row" and options.episode_every is None:
        warnings.append(
            "No column says where episodes end, so each row is an episode of one step. "
            f"If the rows follow each other, pass {column_cure(episode=...)}, {cure(episode_length=...)} or "
            f"{cure(episode_every='file')}."
        )
    if not layout.roles.keys() & {"reward", "cost"} and "reward" not in options.columns:
        warnings.append(
            f"No column holds the reward, so the data can only be cloned. If one does, pass {column_cure(reward=...)}."
        )
    categorical = [
        f"{field.source()} ({len(spaces.naming.vocabularies[field.name])} values)"
        for field in layout.fields
        if field.name in spaces.naming.vocabularies and not field.numeric
    ]
    if categorical and not appending:
        warnings.append(f"These columns are read as categories: {listing(categorical)}.")
    if spaces.naming.numeric:
        levels = [float(level) for level in spaces.naming.values_of("action")]
        warnings.append(
            f"The actions take few values, so they are choices: {listing(spaces.naming.vocabularies['action'])}. "
            f"If any number between would do, pass {cure(action_space=f'box:{min(levels)}:{max(levels)}')}."
        )
    return warnings + layout.warnings
