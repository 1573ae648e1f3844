"""Runs the learner pipeline over a pool's rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from offline_rl.connectors.batch import Batch, History, Sequences
from offline_rl.connectors.connectors import Connectors, Stage, reach, run
from offline_rl.connectors.target_pieces import Returns
from offline_rl.connectors.window import Window, zero_unless
from offline_rl.episodes.spaces import map_values
from offline_rl.errors import InputError
from offline_rl.loading.episode_pool import EpisodePool
from offline_rl.loading.shards import SampleContext
from offline_rl.private_apis import torch_private

CHUNK_BYTES = 8 * 2**20
"""About how much is gathered per call."""

_NOT_IN_BATCH = frozenset({"obs", "mask", "acted", "successor", "terminated"})


class BatchMaker:
    def __init__(
        self, connectors: Connectors, sequences: Sequences | None, row_bytes: int, open_ends: bool, next_actions: bool
    ) -> None:
        """`open_ends` says whether any trajectory ends without terminating."""
        self._connectors, self._sequences, self._row_bytes = connectors, sequences, row_bytes
        self._next_actions = next_actions
        self.stages = connectors.input_stages + connectors.target_stages
        self.length = 1 if sequences is None else sequences.length
        self._burn_in = 0 if sequences is None else sequences.burn_in
        self._input_back = reach(connectors.input_stages)[0]
        self._target_back, self._ahead = reach(connectors.target_stages)
        self._lead = max(self._burn_in, self._target_back)
        final = open_ends and any(isinstance(stage.piece, Returns) for stage in self.stages)
        self.context = SampleContext(self._input_back + self._lead, self.length + self._ahead, self.length, final)
        self.sample_bytes = row_bytes * (self.context.back + self.context.ahead)

    def steps(
        self, pool: EpisodePool, rows: Tensor, stages: Sequence[Stage], then: Stage | None = None
    ) -> Iterator[Window]:
        """Each of the rows as `stages` leave it, in order. `then` is the stage that will read the windows."""
        back, ahead = reach([*stages, *([then] if then else [])])
        for chunk in rows.split(max(1, CHUNK_BYTES // (self._row_bytes * (back + 1 + ahead)))):
            window = run(stages, pool.window(chunk, back, ahead))
            yield then.focus(window) if then else window

    def gather(self, pool: EpisodePool, rows: Tensor) -> Batch:
        """The steps, or the sequences, that start at the given rows."""
        raw = pool.window(rows, self._input_back + self._lead, self.length - 1 + self._ahead)
        seen = run(self._connectors.input_stages, raw)
        steps = run(self._connectors.target_stages, seen.focus(self._lead - self._target_back, 0))
        self._refuse_changed_observations(seen, steps)

        batch = {
            name: map_values(lambda leaf: leaf.flatten(0, 1), column)
            for name, column in steps.columns.items()
            if name not in _NOT_IN_BATCH
        }
        batch["mask"] = steps.columns["acted"].flatten()
        # Padding holds zeros, which need not be an action of the space.
        batch["action"] = zero_unless(
            batch["mask"], self._connectors.layout.pack(steps.columns["action"]).flatten(0, 1)
        )
        seen = seen.focus(self._lead - self._burn_in, 0)
        at = torch.arange(self._burn_in, self._burn_in + self.length, device=pool.device).expand(len(rows), -1)
        batch["obs"] = self._observations(seen, at)
        if "successor" in steps:
            batch["next_obs"] = self._observations(seen, at + steps["successor"])
            if "action_mask" in seen:
                batch["next_action_mask"] = _pick(seen["action_mask"], at + steps["successor"])
            if self._next_actions:
                batch |= self._successors_actions(seen, at + steps["successor"])
        if self.context.final:
            final = pool.window(pool.last_observed(rows), self._input_back + self._burn_in, 0)
            batch["final_obs"] = self._observations(
                run(self._connectors.input_stages, final), torch.full_like(at, self._burn_in)
            )
        return batch

    def _successors_actions(self, window: Window, at: Tensor) -> Batch:
        inverted = run([stage for stage in self._connectors.target_stages if stage.inverted], window)
        acted, actions = _pick(window["acted"], at), _pick(self._connectors.layout.pack(inverted["action"]), at)
        return {"next_action": zero_unless(acted, actions), "has_next_action": acted}

    def padding(self, pool: EpisodePool, samples: int) -> Batch:
        """A batch in which no row counts, with which a learner that has none can still join the others."""
        batch = self.gather(pool, torch.ones(samples, dtype=torch.long, device=pool.device))
        return batch | {"mask": torch.zeros_like(batch["mask"])}

    def _observations(self, window: Window, at: Tensor) -> Any:
        values = map_values(lambda leaf: leaf.float() if leaf.is_floating_point() else leaf, window["obs"])
        if self._sequences is None:
            return map_values(lambda leaf: _pick(leaf, at), values)
        return History(values, window["mask"], at)

    @staticmethod
    def _refuse_changed_observations(seen: Window, steps: Window) -> None:
        def check(before: Tensor, after: Tensor) -> None:
            if not torch_private.shares_memory(before, after):
                raise InputError("A target or action piece changed the observation. Only an InputPiece may do that.")

        map_values(check, seen.columns["obs"], steps.columns["obs"])


def _pick(values: Tensor, at: Tensor) -> Tensor:
    """From [sequences, time, ...] the steps `at` [sequences, rows], as [sequences * rows, ...]."""
    firsts = torch.arange(len(at), device=at.device) * values.shape[1]
    return values.flatten(0, 1).index_select(0, (firsts[:, None] + at).flatten())
