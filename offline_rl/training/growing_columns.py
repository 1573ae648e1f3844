"""Hides the columns that only ever grow over a running log, such as an hour meter, a counter or a timestamp.

Once the policy is deployed, they only take values that it was never trained or judged on.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.connectors.module_pipelines import total_context
from offline_rl.connectors.observation_pieces import MeanStdFilter
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.read_plan import ShardSlice

_MIN_RISES = 3
"""A setting that was raised once or twice is no meter."""


class _Stretch(NamedTuple):
    """Consecutive steps of one trajectory."""

    stream: tuple[str | None, str]
    """Its group and agent."""
    start_time: int
    features: Tensor
    """[steps, width]"""


def hide_growing_columns(loader: DataLoader) -> None:
    for position, piece in enumerate(loader.spec.connectors.env_to_module):
        if isinstance(piece, MeanStdFilter) and piece.width:
            piece.hide(_growing_columns(piece, position, loader))


def _growing_columns(piece: MeanStdFilter, position: int, loader: DataLoader) -> Tensor:
    """bool [width]: those that rise, and never fall within an episode or on to the group's next."""
    never_falls = torch.ones(piece.width, dtype=torch.bool)
    ends: dict[tuple[str | None, str], list[tuple[int, Tensor, Tensor]]] = {}
    for stream, start_time, features in _stretches(piece, position, loader):
        changes = features.diff(dim=0)
        never_falls &= (changes >= 0).all(dim=0)
        if not never_falls.any():
            return never_falls
        ends.setdefault(stream, []).append((start_time, features[[0, -1]], (changes > 0).sum(dim=0)))
    rises = torch.zeros_like(never_falls)
    for stretches in ends.values():
        _, first_and_last, rises_within = zip(*sorted(stretches, key=lambda stretch: stretch[0]), strict=True)
        between = torch.cat(first_and_last).diff(dim=0)[1::2]
        never_falls &= (between >= 0).all(dim=0)
        rises |= sum(rises_within) + (between > 0).sum(dim=0) >= _MIN_RISES
    return never_falls & rises


def _stretches(piece: MeanStdFilter, position: int, loader: DataLoader) -> Iterator[_Stretch]:
    """In stored order. It reads shard by shard, since batches do not say which episode a row is from."""
    reader, stages = loader.spec.reader, loader.spec.connectors.input_stages[:position]
    look_back, _ = total_context(stages)
    for index, shard in enumerate(reader.shards):
        trajectories = shard.unit.trajectories.filter(reader.row_format.agent_numbers(shard.unit) >= 0)
        streams = list(zip(trajectories["group"].to_pylist(), trajectories["agent"].to_pylist(), strict=True))
        start_times = trajectories["start_time"].cast(pa.int64()).fill_null(0).to_pylist()
        pool = reader.read([ShardSlice(index, 0, shard.samples)], loader.device)
        rows = pool.is_owned.nonzero().squeeze(1)
        windows = loader.spec.batch_maker.steps(pool, rows, stages)
        features = torch.cat([piece.columns(window)[:, 0].cpu() for window in windows])
        # A frame stack is padded at an episode's first steps.
        usable = (pool.columns["mask"][rows] & (pool.columns["step"][rows] >= look_back)).cpu()
        sizes = [len(rows)] if shard.is_segment else (reader.row_format.lengths_in(shard.unit) + 1).tolist()
        for stream, start_time, values, is_usable in zip(
            streams, start_times, features.split(sizes), usable.split(sizes), strict=True
        ):
            if is_usable.any():
                yield _Stretch(stream, start_time, values[is_usable])
