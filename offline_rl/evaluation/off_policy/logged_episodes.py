"""Reads logged episodes through the connectors of one module of a policy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from gymnasium.spaces import Box
from torch import Tensor

from offline_rl.connectors.action_chunk import SINGLE_ACTION, ActionChunk
from offline_rl.connectors.action_pieces import ClipActions, UnsquashActions
from offline_rl.connectors.batch import Batch
from offline_rl.connectors.window import Window
from offline_rl.episodes.space_merging import merged_spaces
from offline_rl.episodes.spaces import AgentSpaces, Array, describe, leaves, to_leaves
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick
from offline_rl.evaluation.off_policy.training_overlap import Hashes, row_hashes
from offline_rl.formatting import listing
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.data_spec import describe_data
from offline_rl.loading.episode_selection import EpisodeSelection
from offline_rl.loading.piece_fitting import fit_pieces
from offline_rl.models.settings import LSTMSettings
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.storage.dataset import Dataset

_MAX_BURN_IN = 1000


class LoggedEpisodes:
    """Per-step results are [steps, ...], with the trajectories concatenated in the order of the dataset's index."""

    def __init__(
        self,
        module: ModulePolicy,
        dataset: Dataset,
        agents: Sequence[str],
        chosen: np.typing.NDArray[np.bool_],
        discount: float,
        memory: int,
        chunk: ActionChunk = SINGLE_ACTION,
    ) -> None:
        """`chosen` has a flag per row of the index. Whatever the module predicts, a batch's action is one `chunk`."""
        for agent in agents:
            check_covers(module.spaces, dataset.spaces[agent], dataset.reference)
        chosen = chosen & pc.is_in(dataset.index["agent"], pa.array(agents)).to_numpy()
        self.chosen = chosen
        self.trajectories = dataset.index.filter(chosen)
        self.lengths = self.trajectories["length"].to_numpy().copy()
        self.discount = discount
        self._first_rows = torch.from_numpy(np.cumsum(self.lengths) - self.lengths)
        self._module = module
        self._selection = EpisodeSelection(chosen, module.spaces, numbered=True)
        self._dataset, self._agents, self._memory = dataset, agents, memory
        self.terminated = pc.equal(self.trajectories["end"], "terminated").to_numpy()
        self._loader = self._open_loader(chunk)
        self.has_action_masks = self._loader.spec.has_action_masks
        self.state_columns = [*leaves(module.spaces.observation, "obs"), *self._loader.spec.connectors.reads]
        self.action_bounds = module.action_bounds

    def _open_loader(self, chunk: ActionChunk) -> DataLoader:
        module, memory = self._module, self._module.model.memory
        sequences = None if memory is None else memory.sequences
        if sequences is not None and isinstance(memory, LSTMSettings):
            # A deployed LSTM remembers the whole episode, not only the burn-in that it was trained with.
            longest = min(int(self.lengths.max()), _MAX_BURN_IN)
            sequences = replace(sequences, length=longest, burn_in=longest if self.lengths.max() > longest else 0)
        connectors = module.connectors
        spec = describe_data(
            self._dataset,
            connectors={
                "env_to_module": connectors.env_to_module,
                "module_to_env": connectors.module_to_env,
                "learner": ["n_step"],
            },
            agents=self._agents,
            discount=self.discount,
            sequences=sequences,
            look_back=connectors.look_back,
            one_hot_up_to=connectors.setup.one_hot_up_to,
            engine="local",
            memory=self._memory,
            selection=self._selection,
            input_action_space=connectors.input_action_space,
            chunk=chunk,
        )
        last_piece = next(reversed(list(spec.connectors.module_to_env)), None)
        if isinstance(last_piece, ClipActions):
            # A logged action beyond the policy's bounds must not pass for one at them.
            logged = (self._dataset.spaces[agent] for agent in self._agents)
            last_piece.build(
                replace(connectors.setup, action_space=reduce(merged_spaces, logged, module.spaces).action)
            )
        return fit_pieces(spec, torch.device("cpu"), connectors, {})

    @torch.no_grad()
    def per_step(self, compute: Callable[[Batch], dict[str, Tensor]], tick: Tick) -> dict[str, Tensor]:
        chunks = ((batch, batch["mask"], compute(batch)) for batch in self._loader.in_order())
        return self._scatter(chunks, tick)

    def _recorded(self, window: Window) -> dict[str, Tensor]:
        spaces, columns = self._module.spaces, window.columns
        observation_leaves = to_leaves(spaces.observation, columns["obs"], "obs")
        return observation_leaves | to_leaves(spaces.action, columns["action"], "action")

    def _per_raw_step(self, compute: Callable[[Window], dict[str, Tensor]]) -> dict[str, Tensor]:
        chunks = ((window.columns, window["acted"], compute(window)) for window in self._loader.every_step(stages=0))
        return self._scatter(chunks, lambda share: None)

    def raw_steps(self) -> dict[str, Tensor]:
        """The state's columns, the action's leaves and any mask, as they were recorded."""
        names = list(self._loader.spec.connectors.reads)
        if self.has_action_masks:
            names.append("action_mask")
        return self._per_raw_step(lambda window: self._recorded(window) | {name: window[name] for name in names})

    def outcome_steps(self) -> dict[str, Array]:
        """Each of the dataset's outcomes by its name, as float64 [steps]."""
        columns = self._dataset.outcomes
        values = self._dataset.step_values(columns.values(), self.chosen)
        return {name: values[stored] for name, stored in columns.items()}

    def outcome_events(self, name: str) -> Array:
        """An outcome's values other than 0 in the whole dataset. These episodes may happen to have none."""
        stored = self._dataset.outcomes[name]
        values = self._dataset.step_values([stored], np.ones_like(self.chosen))[stored]
        return np.asarray(values[values != 0])

    def step_hashes(self) -> Hashes:
        """[steps]: a hash of each step's observation and action."""

        def hashed(window: Window) -> dict[str, Tensor]:
            values = torch.cat([leaf.reshape(len(leaf), -1).float() for leaf in self._recorded(window).values()], dim=1)
            return {"hash": torch.from_numpy(row_hashes(values.numpy()).view(np.int64))[:, None]}

        return self._per_raw_step(hashed)["hash"].numpy().view(np.uint64)

    def _scatter(self, chunks: Iterable[tuple[Batch, Tensor, dict[str, Tensor]]], tick: Tick) -> dict[str, Tensor]:
        """Puts results in step order. A chunk is a batch with its indices, a mask of valid rows, and its results."""
        results: dict[str, Tensor] = {}
        steps = int(self.lengths.sum())
        done = 0
        for batch, valid, chunk_results in chunks:
            rows = self._first_rows[batch["trajectory"][valid].long()] + batch["step"][valid]
            for name, values in chunk_results.items():
                if name not in results:
                    results[name] = values.new_zeros(steps, *values.shape[valid.ndim :])
                results[name][rows] = values[valid]
            done += len(rows)
            tick(done / steps)
        return results

    def environment_actions(self, actions: Tensor) -> dict[str, Tensor]:
        """The network's packed actions [steps, ...] in the log's units, by leaf."""
        return _to_environment(self._module, actions)


