"""New versions made from the episodes of others."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_jsonable_python

from offline_rl.distributed.engine import Engine
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import by_episode
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.registry.catalogue import check_name
from offline_rl.registry.datasets import Reference, open_dataset, parent_record
from offline_rl.registry.drafts import Draft
from offline_rl.sources.repairs import common_spaces, joined
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes, episode_table
from offline_rl.storage.reader import ReadUnit, read_together
from offline_rl.storage.running_log import is_running_log
from offline_rl.storage.source import PartContent, Source, SourcePart
from offline_rl.times import as_moment

_NEEDED_TO_APPEND = ("options", "resolved", "time_limit", "files", "contents")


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
    unique: bool = False,
    top: float | None = None,
    engine: Engine = "auto",
) -> Dataset:
    """The episodes that meet every condition, as the next version of `name`: by default the dataset's own.

    Bounds are inclusive, except that an episode must start before `until`. `unique` leaves out exact repeats. `top`
    keeps that fraction, by return, of what the other conditions leave.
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
        "since": (None if since is None else as_moment(since), "start_time", pc.greater_equal),
        "until": (None if until is None else as_moment(until), "start_time", pc.less),
    }
    for key, (bound, column, compare) in bounds.items():
        if bound is not None:
            keep &= compare(
                _known(episodes, column, parent), float(bound) if isinstance(bound, int) else bound
            ).to_numpy()
            conditions[key] = bound
    for key, chosen, wanted in (("ids", ids, True), ("exclude_ids", exclude_ids, False)):
        if chosen is not None:
            conditions[key] = [str(own) for own in ([chosen] if isinstance(chosen, str | int) else chosen)]
            keep &= _listed(episodes, conditions[key], parent) == wanted
    if unique:
        keep &= ~episodes["repeated"].to_numpy()
        conditions["unique"] = True
    if top is not None:
        if not 0 < top <= 1:
            raise InputError(f"top is a fraction above 0 and at most 1, such as 0.1 for the best tenth; got {top}.")
        ranked = np.argsort(-_known(episodes, "return", parent).to_numpy(), kind="stable")
        keep[ranked[keep[ranked]][math.ceil(round(top * keep.sum(), 6)) :]] = False
        conditions["top"] = top
    if not conditions:
        raise InputError("Give at least one condition to filter by.")
    if not keep.any():
        raise InputError(f"No episode of {parent.reference} meets these conditions, so no version was made.")
    return _subset(parent, keep, name or _own_name(parent), {"filter": conditions}, engine)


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
    names = names or [f"{_own_name(parent)}-{side}" for side in ("train", "test")]
    if len(set(names)) != 2 or len(names) != 2:
        raise InputError("A split needs two different names.")
    for name in names:
        check_name(name)
    how: dict[str, Any]
    if at is not None and fraction is None and seed is None:
        how = {"at": as_moment(at)}
        second = pc.greater_equal(_known(episodes, "start_time", parent), how["at"]).to_numpy()
    elif at is None and fraction is not None and 0 < fraction < 1 and (seed or 0) >= 0:
        how = {"fraction": fraction, "seed": seed or 0}
        drawn = np.random.default_rng(how["seed"]).permutation(pc.sort_indices(episodes["episode_id"]).to_numpy())
        second = np.isin(np.arange(len(episodes)), drawn[: max(1, round(fraction * len(episodes)))])
    else:
        raise InputError("Split either by a fraction between 0 and 1, with a seed of 0 or more, or at a time.")
    if second.all() or not second.any():
        raise InputError(f"That would leave all {len(episodes):,} episodes of {parent.reference} on one side.")
    return (
        _subset(parent, ~second, names[0], {"split": how | {"side": 0}}, engine),
        _subset(parent, second, names[1], {"split": how | {"side": 1}}, engine),
    )


