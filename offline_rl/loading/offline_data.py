"""`OfflineData`: the loader's public interface, for custom training loops."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import torch

from offline_rl.connectors.action_chunk import SINGLE_ACTION, ActionChunk
from offline_rl.connectors.batch import Batch, Sequences, unstack_batch
from offline_rl.distributed.engine import Engine
from offline_rl.distributed.ray_session import ray_session
from offline_rl.errors import InputError
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.data_spec import describe_data
from offline_rl.loading.piece_fitting import fit_pieces
from offline_rl.loading.read_plan import ReadPosition
from offline_rl.registry.datasets import Reference, open_dataset
from offline_rl.settings_base import memory_bytes


class OfflineData:
    """The steps of those agents of a dataset that share their spaces, through the learner pipeline.

    Without `connectors`, observations and actions stay as they were recorded. With them, even an empty list, the
    default pieces apply as in training. The pieces are copied; `self.connectors` holds the fitted ones.
    """

    def __init__(
        self,
        dataset: Reference,
        *,
        connectors: Any = None,
        agents: str | Sequence[str] = "*",
        discount: float = 0.99,
        sequences: Sequences | None = None,
        look_back: int = 0,
        next_actions: bool = False,
        action_chunk: ActionChunk | Mapping[str, int] | None = None,
        one_hot_up_to: int | None = None,
        engine: Engine = "auto",
        memory: int | str = "2GB",
        device: torch.device | str = "cpu",
    ) -> None:
        self.spec = describe_data(
            open_dataset(dataset),
            connectors=connectors,
            agents=agents,
            discount=discount,
            sequences=sequences,
            look_back=look_back,
            next_actions=next_actions,
            one_hot_up_to=one_hot_up_to,
            engine=engine,
            memory=memory_bytes(memory),
            chunk=ActionChunk(**dict(action_chunk or SINGLE_ACTION)),
        )
        self._device = torch.device(device)
        self.connectors = self.spec.connectors.to(self._device)

    @cached_property
    def loader(self) -> DataLoader:
        """The first use fits the pieces, and reads data that fits in memory."""
        loader = fit_pieces(self.spec, self._device)
        loader.preload()
        return loader

    def batches(self, batch_size: int, *, seed: int = 0, epochs: int | None = None) -> Generator[Batch]:
        """Batches of `batch_size` rows, without end unless `epochs` is given. Each epoch covers every step."""
        if batch_size < 1 or seed < 0 or (epochs is not None and epochs < 1):
            raise InputError("batch_size and epochs must be at least 1, and seed at least 0.")
        return self._batches(batch_size, seed, epochs)

    def _batches(self, batch_size: int, seed: int, epochs: int | None) -> Generator[Batch]:
        with ExitStack() as session:
            session.enter_context(ray_session())
            # This generator may live long, and should then not keep another verb's Ray up.
            if not self.loader.streams_through_ray:
                session.close()
            with closing(self.loader.chunks(batch_size, seed, ReadPosition(), epochs)) as chunks:
                for chunk in chunks:
                    yield from unstack_batch(chunk.batches)