def _unsquash_pieces(module: ModulePolicy) -> list[UnsquashActions]:
    return [piece for piece in module.connectors.module_to_env if isinstance(piece, UnsquashActions)]


def _to_environment(module: ModulePolicy, actions: Tensor) -> dict[str, Tensor]:
    window = Window({"mask": torch.ones(len(actions), 1), "action": module.connectors.layout.unpack(actions[:, None])})
    for piece in _unsquash_pieces(module):
        piece.forward(window)
    return to_leaves(module.connectors.layout.space, window["action"], "action")


def check_covers(policy: AgentSpaces, logged: AgentSpaces, dataset: str) -> None:
    """Refuses data that the policy cannot read. Other bounds, fewer choices and what it reads as "other" are fine."""
    try:
        merged = merged_spaces(policy, logged)
    except InputError as error:
        raise InputError(f"{dataset} does not fit the policy. {error}") from None
    open_ended = policy.naming.other_codes()
    for name, vocabulary in merged.naming.vocabularies.items():
        if name not in open_ended and (unknown := vocabulary[len(policy.naming.vocabularies[name]) :]):
            raise InputError(f"In {dataset}, {name} has values that the policy does not know: {listing(unknown)}.")
    for name, leaf in policy.columns().items():
        if not isinstance(leaf, Box) and name not in open_ended and merged.columns()[name] != leaf:
            raise InputError(f"In {dataset}, {name} is {describe(logged.columns()[name])}, beyond {describe(leaf)}.")