def merge_datasets(*datasets: Reference, name: str, engine: Engine = "auto") -> Dataset:
    """All the episodes of several datasets. An id that an earlier one has taken gets `~2`, `~3`, ... after it."""
    if len(datasets) < 2:
        raise InputError("Merging needs at least two datasets.")
    parents = [open_dataset(own) for own in datasets]
    spaces = common_spaces(own.spaces for own in parents)
    parts: list[SourcePart] = []
    taken = pa.array([], pa.string())
    for number, parent in enumerate(parents, 1):
        ids, suffix = parent.index["episode_id"].unique(), f"~{number}"
        clashes = ids.filter(pc.is_in(ids, taken))
        taken = pa.concat_arrays([taken, ids])
        while pc.any(pc.is_in(renamed := pc.binary_join_element_wise(clashes, suffix, ""), taken)).as_py():
            suffix += "~"
        parts += [
            partial(joined, part, spaces, clashes, suffix, False) for part in _parts(parent, np.ones(len(ids), bool))
        ]
        taken = pa.concat_arrays([taken, renamed])

    environments = [own.manifest.environment for own in parents if own.manifest.environment]
    scores = [own.manifest.reference_scores for own in parents if own.manifest.reference_scores]
    agree = all(own == environments[0] for own in environments) and all(own == scores[0] for own in scores)
    source = Source(
        parts,
        sum(own.decoded_bytes for own in parents),
        {"format": "merge", "parents": [parent_record(parent) for parent in parents]} | _running(parents),
        environments[0] if environments and agree else None,
        [] if agree else ["The datasets name different environments or reference scores, so the merged one has none."],
        scores[0] if scores and agree else None,
    )
    with Draft(name, engine) as draft:
        draft.runner.paths += [own.path for own in parents]
        return draft.commit(source)


def _own_name(dataset: Dataset) -> str:
    if dataset.name is None:
        raise InputError(f"{dataset.path} is not registered, so the result needs a name.")
    return dataset.name


def _known(episodes: pa.Table, column: str, dataset: Dataset) -> pa.ChunkedArray:
    if count := episodes[column].null_count:
        raise InputError(
            f"{count:,} of the {len(episodes):,} episodes of {dataset.reference} have no {column.replace('_', ' ')}."
        )
    return episodes[column]


def _listed(episodes: pa.Table, ids: list[str], dataset: Dataset) -> Array:
    asked, known = pa.array(ids, pa.string()), episodes["episode_id"]
    if unknown := asked.filter(pc.invert(pc.is_in(asked, known))).to_pylist():
        raise InputError(
            f"{dataset.reference} has no episode {listing(unknown)}. Its ids are: {listing(known.to_pylist(), 5)}."
        )
    listed: Array = pc.is_in(known, asked).to_numpy()
    return listed


def _running(parents: Sequence[Dataset]) -> dict[str, bool]:
    return {"running": True} if all(map(is_running_log, parents)) else {}


def _subset(parent: Dataset, keep: Array, name: str, how: Mapping[str, Any], engine: str) -> Dataset:
    manifest = parent.manifest
    origin = {key: manifest.origin[key] for key in _NEEDED_TO_APPEND if key in manifest.origin}
    origin |= {"format": next(iter(how)), "parents": [parent_record(parent)], **to_jsonable_python(how)}
    origin |= _running([parent])
    source = Source(_parts(parent, keep), parent.decoded_bytes, origin, manifest.environment)
    with Draft(name, engine) as draft:
        draft.runner.paths.append(parent.path)
        return draft.commit(replace(source, reference_scores=manifest.reference_scores))


def _parts(dataset: Dataset, keep: Array) -> list[SourcePart]:
    """`keep` has a flag per episode."""
    bounds = np.cumsum([len(rows) for _, rows in dataset.files_with_rows()])
    flags = np.split(keep[codes(dataset.index["episode_id"])], bounds[:-1])
    return [
        partial(_read_kept, units, own) for units, own in zip(dataset.units_by_file(), flags, strict=True) if own.any()
    ]


def _read_kept(units: Sequence[ReadUnit], keep: Array) -> PartContent:
    block = read_together(units).select(keep)
    return PartContent([(block, by_episode(block))])
