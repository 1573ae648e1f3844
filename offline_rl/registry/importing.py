"""Imports a source as a new version, or appends it to the newest one."""

import difflib
import fnmatch
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.spaces import Box

from offline_rl.cures import cure
from offline_rl.distributed.engine import Engine
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.episodes.spaces import leaves
from offline_rl.errors import InputError, warn
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.datasets import open_dataset, parent_record
from offline_rl.registry.drafts import Draft
from offline_rl.registry.duplicate_checks import refuse_overlaps, refuse_repeated_rows
from offline_rl.registry.version_queries import has_dataset, list_datasets
from offline_rl.sources.column_samples import ColumnSamples
from offline_rl.sources.format_detection import open_source
from offline_rl.sources.options import ROLES, ImportOptions
from offline_rl.sources.repairs import common_spaces, read_for_merging, read_repaired
from offline_rl.sources.tables.reader import Workspace
from offline_rl.sources.tables.roles import likely_roles
from offline_rl.sources.truncation_detection import find_time_limit
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import content_hash
from offline_rl.storage.manifest import EnvironmentSpec, recorded_roles
from offline_rl.storage.source_interface import Source

_MAY_DIFFER_BY_FILE = (
    "format",
    "missing",
    "placeholders",
    "max_expansion",
    "time_format",
    "decimal",
    "encoding",
    "sheet",
    "actions_normalised",
    "split",
)


def import_dataset(source: Any, *, name: str, append: bool = False, engine: Engine = "auto", **options: Any) -> Dataset:
    """Stores a source's episodes as the next version of `name`. docs/importing.md lists the sources and the options.

    If the newest version has the same content and options, it is returned, repaired if need be. With `append`, the
    new version is the newest one and the files that it lacks, read with its options.
    """
    with Draft(name, engine) as draft:
        written, parent = _write_source(source, draft, append, options, ColumnSamples())
        if written is None:
            assert parent is not None
            warn(
                f"{parent.reference} already holds every file or episode of {_describe_source(source)}, "
                "so there is no new version."
            )
            return parent
        return draft.commit(written, reuse=parent is None, after=None if parent is None else parent.version)


def preview_import(
    source: Any, *, name: str = "preview", append: bool = False, engine: Engine = "auto", **options: Any
) -> dict[str, Any]:
    """What `import_dataset` would store: its summary, with `roles` and the first `rows`. Nothing is kept."""
    return _preview(source, name, append, engine, options, ColumnSamples())


def inspect_source(
    source: Any, *, name: str = "preview", append: bool = False, engine: Engine = "auto", **options: Any
) -> dict[str, Any]:
    """A source's `columns` with sample values, their `roles`, and either a `preview` or the `error` that refused it."""
    samples = ColumnSamples()
    try:
        preview = _preview(source, name, append, engine, options, samples)
    except InputError as error:
        named = ImportOptions(columns=options.get("columns") or {}).columns
        roles = likely_roles(list(samples), named) if samples.roles is None else samples.roles
        return {"columns": samples, "roles": roles, "preview": None, "error": str(error)}
    return {"columns": samples, "roles": preview["roles"], "preview": preview, "error": None}


def _preview(
    source: Any, name: str, append: bool, engine: Engine, options: dict[str, Any], samples: ColumnSamples
) -> dict[str, Any]:
    with Draft(name, engine) as draft:
        written, parent = _write_source(source, draft, append, options, samples)
        if written is not None:
            draft.writer.finish(written)
        dataset = parent if written is None and parent is not None else Dataset(draft.writer.folder)
        first_new = 0 if written is None or parent is None else min(len(parent.index), len(dataset.index) - 1)
        preview = {
            "roles": recorded_roles(dataset.manifest.origin),
            "rows": [_without_images(row) for row in dataset.rows(first_new, 0, 5)],
        }
        return dataset.summary() | preview | {"name": None, "version": None, "path": None}


def _without_images(row: dict[str, Any]) -> dict[str, Any]:
    return {name: f"{len(value):,} bytes" if isinstance(value, bytes) else value for name, value in row.items()}


def _describe_source(source: Any) -> str:
    return str(source) if isinstance(source, str | AnyPath) else f"a {type(source).__name__}"


