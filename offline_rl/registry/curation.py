"""Filters, splits and merges datasets into new versions."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_jsonable_python

from offline_rl.cures import column_cure
from offline_rl.distributed.engine import Engine
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import locate_by_episode
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.registry.datasets import Reference, open_dataset, parent_record
from offline_rl.registry.drafts import Draft
from offline_rl.registry.version_queries import check_name
from offline_rl.sources.repairs import common_spaces, read_for_merging
from offline_rl.sources.robots.conventions import require_compatible_datasets, robot_records
from offline_rl.storage.continuing_task_detection import is_running_log
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes, episode_table
from offline_rl.storage.reader import ReadUnit, read_together
from offline_rl.storage.source_interface import PartContent, Source, SourcePart
from offline_rl.time_parsing import as_datetime, as_zone

_ORIGIN_KEYS_FOR_APPEND = ("options", "resolved", "time_limit", "files", "contents", "zones")


def filter_dataset(
    dataset: Reference,
    *,
    name: str | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    ids: Collection[str | int] | None = None,
    exclude_ids: Collection[str | int] | None = None,
    since: datetime | str | None = None,
    until: datetime | str | None = None,
    success: bool | None = None,
    unique: bool = False,
    top: float | None = None,
    engine: Engine = "auto",
) -> Dataset:
    """The episodes that meet every condition, as the next version of `name`: by default the dataset's own.

    Bounds are inclusive, except that an episode must start before `until`. `success` goes by the episodes' tag of
    that name. `unique` leaves out exact repeats. `top` keeps that fraction, by return, of what the other conditions
    leave. A time without a zone is in the dataset's own, or else in UTC.
    """
    parent = open_dataset(dataset)
    episodes = episode_table(parent.index)
    conditions: dict[str, Any] = {}
    keep = np.ones(len(episodes), bool)
    bounds = {
        "min_return": (min_return, "return", pc.greater_equal),
        "max_return": (max_return, "return", pc.less_equal),
        "min_length": (min_length, "length", pc.greater_equal),
        "max_length": (max_length, "length", pc.less_equal),
        "since": (None if since is None else _local_time(since, parent), "start_time", pc.greater_equal),
        "until": (None if until is None else _local_time(until, parent), "start_time", pc.less),
    }
    for key, (bound, column, compare) in bounds.items():
        if bound is not None:
            threshold = float(bound) if isinstance(bound, int) else bound
            keep &= compare(_require_column(episodes, column, parent), threshold).to_numpy()
            conditions[key] = bound
    for key, listed_ids, include in (("ids", ids, True), ("exclude_ids", exclude_ids, False)):
        if listed_ids is not None:
            conditions[key] = [str(listed_ids)] if isinstance(listed_ids, str | int) else list(map(str, listed_ids))
            keep &= _mask_of_ids(episodes, conditions[key], parent) == include
    if success is not None:
        keep &= _successes(parent) == success
        conditions["success"] = success
    if unique:
        keep &= ~episodes["repeated"].to_numpy()
        conditions["unique"] = True
    if top is not None:
        if not 0 < top <= 1:
            raise InputError(f"top is a fraction above 0 and at most 1, such as 0.1 for the best tenth; got {top}.")
        ranked = np.argsort(-_require_column(episodes, "return", parent).to_numpy(), kind="stable")
        best_first = ranked[keep[ranked]]
        top_count = math.ceil(round(top * keep.sum(), 6))
        keep[best_first[top_count:]] = False
        conditions["top"] = top
    if not conditions:
        raise InputError("Give at least one condition to filter by.")
    if not keep.any():
        raise InputError(f"No episode of {parent.reference} meets these conditions, so no version was made.")
    return _subset(parent, keep, name or _registered_name(parent), {"filter": conditions}, engine)


def split_dataset(
    dataset: Reference,
    *,
    fraction: float | None = None,
    seed: int | None = None,
    at: datetime | str | None = None,
    names: Sequence[str] | None = None,
    engine: Engine = "auto",
) -> tuple[Dataset, Dataset]:
    """Two datasets, by default NAME-train and NAME-test.

    The second gets a `fraction` of the episodes, drawn with `seed` (0 by default), or those that start `at` a time
    or later.
    """
    parent = open_dataset(dataset)
    episodes = episode_table(parent.index)
    names = names or [f"{_registered_name(parent)}-{side}" for side in ("train", "test")]
    if len(set(names)) != 2 or len(names) != 2:
        raise InputError("A split needs two different names.")
    for name in names:
        check_name(name)
    rule: dict[str, Any]
    if at is not None and fraction is None and seed is None:
        rule = {"at": _local_time(at, parent)}
        in_second = pc.greater_equal(_require_column(episodes, "start_time", parent), rule["at"]).to_numpy()
    elif at is None and fraction is not None and 0 < fraction < 1 and (seed or 0) >= 0:
        rule = {"fraction": fraction, "seed": seed or 0}
        shuffled = np.random.default_rng(rule["seed"]).permutation(pc.sort_indices(episodes["episode_id"]).to_numpy())
        in_second = np.isin(np.arange(len(episodes)), shuffled[: max(1, round(fraction * len(episodes)))])
    else:
        raise InputError("Split either by a fraction between 0 and 1, with a seed of 0 or more, or at a time.")
    if in_second.all() or not in_second.any():
        raise InputError(f"That would leave all {len(episodes):,} episodes of {parent.reference} on one side.")
    return (
        _subset(parent, ~in_second, names[0], {"split": rule | {"side": 0}}, engine),
        _subset(parent, in_second, names[1], {"split": rule | {"side": 1}}, engine),
    )


def merge_datasets(*datasets: Reference, name: str, engine: Engine = "auto") -> Dataset:
    """All the episodes of several datasets. An id that an earlier one has taken gets `~2`, `~3`, ... after it."""
    if len(datasets) < 2:
        raise InputError("Merging needs at least two datasets.")
    parents = [open_dataset(dataset) for dataset in datasets]
    require_compatible_datasets(parents)
    spaces = common_spaces(parent.spaces for parent in parents)
    parts: list[SourcePart] = []
    taken_ids = pa.array([], pa.string())
    for number, parent in enumerate(parents, 1):
        ids = parent.index["episode_id"].unique()
        clashes = ids.filter(pc.is_in(ids, taken_ids))
        taken_ids = pa.concat_arrays([taken_ids, ids])
        suffix = f"~{number}"
        renamed = pc.binary_join_element_wise(clashes, suffix, "")
        while pc.any(pc.is_in(renamed, taken_ids)).as_py():
            suffix += "~"
            renamed = pc.binary_join_element_wise(clashes, suffix, "")
        parts += [
            partial(read_for_merging, part, spaces, clashes, suffix, False)
            for part in _source_parts(parent, np.ones(len(ids), bool))
        ]
        taken_ids = pa.concat_arrays([taken_ids, renamed])

    environments = [parent.manifest.environment for parent in parents if parent.manifest.environment]
    scores = [parent.manifest.reference_scores for parent in parents if parent.manifest.reference_scores]
    same_environment = all(environment == environments[0] for environment in environments)
    agree = same_environment and all(score == scores[0] for score in scores)
    warnings = []
    if not agree:
        warnings.append("The datasets name different environments or reference scores, so the merged one has none.")
    outcomes = [set(parent.outcomes) for parent in parents]
    if unshared := sorted(set.union(*outcomes) - set.intersection(*outcomes)):
        warnings.append(
            f"Only some of the datasets have these outcomes, so the merged one lacks them: {listing(unshared)}."
        )
    origin: dict[str, Any] = {"format": "merge", "parents": [parent_record(parent) for parent in parents]}
    origin["zones"] = sorted({zone for parent in parents for zone in parent.manifest.time_zones()})
    # These hold the conventions, which later merges, appends and exports go by.
    origin["files"] = [record for parent in parents for record in robot_records(parent)]
    source = Source(
        parts=parts,
        decoded_bytes=sum(parent.decoded_bytes for parent in parents),
        origin=origin | _running_log_origin(parents),
        environment=environments[0] if environments and agree else None,
        warnings=warnings,
        reference_scores=scores[0] if scores and agree else None,
    )
    with Draft(name, engine) as draft:
        draft.runner.paths += [parent.path for parent in parents]
        return draft.commit(source)


def _registered_name(dataset: Dataset) -> str:
    if dataset.name is None:
        raise InputError(f"{dataset.path} is not registered, so the result needs a name.")
    return dataset.name


def _local_time(time: datetime | str, dataset: Dataset) -> datetime:
    zones = dataset.manifest.time_zones()
    return as_datetime(time, as_zone(zones[0]) if len(zones) == 1 else UTC)


def _require_column(episodes: pa.Table, column: str, dataset: Dataset) -> pa.ChunkedArray:
    """The column, which must have a value for every episode."""
    if count := episodes[column].null_count:
        raise InputError(
            f"{count:,} of the {len(episodes):,} episodes of {dataset.reference} have no {column.replace('_', ' ')}."
        )
    return episodes[column]


def _successes(dataset: Dataset) -> Array:
    """Whether each episode is marked as a success."""
    _, first_rows = np.unique(codes(dataset.index["episode_id"]), return_index=True)
    marks = [json.loads(tags or "{}").get("success") for tags in dataset.index["tags"].take(first_rows).to_pylist()]
    if unmarked := sum(mark not in (True, False) for mark in marks):
        raise InputError(
            f"{unmarked:,} of the {len(marks):,} episodes of {dataset.reference} have no mark of success. Import robot "
            f"data with {column_cure(success=...)}, or give each episode a tag called success."
        )
    return np.array(marks, bool)


def _mask_of_ids(episodes: pa.Table, ids: list[str], dataset: Dataset) -> Array:
    requested, existing = pa.array(ids, pa.string()), episodes["episode_id"]
    if unknown := requested.filter(pc.invert(pc.is_in(requested, existing))).to_pylist():
        raise InputError(
            f"{dataset.reference} has no episode {listing(unknown)}. Its ids are: {listing(existing.to_pylist(), 5)}."
        )
    mask: Array = pc.is_in(existing, requested).to_numpy()
    return mask


def _running_log_origin(parents: Sequence[Dataset]) -> dict[str, bool]:
    return {"running": True} if all(map(is_running_log, parents)) else {}


def _subset(parent: Dataset, keep: Array, name: str, operation: Mapping[str, Any], engine: str) -> Dataset:
    manifest = parent.manifest
    origin = {key: manifest.origin[key] for key in _ORIGIN_KEYS_FOR_APPEND if key in manifest.origin}
    origin |= {"format": next(iter(operation)), "parents": [parent_record(parent)], **to_jsonable_python(operation)}
    origin |= _running_log_origin([parent])
    source = Source(_source_parts(parent, keep), parent.decoded_bytes, origin, manifest.environment)
    with Draft(name, engine) as draft:
        draft.runner.paths.append(parent.path)
        return draft.commit(replace(source, reference_scores=manifest.reference_scores))


def _source_parts(dataset: Dataset, keep: Array) -> list[SourcePart]:
    """One part per file that has a selected episode. `keep` is a mask over the dataset's episodes."""
    bounds = np.cumsum([len(rows) for _, rows in dataset.files_with_rows()])
    file_masks = np.split(keep[codes(dataset.index["episode_id"])], bounds[:-1])
    return [
        partial(_read_selected, units, mask)
        for units, mask in zip(dataset.units_by_file(), file_masks, strict=True)
        if mask.any()
    ]


def _read_selected(units: Sequence[ReadUnit], keep: Array) -> PartContent:
    block = read_together(units).select(keep)
    return PartContent([(block, locate_by_episode(block))])
