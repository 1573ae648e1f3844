"""Shuffled, prefetched batches from a dataset."""

import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from offline_rl.connectors.batch import Batch, Sequences, map_tensors, stack_batches, unstack_batch
from offline_rl.connectors.connectors import Connectors, make_connectors
from offline_rl.connectors.mapping import matches
from offline_rl.connectors.piece import Setup
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.connectors.window import Window
from offline_rl.errors import InputError
from offline_rl.loading.batching import CHUNK_BYTES, BatchMaker
from offline_rl.loading.episode_columns import EpisodeColumns
from offline_rl.loading.feed import Chunk
from offline_rl.loading.plan import Portion, Position, ReadPlan, Seat
from offline_rl.loading.pool import Pool
from offline_rl.loading.prefetch import prefetched
from offline_rl.loading.rows import row_format
from offline_rl.loading.selection import Selection
from offline_rl.loading.shelf import Shelf
from offline_rl.loading.upload import CAPTURE_LOCK, upload
from offline_rl.registry.datasets import Reference, open_dataset
from offline_rl.storage.engine import Engine
from offline_rl.storage.ray_session import session_for

_MOST_BATCHES_PER_CHUNK = 64
_MOST_ROWS_IN_ORDER = 4096


def memory_bytes(memory: int | str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(memory))
    except ValidationError:
        raise InputError(f"{memory!r} is not an amount of memory. Write it like 500MB or 2GB.") from None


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
        one_hot_up_to: int | None = None,
        engine: Engine = "auto",
        memory: int | str = "2GB",
        device: torch.device | str = "cpu",
        selection: Selection | None = None,
    ) -> None:
        self.dataset = open_dataset(dataset)
        self.agents = self._select(agents)
        selection = selection or Selection(np.ones(len(self.dataset.index), bool))
        self.spaces = selection.spaces or self.dataset.spaces[self.agents[0]]
        self.connectors = (
            Connectors(defaults=["learner"])
            if connectors is None
            else make_connectors(connectors, self.spaces, DEFAULTS)
        )
        self._format = row_format(self.dataset, self.agents, self.connectors.reads, selection)
        if not self.has_rewards:
            self.connectors.keep_only_what_serves(())
        shapes = {name: self._format.columns[name][1] for name in self.connectors.reads}
        self.connectors.build(
            Setup(self.spaces.observation, self.spaces.action, self.agents, discount, shapes, one_hot_up_to), look_back
        )
        self._device = torch.device(device)
        self.connectors.to(self._device).requires_grad_(False)
        index = self.dataset.index.filter(selection.chosen)
        if not (ends := index.filter(pc.is_in(index["agent"], pa.array(self.agents)))["end"]):
            raise InputError(f"None of the chosen episodes has the agent {self.agents[0]!r}.")
        open_ends = pc.any(pc.not_equal(ends, "terminated")).as_py()
        self._maker = BatchMaker(self.connectors, sequences, self._format.row_bytes, open_ends, next_actions)
        self._shelf = Shelf(selection.of(self.dataset), self._format, self._maker.context, memory_bytes(memory), engine)
        self._episode_columns = EpisodeColumns(self._maker, self._shelf.parts)
        self.engine = self._shelf.engine
        self._plan = self._shelf.plan(Seat())
        self._pool: Pool | None = None
        self._fitted = self._prepared = False

    @property
    def resident(self) -> bool:
        """Whether the data is read once and stays in memory."""
        return self._plan.resident

    @property
    def has_rewards(self) -> bool:
        return "reward" in self._format.columns

    @property
    def has_action_masks(self) -> bool:
        return "action_mask" in self._format.columns

    def _select(self, agents: str | Sequence[str]) -> list[str]:
        known = self.dataset.manifest.agents
        chosen = [agent for agent in known if matches(agent, [agents] if isinstance(agents, str) else agents)]
        if not chosen:
            raise InputError(f"No agent of the dataset matches {agents!r}. Its agents are: {', '.join(known)}.")
        for agent in chosen:
            if known[agent] != known[chosen[0]]:
                raise InputError(
                    f"The agents {chosen[0]!r} and {agent!r} have different spaces, so they cannot share batches or a "
                    "module. Choose agents that are alike."
                )
        return chosen

    def prepare(self) -> None:
        """Fits the pieces, and loads data that fits in memory. The first batch does this if nobody has."""
        if self._prepared:
            return
        with session_for(self.engine):
            self.fit()
            if self.resident:
                self._read(self._plan.windows(0)[0], len(self._maker.stages))
        self._prepared = True

    def fit(self, fitted: Connectors | None = None, targets: Mapping[str, torch.Tensor] | None = None) -> None:
        """If given, `fitted` has the state of the input and action pieces, and `targets` that of the others."""
        if self._fitted:
            return
        if fitted is not None:
            self.connectors.env_to_module.load_state_dict(fitted.env_to_module.state_dict())
            self.connectors.module_to_env.load_state_dict(fitted.module_to_env.state_dict())
        if targets is not None:
            self.connectors.learner.load_state_dict(targets)
        with session_for(self.engine):
            for number, stage in enumerate(self._maker.stages):
                if (targets if stage.piece.pipeline == "learner" else fitted) is None:
                    stage.piece.fit(partial(self._every_step, number))
                self._episode_columns.survey(number + 1, partial(self._shelf.pools_of_segments, self._device))
        self._fitted = True

    def ready_to_travel(self, learners: int) -> None:
        """Keeps what was fitted and drops the rows, before this is sent to learners in other processes."""
        self._pool, self._prepared = None, False
        self._shelf.ready_to_travel(learners)

    def take_seat(self, seat: Seat, device: torch.device, batch_size: int) -> tuple[int, int]:
        """From now on the batches are this learner's share of each, on its device.

        Returns where its rows start among those of a whole batch, and how many that has.
        """
        length = self._maker.length
        self._plan, self._device = self._shelf.plan(seat, samples := math.ceil(batch_size / length)), device
        self.connectors.to(device)
        return seat.share_of(samples).start * length, samples * length

    def every_step(self, raw: bool = False) -> Iterator[Window]:
        """As all the pieces, which must be fitted, leave it; or if `raw`, as it was recorded."""
        with session_for(self.engine):
            yield from self._every_step(0 if raw else len(self._maker.stages))

    def _every_step(self, number: int) -> Iterator[Window]:
        stages = self._maker.stages
        reader = stages[number] if number < len(stages) else None
        for portions in self._plan.windows(0):
            pool = self._read(portions, number)
            yield from self._maker.steps(pool, torch.nonzero(pool.own).squeeze(1), stages[:number], reader)
            del pool

    def _read(self, portions: Sequence[Portion], stages: int) -> Pool:
        """With the columns that the first `stages` stages add to a pool."""
        pool = self._pool or self._shelf.read(portions, self._device)
        self._episode_columns.add_to(pool, stages)
        self._pool = pool if self.resident else None
        return pool

    def in_order(self) -> Iterator[Batch]:
        """Every step exactly once, in batches of no particular size."""
        with session_for("local" if self.resident else self.engine):
            self.prepare()
            for portions in self._plan.windows(0):
                pool = self._pool or self._read(portions, len(self._maker.stages))
                samples = min(CHUNK_BYTES // self._maker.sample_bytes, _MOST_ROWS_IN_ORDER // self._maker.length)
                for rows in pool.starts(self._maker.length).split(max(1, samples)):
                    if len(rows):
                        yield self._maker.gather(pool, rows)

    def batches(self, batch_size: int, *, seed: int = 0, epochs: int | None = None) -> Generator[Batch]:
        """Batches of `batch_size` rows, without end unless `epochs` is given. Each epoch covers every step."""
        if batch_size < 1 or seed < 0 or (epochs is not None and epochs < 1):
            raise InputError("batch_size and epochs must be at least 1, and seed at least 0.")
        chunks = self.chunks(batch_size, seed, Position(), epochs)
        return (batch for chunk in chunks for batch in unstack_batch(chunk.batches))

    def chunks(self, batch_size: int, seed: int, start: Position, epochs: int | None = None) -> Generator[Chunk]:
        """The batches from `start` on."""
        # Ray's processes die with the thread that started them, so it must be this one and not a prefetching one.
        with session_for("local" if self.resident else self.engine):
            self.prepare()
            plan = replace(self._plan, seed=seed)
            samples = len(plan.seat.share_of(math.ceil(batch_size / self._maker.length)))
            yield from prefetched(self._chunks(plan, samples, start, epochs), ahead=2, device=self._device)

    def _pools(self, plan: ReadPlan, start: Position, epochs: int | None) -> Generator[tuple[int, int, Pool]]:
        lasting = plan.windows(0) if self.resident else None
        for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
            for window, portions in enumerate(lasting or plan.windows(epoch)):
                if (epoch, window) >= start[:2]:
                    yield epoch, window, self._pool or self._read(portions, len(self._maker.stages))

    def _chunks(self, plan: ReadPlan, samples: int, start: Position, epochs: int | None) -> Generator[Chunk]:
        """Many batches are gathered and run through the pieces at once."""
        per_chunk = min(max(1, CHUNK_BYTES // (max(samples, 1) * self._maker.sample_bytes)), _MOST_BATCHES_PER_CHUNK)
        pools, starts = self._pools(plan, start, epochs), None
        with closing(pools if self.resident else prefetched(pools, ahead=1, device=self._device)) as ready:
            for epoch, window, pool in ready:
                # Finding them waits for a GPU to finish all its work.
                starts = starts if self.resident and starts is not None else pool.starts(self._maker.length)
                if not samples:
                    yield from itertools.repeat(Chunk(stack_batches(self._maker.padding(pool, 1), 1), [start]))
                done = start.batch if (epoch, window) == start[:2] else 0
                if len(starts):
                    order = upload({"": plan.batches(epoch, window, len(starts), samples)}, self._device)[""]
                    # A resumed run gets the same chunks, since a batch's place in memory can change how sums round.
                    for first in range(done - done % per_chunk, len(order), per_chunk):
                        chosen, skipped = order[first : first + per_chunk], max(done - first, 0)
                        if numbers := range(first + skipped + 1, first + len(chosen) + 1):
                            batches = map_tensors(itemgetter(slice(skipped, None)), self._gather(pool, starts, chosen))
                            yield Chunk(batches, [Position(epoch, window, number) for number in numbers])
                elif plan.seat.learners > 1 and not done:
                    yield Chunk(stack_batches(self._maker.padding(pool, samples), 1), [Position(epoch, window, 1)])
                del pool

    def _gather(self, pool: Pool, starts: torch.Tensor, chosen: torch.Tensor) -> Batch:
        with CAPTURE_LOCK if chosen.is_cuda else nullcontext():
            return stack_batches(self._maker.gather(pool, starts.take(chosen.flatten())), len(chosen))
