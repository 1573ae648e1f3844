"""Builds batches by running the learner pipeline over rows of an episode pool."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.batch import Batch, History, Sequences
from offline_rl.connectors.module_pipelines import Connectors, Stage, run_stages, total_context
from offline_rl.connectors.target_pieces import Returns
from offline_rl.connectors.window import Window, zero_unless
from offline_rl.episodes.spaces import map_values
from offline_rl.errors import InputError
from offline_rl.loading.category_dropout import CategoryDropout
from offline_rl.loading.episode_pool import EpisodePool
from offline_rl.loading.shards import SampleContext
from offline_rl.private_apis import torch_private

CHUNK_BYTES = 8 * 2**20
"""About how much is gathered per call."""

_NOT_IN_BATCH = frozenset({"obs", "raw_obs", "mask", "acted", "successor", "terminated"})


class BatchMaker:
    def __init__(
        self,
        connectors: Connectors,
        sequences: Sequences | None,
        row_bytes: int,
        has_open_ends: bool,
        next_actions: bool,
        dropout: CategoryDropout | None = None,
    ) -> None:
        """`has_open_ends` says whether any trajectory ends without terminating, so that its return is bootstrapped."""
        self._connectors = connectors
        self._dropout = dropout
        self._sequences = sequences
        self._row_bytes = row_bytes
        self._needs_next_actions = next_actions
        self.stages = connectors.input_stages + connectors.target_stages
        self.length = 1 if sequences is None else sequences.length
        self._burn_in = 0 if sequences is None else sequences.burn_in
        self._input_back = total_context(connectors.input_stages)[0]
        self._target_back, self._ahead = total_context(connectors.target_stages)
        self._lead_in = max(self._burn_in, self._target_back)
        needs_final_obs = has_open_ends and any(isinstance(stage.piece, Returns) for stage in self.stages)
        self.chunk_length = connectors.setup.chunk.length
        back = self._input_back + self._lead_in
        self.context = SampleContext(
            back, self.length + max(self._ahead, self.chunk_length - 1), self.length, needs_final_obs
        )
        # Only the actions of a chunk's later steps are gathered, which the pieces make float64.
        self._later_action_bytes = 8 * connectors.layout.width * (self.chunk_length - 1)
        self.sample_bytes = row_bytes * (back + self.length + self._ahead) + self._later_action_bytes * self.length

    def steps(
        self, pool: EpisodePool, rows: Tensor, stages: Sequence[Stage], next_stage: Stage | None = None
    ) -> Iterator[Window]:
        """Windows around the rows, in order, after `stages`. They reach as far as `next_stage` needs to read."""
        back, ahead = total_context([*stages, next_stage] if next_stage else stages)
        for chunk in rows.split(max(1, CHUNK_BYTES // (self._row_bytes * (back + 1 + ahead)))):
            window = run_stages(stages, pool.window(chunk, back, ahead))
            yield next_stage.focus(window) if next_stage else window

    def action_chunks(self, pool: EpisodePool, rows: Tensor, stages: Sequence[Stage]) -> Iterator[Window]:
        """The chunk of actions from each of the rows, after `stages`: the input stages, and any inverted ones."""
        input_stages = self._connectors.input_stages
        row_bytes = self._row_bytes * (self._input_back + 1) + self._later_action_bytes
        for starts in rows.split(max(1, CHUNK_BYTES // row_bytes)):
            inputs = run_stages(input_stages, pool.window(starts, self._input_back, 0))
            yield run_stages(stages[len(input_stages) :], self._chunk_window(pool, starts, inputs))

    def _chunk_window(self, pool: EpisodePool, rows: Tensor, inputs: Window) -> Window:
        """A chunk for each step of `inputs`, which start at the rows, as the action pieces see one when acting."""
        window = inputs.held(self.chunk_length)
        window["action"], window["acted"] = pool.action_chunks(rows, inputs.length, self.chunk_length)
        return window

    def gather(self, pool: EpisodePool, rows: Tensor, entropy: Sequence[int] | None = None) -> Batch:
        """A batch of the steps, or the sequences, that start at the given rows.

        A batch for training has `entropy`, which seeds the category dropout and the pieces' augmentation.
        """
        draws = None
        if self._dropout is not None and entropy is not None:
            draws = self._dropout.draw(len(rows), entropy, pool.device)
        rng = None if entropy is None else np.random.default_rng([*entropy, 1])

        def window_at(centres: Tensor, back: int, ahead: int) -> Window:
            window = pool.window(centres, self._input_back + back, ahead)
            window.rng = rng
            if self._dropout is not None and draws is not None:
                self._dropout.apply(window, draws)
            return window

        raw = window_at(rows, self._lead_in, self.length - 1 + self._ahead)
        inputs = run_stages(self._connectors.input_stages, raw)
        targets = run_stages(self._connectors.target_stages, inputs.focus(self._lead_in - self._target_back, 0))
        self._refuse_changed_observations(inputs, targets)

        batch = {
            name: map_values(lambda leaf: leaf.flatten(0, 1), column)
            for name, column in targets.columns.items()
            if name not in _NOT_IN_BATCH
        }
        batch["mask"] = targets.columns["acted"].flatten()
        # Padding holds zeros, which need not be an action of the space.
        batch["action"] = zero_unless(
            batch["mask"], self._connectors.layout.pack(targets.columns["action"]).flatten(0, 1)
        )
        if self.chunk_length > 1:
            batch.pop("action_logp", None)
            batch |= self._chunks_at(pool, rows, inputs.focus(self._lead_in, self._ahead))
        inputs = inputs.focus(self._lead_in - self._burn_in, 0)
        times = torch.arange(self._burn_in, self._burn_in + self.length, device=pool.device).expand(len(rows), -1)
        batch["obs"] = self._observations(inputs, times)
        if "successor" in targets:
            batch["next_obs"] = self._observations(inputs, times + targets["successor"])
            if "action_mask" in inputs:
                batch["next_action_mask"] = _select_steps(inputs["action_mask"], times + targets["successor"])
            if self._needs_next_actions:
                batch |= self._next_actions_at(inputs, times + targets["successor"])
        if self.context.needs_final_obs:
            final_window = window_at(pool.last_observed(rows), self._burn_in, 0)
            batch["final_obs"] = self._observations(
                run_stages(self._connectors.input_stages, final_window), torch.full_like(times, self._burn_in)
            )
        return batch

    def _inverted(self, window: Window) -> Window:
        return run_stages([stage for stage in self._connectors.target_stages if stage.inverted], window)

    def _chunks_at(self, pool: EpisodePool, rows: Tensor, inputs: Window) -> Batch:
        chunks = self._inverted(self._chunk_window(pool, rows, inputs))
        actions = self._connectors.layout.pack(chunks["action"]).flatten(1)
        return {"action": zero_unless(chunks["acted"][:, 0], actions), "chunk_mask": chunks["acted"]}

    def _next_actions_at(self, window: Window, times: Tensor) -> Batch:
        inverted = self._inverted(window)
        acted, actions = (
            _select_steps(window["acted"], times),
            _select_steps(self._connectors.layout.pack(inverted["action"]), times),
        )
        return {"next_action": zero_unless(acted, actions), "has_next_action": acted}

    def padding(self, pool: EpisodePool, samples: int) -> Batch:
        """A fully masked batch, with which a rank that has no data still takes part in the all-reduce."""
        batch = self.gather(pool, torch.ones(samples, dtype=torch.long, device=pool.device))
        return batch | {"mask": torch.zeros_like(batch["mask"])}

    def _observations(self, window: Window, times: Tensor) -> Any:
        values = map_values(lambda leaf: leaf.float() if leaf.is_floating_point() else leaf, window["obs"])
        if self._sequences is None:
            return map_values(lambda leaf: _select_steps(leaf, times), values)
        return History(values, window["mask"], times)

    @staticmethod
    def _refuse_changed_observations(inputs: Window, targets: Window) -> None:
        def check(before: Tensor, after: Tensor) -> None:
            if not torch_private.shares_memory(before, after):
                raise InputError("A target or action piece changed the observation. Only an InputPiece may do that.")

        map_values(check, inputs.columns["obs"], targets.columns["obs"])


def _select_steps(values: Tensor, times: Tensor) -> Tensor:
    """From values [sequences, time, ...], the steps at `times` [sequences, rows], as [sequences * rows, ...]."""
    sequence_offsets = torch.arange(len(times), device=times.device) * values.shape[1]
    return values.flatten(0, 1).index_select(0, (sequence_offsets[:, None] + times).flatten())