def _write_source(
    source: Any, draft: Draft, append: bool, options: dict[str, Any], samples: ColumnSamples
) -> tuple[Source | None, Dataset | None]:
    """Writes the source's episodes into the draft.

    Returns the source's metadata, with no parts left to write, or None if no episode is new; and the dataset that is
    appended to, if any.
    """
    user_options = ImportOptions(**{key: value for key, value in options.items() if value is not None})
    description = _describe_source(source)
    name = draft.name
    parent = open_dataset(name) if append and has_dataset(name) else None
    if append and parent is None:
        names = [row["name"] for row in list_datasets(newest=True)]
        matches = difflib.get_close_matches(name, names, n=1)
        hint = f" Did you mean {matches[0]!r}?" if matches else ""
        warn(f"There is no dataset {name!r} to append to, so this starts one.{hint}")
    parent_origin = {} if parent is None else parent.manifest.origin
    settings = _with_saved_options(user_options, parent_origin)
    if parent is not None:
        settings = _with_outcomes_of(parent, settings, user_options.columns.get("outcome", []))
    workspace = Workspace(description, draft.scratch, draft.runner, parent, samples)
    opened = open_source(source, settings, workspace, parent_origin.get("files", []))
    if opened is None:
        return None, parent

    is_local = isinstance(source, str | Path) and "://" not in description
    origin = opened.origin | {
        "source": str(Path(source).expanduser().absolute()) if is_local else description,
        "options": parent_origin.get("options") or user_options.non_defaults(),
        "files": parent_origin.get("files", []) + opened.origin.get("files", []),
        "contents": parent_origin.get("contents", []),
    }
    if parent is not None:
        origin["zones"] = sorted({*parent.manifest.time_zones(), *origin.get("zones", [])})
    if opened.one_end_flag and parent is None and settings.time_limit is None:
        settings = settings.model_copy(update={"time_limit": find_time_limit(opened, draft.runner)})
        origin["time_limit"] = settings.time_limit
    elif parent_origin.get("time_limit") is not None:
        origin.setdefault("time_limit", parent_origin["time_limit"])
        settings = settings.model_copy(update={"time_limit": origin["time_limit"]})
    if settings.env is not None:
        opened = replace(opened, environment=_named_environment(settings.env, opened.environment))
    opened = replace(opened, origin=origin, parts=[partial(read_repaired, part, settings) for part in opened.parts])
    if settings.clip_actions and not any(
        isinstance(leaf, Box) for spaces in opened.spaces.values() for leaf in leaves(spaces.action, "").values()
    ):
        raise InputError(f"{cure(clip_actions=...)} is for continuous actions, but these are choices. Leave it out.")
    if parent is not None:
        opened = _prepare_append(parent, opened, draft)
    draft.writer.write(opened.parts, opened.bytes_for_engine)
    index = draft.writer.index()
    stored_count = 0 if parent is None else len(parent.index)

    if len(index) > stored_count and origin["files"] == parent_origin.get("files", []):
        # A source without files, such as a DataFrame, is recognised by a hash of its episodes.
        content = content_hash(index[stored_count:])
        if content in parent_origin.get("contents", []):
            return None, parent
        opened.origin["contents"] = [*parent_origin.get("contents", []), content]
    if stored_count and not opened.has_user_ids and (settings.period or settings.max_gap):
        refuse_overlaps(index, stored_count)
    elif not opened.has_user_ids:
        refuse_repeated_rows(index, stored_count)
    return replace(opened, parts=()), parent


def _named_environment(name: str, stored: EnvironmentSpec | None) -> EnvironmentSpec:
    """The environment that the user named. It keeps the source's arguments if the ids match, ignoring modules."""
    is_same = stored is not None and stored.id.rpartition(":")[2] == name.rpartition(":")[2]
    return EnvironmentSpec(id=name, args=stored.args if stored and is_same else {})


def _with_saved_options(user_options: ImportOptions, origin: dict[str, Any]) -> ImportOptions:
    """For an append, the options in the parent's origin. The user may change only those that may differ by file."""
    if "options" not in origin:
        return user_options
    may_differ = set(_MAY_DIFFER_BY_FILE)
    if "resolved" not in origin:
        # An array source: its columns' roles are detected again for each file.
        may_differ.add("columns")
    for key, value in user_options.non_defaults().items():
        if key not in may_differ and value != origin["options"].get(key):
            raise InputError(
                f"Appending reuses the dataset's options, in which {key} is {origin['options'].get(key, 'not set')}. "
                f"Leave {cure(**{key: ...})} out, or import everything again without {cure(append=...)}."
            )
    overrides = {key: value for key, value in user_options.non_defaults().items() if key in may_differ}
    # Which episodes were taken from one source says nothing about the next.
    overrides.setdefault("split", None)
    resolved = origin.get("resolved", {})
    if resolved.get("columns", {}).get("time"):
        # Format 1 cut its periods in UTC, whatever offset the times had.
        resolved = {"timezone": "UTC"} | resolved
    if "columns" in resolved:
        # A role that is newer than the dataset has no column in it.
        resolved = resolved | {"columns": {role: [] for role in ROLES} | resolved["columns"]}
    return ImportOptions(**origin["options"] | resolved | overrides)


def _with_outcomes_of(parent: Dataset, options: ImportOptions, requested: list[str]) -> ImportOptions:
    """New episodes get the parent's outcomes, even where its other columns are found anew, as for arrays or a merge."""
    outcomes = list(parent.outcomes)
    keys = list(map(column_key, outcomes))
    for pattern in requested:
        for key in filter(None, map(column_key, [] if column_key(pattern) in keys else pattern.split(","))):
            if key not in keys and not fnmatch.filter(keys, key):
                raise InputError(
                    f"The episodes of {parent.reference} have no outcome {key!r}, so new ones cannot add it. Import "
                    f"everything again without {cure(append=...)}."
                )
    return options.model_copy(update={"columns": options.columns | {"outcome": outcomes}}) if outcomes else options


def _prepare_append(parent: Dataset, source: Source, draft: Draft) -> Source:
    """Puts the parent's files into the draft, and adapts the new source to the merged spaces and the unused ids."""
    spaces = common_spaces([parent.spaces, source.spaces])
    manifest = parent.manifest
    draft.writer.start_from(parent, spaces)
    taken_ids = parent.index["episode_id"].unique()
    suffix = f"@{(parent.version or 0) + 1}"
    return replace(
        source,
        parts=[
            partial(read_for_merging, part, spaces, taken_ids, suffix, source.has_user_ids) for part in source.parts
        ],
        origin=source.origin | {"parents": [parent_record(parent)]},
        environment=manifest.environment or source.environment,
        reference_scores=manifest.reference_scores or source.reference_scores,
    )
