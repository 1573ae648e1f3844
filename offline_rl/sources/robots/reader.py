"""Turns a recording in any robot format into a source: roles, then a survey, then parts that decode the images."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from offline_rl.cures import cure
from offline_rl.episodes.block import cut_by_size
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.errors import InputError
from offline_rl.sources.column_samples import ColumnSamples
from offline_rl.sources.imported_files import Record
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.robots.block_filling import BlockFiller
from offline_rl.sources.robots.episode_reader import read_episodes
from offline_rl.sources.robots.imported_episodes import new_episodes
from offline_rl.sources.robots.key_layout import KeyLayout, layout_warnings, plan_layout
from offline_rl.sources.robots.key_roles import likely_roles, require_main_roles
from offline_rl.sources.robots.key_spaces import recording_spaces, with_image_shapes
from offline_rl.sources.robots.recording import Entry, Frames, Recording, UnreadableKey
from offline_rl.sources.robots.survey import survey_recording
from offline_rl.sources.size_limits import MAX_CELL_BYTES, check_expansion
from offline_rl.sources.tables.reader import Workspace
from offline_rl.sources.tables.roles import END_ROLES, INVERTED
from offline_rl.storage.source_interface import FILE_BYTES, Source

ROBOT_OPTIONS = (
    "columns",
    "categorical",
    "reward_delay",
    "split",
    "video",
    "image_size",
    "only_successes",
    "success_reward",
)
_IMAGE_PART_BYTES = 16 * 2**20
_IMAGE_COMPRESSION = 100
"""Video and image codecs shrink a still scene far more than a zip does, so they get this many times the allowance."""
_MAX_MEMORY_SHARE = 0.8


def read_recording(
    recording: Recording, options: ImportOptions, workspace: Workspace, imported: Sequence[Record]
) -> Source | None:
    """Returns None if every episode is among the `imported` ones."""
    source = workspace.source
    if not recording.entries:
        raise InputError(f"{source} holds no episodes" + (f" in {options.split!r}." if options.split else "."))
    _add_samples(recording, workspace.samples)
    workspace.samples.roles = roles = likely_roles(recording.keys, options)
    require_main_roles(roles, recording.keys, options, source)
    layout = plan_layout(recording, roles, options, source)
    warnings = [*recording.warnings, *_require_files(recording, layout, source), *layout_warnings(layout)]
    has_images = any(layout.keys[name].is_image for name in layout.columns.values())

    survey = survey_recording(recording, layout, workspace.runner, 0 if has_images else recording.stored_bytes())
    positions, records = new_episodes(recording, survey.digests, options.split, imported, source)
    if not positions:
        return None
    if repeats := len(recording.entries) - len(positions):
        warnings.append(f"Episodes that were imported before, or are in a copy of a file, left out: {repeats:,}.")
    warnings += survey.warning_counts.warnings()
    entries = [recording.entries[position] for position in positions if survey.lengths[position]]
    lengths = [survey.lengths[position] for position in positions if survey.lengths[position]]
    if not entries:
        if imported:
            return None
        raise InputError(" ".join([f"{source} has no episodes to store.", *survey.warning_counts.warnings()]))

    for first in read_episodes(recording.read, entries[:1], layout.used_keys(), layout):
        layout = with_image_shapes(layout, first)
    _check_frame_sizes(layout, source)
    parent = next(iter(workspace.parent_spaces.values())) if workspace.parent_spaces else None
    spaces, space_warnings = recording_spaces(layout, survey, parent)
    filler = BlockFiller(recording.read, layout, spaces)
    offsets = np.cumsum([0, *(length + 1 for length in lengths)])
    decoded_bytes = int(offsets[-1]) * filler.row_bytes()
    stored_bytes = recording.stored_bytes()
    check_expansion(source, stored_bytes, decoded_bytes, options.max_expansion, _IMAGE_COMPRESSION if has_images else 1)
    _require_memory(entries, lengths, filler.row_bytes(), has_images)

    bounds = cut_by_size(offsets, (_IMAGE_PART_BYTES if has_images else FILE_BYTES) // filler.row_bytes())
    # A time limit is found from the ends and rewards as they were logged.
    as_logged = options.model_copy(update={"success_reward": None})
    rewards_only = replace(filler, layout=replace(layout, options=as_logged, columns={}, successors={}, tags=[]))
    return Source(
        [partial(filler, entries[start:stop], lengths[start:stop]) for start, stop in bounds],
        decoded_bytes,
        {"format": recording.format, "roles": roles, "files": records},
        warnings=warnings + space_warnings,
        one_end_flag=roles.keys() & set(END_ROLES) == {"done"},
        reward_parts=[partial(rewards_only, entries[start:stop], lengths[start:stop]) for start, stop in bounds],
        prefers_one_process=has_images,
        spaces={SINGLE_AGENT: spaces},
    )


def _add_samples(recording: Recording, samples: ColumnSamples) -> None:
    readable = [name for name, key in recording.keys.items() if not key.is_image and key.problem is None]
    for fetch in recording.read([recording.entries[0].address], readable):
        for name, key in recording.keys.items():
            if name in readable:
                # A damaged key is refused later, and only if it is used.
                with suppress(UnreadableKey, OSError, ValueError, RuntimeError):
                    if not isinstance(values := fetch(name), Frames):
                        samples.add_array(name, values)
            samples.add(name, [key.describe()])


def _require_files(recording: Recording, layout: KeyLayout, source: str) -> list[str]:
    """Checked in advance, so that a missing video is not found only after the others have been decoded."""
    addresses = [entry.address for entry in recording.entries]
    essential = {*layout.roles["obs"], *layout.roles["action"], *layout.successors.values()}
    warnings = []
    for name in dict.fromkeys(name.removeprefix(INVERTED) for names in layout.roles.values() for name in names):
        try:
            warnings += recording.require_files(name, addresses, name in essential)
        except UnreadableKey as problem:
            advice = layout.how_to_leave_out(name)
            raise InputError(f"{name!r} of {source} {problem}. Copy or download it again{advice}.") from None
    return warnings


def _check_frame_sizes(layout: KeyLayout, source: str) -> None:
    for name in layout.columns.values():
        key = layout.keys[name]
        if key.is_image and math.prod(key.shape) * key.dtype.itemsize > MAX_CELL_BYTES:
            raise InputError(
                f"A frame of {name!r} in {source}, of shape {key.shape}, is larger than the limit of "
                f"{MAX_CELL_BYTES // 2**20} MB. Pass a smaller {cure(image_size=...)}."
            )


def _require_memory(entries: Sequence[Entry], lengths: Sequence[int], row_bytes: int, has_images: bool) -> None:
    """An episode is stored whole. Without this check, one that is too large would get the process killed."""
    longest = int(np.argmax(lengths))
    needed = (lengths[longest] + 1) * row_bytes
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > _MAX_MEMORY_SHARE * memory:
        advice = f"Pass a smaller {cure(image_size=...)}, or" if has_images else "Split it, or"
        raise InputError(
            f"Episode {entries[longest].id} of {entries[longest].file} takes {needed / 1e9:,.1f} GB when decoded, and "
            f"this machine has {memory / 1e9:,.1f} GB. {advice} choose fewer keys with {cure(columns={'obs': ...})}."
        )
