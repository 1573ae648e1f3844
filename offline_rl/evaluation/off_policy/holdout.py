"""The holdout: episodes that a job keeps out of training, for off-policy evaluation."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import field_validator

from offline_rl.cures import column_cure
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.registry.datasets import open_dataset
from offline_rl.settings_base import Settings
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.index import codes
from offline_rl.time_parsing import duration_in_microseconds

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
    """A mask over the rows of the dataset's index."""
    held_out: bool = False
    trained_on: bool = False
    left_out: int = 0
    doubts: tuple[str, ...] = ()
    """Why else no estimate on these episodes can be trusted."""
    running: bool = False
    """Whether the policy was trained on a running log, so that these are periods too unless they terminate."""


def as_holdout(setting: Any) -> Holdout:
    if isinstance(setting, dict):
        return LastPeriod(**setting)
    if isinstance(setting, int | float) and not 0 < setting < 1:
        raise ValueError(f"a fraction must be above 0 and below 1, got {setting}")
    if isinstance(setting, str) and (match := re.fullmatch(r"(0?\.\d+)|(\d+(?:\.\d+)?) ?%", setting.strip())):
        fraction, percent = match.groups()
        return as_holdout(float(fraction) if fraction else float(percent) / 100)
    if setting is None or isinstance(setting, float | LastPeriod | str):
        return setting
    raise ValueError(f"expected a fraction, {{last: 28d}} or a dataset, got {setting!r}")


def split_holdout(dataset: Dataset, holdout: Holdout) -> tuple[Array, HoldoutSet | None]:
    """A mask of the index's rows that are trained on, and the held-out set."""
    all_rows = np.ones(len(dataset.index), bool)
    if holdout is None:
        return all_rows, None
    if isinstance(holdout, str):
        holdout_dataset = open_dataset(holdout)
        return all_rows, HoldoutSet(holdout_dataset, np.ones(len(holdout_dataset.index), bool), held_out=True)
    held_out = (
        _by_last_period(dataset, holdout) if isinstance(holdout, LastPeriod) else episode_positions(dataset) < holdout
    )
    if held_out.all() or not held_out.any():
        raise InputError(
            f"evaluation.holdout would hold out {'all' if held_out.any() else 'none'} of the "
            f"{dataset.manifest.statistics.episodes:,} episodes of {dataset.reference}. Change it."
        )
    return ~held_out, HoldoutSet(dataset, held_out, held_out=True)


def ids_digest(dataset: Dataset) -> str:
    """A digest of the episodes' ids and start times. With the fingerprint, it determines every holdout split."""
    pairs = pc.binary_join_element_wise(
        *(dataset.index[name].cast(pa.large_binary()) for name in ("digest", "episode_id")),
        pa.scalar(b"", pa.large_binary()),
    )
    times = dataset.index["start_time"].cast(pa.int64()).fill_null(0).to_numpy()
    return hashlib.sha256(b"\0".join(pairs.to_pylist()) + times.tobytes()).hexdigest()[:32]


def trajectory_keys(index: pa.Table, shift: int = 0) -> pa.ChunkedArray:
    """Each row's digest, joined with the episode id of the row that is `shift` before it."""
    ids = index["episode_id"].cast(pa.binary()).take(np.roll(np.arange(len(index)), shift))
    return pc.binary_join_element_wise(index["digest"].cast(pa.binary()), ids, b"")


def seen_in(evaluated: pa.Table, trained: pa.Table) -> bool:
    """Whether some evaluated trajectories were trained on. Short ones can match by chance, even with the same id."""
    trained_keys = trajectory_keys(trained)
    # Pairing each digest with its neighbour's id measures how often keys match by chance.
    share, by_chance = (pc.is_in(trajectory_keys(evaluated, shift), trained_keys).to_numpy().mean() for shift in (0, 1))
    return bool(share > min(0.5, 2 * by_chance + _NEGLIGIBLE_SHARE))


def episode_positions(dataset: Dataset, salt: bytes = b"") -> Array:
    """A number from 0 to 1 for each row. It depends only on the episode's id, so appending data moves no episode."""
    ids = dataset.index["episode_id"].to_pylist()
    digests = b"".join(hashlib.blake2b(episode_id.encode(), digest_size=8, salt=salt).digest() for episode_id in ids)
    return np.asarray(np.frombuffer(digests, "<u8") / 2.0**64)


def _by_last_period(dataset: Dataset, period: LastPeriod) -> Array:
    index = dataset.index
    if index["start_time"].null_count:
        raise InputError(
            f"evaluation.holdout names a period, but episodes of {dataset.reference} have no time. "
            f"Import them with {column_cure(time=...)}, or hold out a fraction."
        )
    starts = index["start_time"].cast(pa.int64()).to_numpy()
    episodes = codes(index["episode_id"])
    newest = max(starts.max(), index["end_time"].cast(pa.int64()).fill_null(starts.max()).to_numpy().max())
    earlier = starts <= newest - duration_in_microseconds(period.last)
    return np.asarray(np.bincount(episodes, earlier) == 0)[episodes]
