"""Shuffled, prefetched batches from a dataset."""

import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from offline_rl.connectors.batch import Batch, Sequences, split_batch
from offline_rl.connectors.connectors import Connectors, Stage, make_connectors
from offline_rl.connectors.mapping import matches
from offline_rl.connectors.piece import Setup
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.connectors.window import Window
from offline_rl.errors import InputError
from offline_rl.loading.batching import CHUNK_BYTES, BatchMaker
from offline_rl.loading.plan import Position, ReadPlan
from offline_rl.loading.pool import Pool
from offline_rl.loading.prefetch import prefetched
from offline_rl.loading.rows import decode, row_format
from offline_rl.registry.datasets import open_dataset
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.engine import Engine, choose_engine, run_tasks
from offline_rl.storage.ray_session import session_for

_TASK_BYTES = 16 * 2**20
_MOST_BATCHES_PER_CHUNK = 64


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
        dataset: Dataset | Path | str,
        *,
        connectors: Any = None,
        agents: str | Sequence[str] = "*",
        discount: float = 0.99,
        sequences: Sequences | None = None,
        look_back: int = 0,
        engine: Engine = "auto",
        memory: int | str = "2GB",
        device: torch.device | str = "cpu",
    ) -> None:
        self.dataset = open_dataset(dataset)
        self.agents = self._select(agents)
        self.spaces = self.dataset.spaces[self.agents[0]]
        self.connectors = (
            Connectors(defaults=["learner"])
            if connectors is None
            else make_connectors(connectors, self.spaces, DEFAULTS)
        )
        self._format = row_format(self.dataset, self.agents, self.connectors.reads)
        if not self.has_rewards:
            self.connectors.keep_only_what_serves(())
        shapes = {name: self._format.columns[name][1] for name in self.connectors.reads}
        self.connectors.build(
            Setup(self.spaces.observation, self.spaces.action, self.agents, discount, shapes), look_back
        )
        self._device = torch.device(device)
        self.connectors.to(self._device).requires_grad_(False)
        self._maker = BatchMaker(self.connectors, sequences, self._format.row_bytes)

        sized = [(unit, rows) for unit in self.dataset.read_units() if (rows := self._format.rows_in(unit))]
        self._units, self._rows = zip(*sized, strict=True)
        self._plan = partial(
            ReadPlan, tuple(rows * self._format.row_bytes for rows in self._rows), memory_bytes(memory)
        )
        self.resident = self._plan().resident
        self.engine = choose_engine(engine, sum(self._rows) * self._format.row_bytes)
        self._pool: Pool | None = None
        self._prepared = False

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

    def prepare(self, fitted: Connectors | None = None, targets: Mapping[str, torch.Tensor] | None = None) -> None:
        """Loads data that fits in memory, and fits the pieces. The first batch does this if nobody has.

        The input and action pieces take over their state from `fitted`, and the target pieces from `targets`, if given.
        """
        if self._prepared:
            return
        if fitted is not None:
            self.connectors.env_to_module.load_state_dict(fitted.env_to_module.state_dict())
            self.connectors.module_to_env.load_state_dict(fitted.module_to_env.state_dict())
        if targets is not None:
            self.connectors.learner.load_state_dict(targets)
        stages = self._maker.stages
        with session_for(self.engine):
            if self.resident:
                self._pool = self._read(range(len(self._units)))
            for number, stage in enumerate(stages):
                if (targets if stage.piece.pipeline == "learner" else fitted) is None:
                    stage.piece.fit(partial(self._every_step, stages[:number], stage))
        if self._pool is not None:
            self._maker.add_episode_columns(self._pool, stages)
        self._prepared = True

    def _every_step(self, stages: Sequence[Stage], reader: Stage) -> Iterator[Window]:
        for units in self._plan().windows(0):
            pool = self._pool or self._read(units)
            self._maker.add_episode_columns(pool, stages)
            yield from self._maker.every_step(pool, stages, reader)

    def _read(self, units: Sequence[int]) -> Pool:
        rows = sum(self._rows[unit] for unit in units)
        per_task = math.ceil(len(units) / math.ceil(rows * self._format.row_bytes / _TASK_BYTES))
        tasks = [
            partial(decode, [self._units[unit] for unit in units[start : start + per_task]], self._format)
            for start in range(0, len(units), per_task)
        ]
        return Pool(run_tasks(self.engine, tasks), rows, self._format, self.spaces, self._device)

    def batches(self, batch_size: int, *, seed: int = 0, epochs: int | None = None) -> Generator[Batch]:
        """Batches of `batch_size` rows, without end unless `epochs` is given. Each epoch covers every step."""
        if batch_size < 1 or seed < 0 or (epochs is not None and epochs < 1):
            raise InputError("batch_size and epochs must be at least 1, and seed at least 0.")
        return (batch for batch, _ in self.stream(batch_size, seed, Position(), epochs))

    def stream(
        self, batch_size: int, seed: int, start: Position, epochs: int | None = None
    ) -> Generator[tuple[Batch, Position]]:
        """Each batch from `start` on, with the position that follows it."""
        # Ray's processes die with the thread that started them, so it must be this one and not a prefetching one.
        with session_for("local" if self.resident else self.engine):
            self.prepare()
            chunks = self._chunks(self._plan(seed), math.ceil(batch_size / self._maker.length), start, epochs)
            with closing(prefetched(chunks, ahead=2)) as ready:
                for chunk in ready:
                    yield from chunk

    def _pools(self, plan: ReadPlan, start: Position, epochs: int | None) -> Generator[tuple[int, int, Pool]]:
        for epoch in itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs):
            for window, units in enumerate(plan.windows(epoch)):
                if (epoch, window) >= start[:2]:
                    yield epoch, window, self._pool or self._read_with_episode_columns(units)

    def _read_with_episode_columns(self, units: Sequence[int]) -> Pool:
        pool = self._read(units)
        self._maker.add_episode_columns(pool, self._maker.stages)
        return pool

    def _chunks(
        self, plan: ReadPlan, samples: int, start: Position, epochs: int | None
    ) -> Generator[list[tuple[Batch, Position]]]:
        """Many batches are gathered and run through the pieces at once, then split."""
        per_chunk = min(max(1, CHUNK_BYTES // (samples * self._maker.sample_bytes)), _MOST_BATCHES_PER_CHUNK)
        pools = self._pools(plan, start, epochs)
        with closing(pools if self.resident else prefetched(pools, ahead=1)) as ready:
            for epoch, window, pool in ready:
                starts = pool.starts(self._maker.length)
                order = torch.from_numpy(plan.batches(epoch, window, len(starts), samples)).to(self._device)
                for first in range(start.batch if (epoch, window) == start[:2] else 0, len(order), per_chunk):
                    rows = starts[order[first : first + per_chunk]]
                    batches = split_batch(self._maker.gather(pool, rows.flatten()), len(rows))
                    yield [(batch, Position(epoch, window, first + done)) for done, batch in enumerate(batches, 1)]
                del pool
