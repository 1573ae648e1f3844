"""Which episodes a job keeps out of training, to judge the policy by."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import field_validator

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.registry.datasets import open_dataset
from offline_rl.settings import Settings
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes
from offline_rl.times import duration_in_microseconds

_NEGLIGIBLE_SHARE = 0.05


class LastPeriod(Settings):
    last: str

    @field_validator("last")
    @classmethod
    def _is_a_period(cls, text: str) -> str:
        duration_in_microseconds(text)
        return text


Holdout = float | LastPeriod | str | None


@dataclass(frozen=True)
class HoldoutSet:
    dataset: Dataset
    chosen: Array
    """A flag per row of its index."""
    held_out: bool = False
    trained_on: bool = False
    left_out: int = 0
    running: bool = False
    """Whether the policy was trained on a running log, so that these are periods too unless they terminate."""


def as_holdout(given: Any) -> Holdout:
    if isinstance(given, dict):
        return LastPeriod(**given)
    if isinstance(given, int | float) and not 0 < given < 1:
        raise ValueError(f"a fraction must be above 0 and below 1, got {given}")
    if isinstance(given, str) and (share := re.fullmatch(r"(0?\.\d+)|(\d+(?:\.\d+)?) ?%", given.strip())):
        return as_holdout(float(share[1]) if share[1] else float(share[2]) / 100)
    if given is None or isinstance(given, float | LastPeriod | str):
        return given
    raise ValueError(f"expected a fraction, {{last: 28d}} or a dataset, got {given!r}")


def split_holdout(dataset: Dataset, holdout: Holdout) -> tuple[Array, HoldoutSet | None]:
    """A flag for each row of the index that is trained on, and what is held out."""
    everything = np.ones(len(dataset.index), bool)
    if holdout is None:
        return everything, None
    if isinstance(holdout, str):
        other = open_dataset(holdout)
        return everything, HoldoutSet(other, np.ones(len(other.index), bool), held_out=True)
    held = _latest(dataset, holdout) if isinstance(holdout, LastPeriod) else _by_hash(dataset, holdout)
    if held.all() or not held.any():
        raise InputError(
            f"evaluation.holdout would hold out {'all' if held.any() else 'none'} of the "
            f"{dataset.manifest.statistics.episodes:,} episodes of {dataset.reference}. Change it."
        )
    return ~held, HoldoutSet(dataset, held, held_out=True)


def ids_digest(dataset: Dataset) -> str:
    """With the fingerprint, it decides every holdout."""
    pairs = pc.binary_join_element_wise(
        *(dataset.index[name].cast(pa.large_binary()) for name in ("digest", "episode_id")),
        pa.scalar(b"", pa.large_binary()),
    )
    times = dataset.index["start_time"].cast(pa.int64()).fill_null(0).to_numpy()
    return hashlib.sha256(b"\0".join(pairs.to_pylist()) + times.tobytes()).hexdigest()[:32]


def seen_in(judged: pa.Table, trained: pa.Table) -> bool:
    """Whether some of an index's trajectories were trained on. Short ones repeat by chance, even under one id."""

    def keys(index: pa.Table, shift: int = 0) -> pa.ChunkedArray:
        ids = index["episode_id"].cast(pa.binary()).take(np.roll(np.arange(len(index)), shift))
        return pc.binary_join_element_wise(index["digest"].cast(pa.binary()), ids, b"")

    known = keys(trained)
    share, by_chance = (pc.is_in(keys(judged, shift), known).to_numpy().mean() for shift in (0, 1))
    return bool(share > min(0.5, 2 * by_chance + _NEGLIGIBLE_SHARE))


def _by_hash(dataset: Dataset, fraction: float) -> Array:
    """An episode's side depends on its id alone, so it stays there as data is appended."""
    ids = dataset.index["episode_id"].to_pylist()
    digests = b"".join(hashlib.blake2b(own.encode(), digest_size=8).digest() for own in ids)
    return np.asarray(np.frombuffer(digests, "<u8") / 2.0**64 < fraction)


def _latest(dataset: Dataset, period: LastPeriod) -> Array:
    index = dataset.index
    if index["start_time"].null_count:
        raise InputError(
            f"evaluation.holdout names a period, but episodes of {dataset.reference} have no time. "
            "Import them with --column time=COLUMN, or hold out a fraction."
        )
    starts, episodes = index["start_time"].cast(pa.int64()).to_numpy(), codes(index["episode_id"])
    newest = max(starts.max(), index["end_time"].cast(pa.int64()).fill_null(starts.max()).to_numpy().max())
    earlier = starts <= newest - duration_in_microseconds(period.last)
    return np.asarray(np.bincount(episodes, earlier) == 0)[episodes]
