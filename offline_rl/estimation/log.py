"""Logged episodes as one module of a policy sees them."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from gymnasium.spaces import Box
from torch import Tensor

from offline_rl.connectors.batch import Batch
from offline_rl.episodes.combining import widened
from offline_rl.episodes.spaces import AgentSpaces, describe
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.loading.offline_data import OfflineData
from offline_rl.loading.selection import Selection
from offline_rl.models.networks import Networks
from offline_rl.models.settings import LSTMSettings
from offline_rl.policy.module import ModulePolicy
from offline_rl.storage.dataset import Dataset

_BATCH_SIZE = 256
_LONGEST_BURN_IN = 1000


class Log:
    """Per-step results are [steps, ...], trajectory after trajectory in the order of the dataset's index."""

    def __init__(
        self,
        module: ModulePolicy,
        dataset: Dataset,
        agents: Sequence[str],
        chosen: np.typing.NDArray[np.bool_],
        discount: float,
        memory: int,
    ) -> None:
        """`chosen` has a flag per row of the index."""
        for agent in agents:
            check_covers(module.spaces, dataset.spaces[agent], dataset.reference)
        chosen = chosen & pc.is_in(dataset.index["agent"], pa.array(agents)).to_numpy()
        self.trajectories = dataset.index.filter(chosen)
        self.lengths = self.trajectories["length"].to_numpy()
        self.discount = discount
        self._firsts = torch.from_numpy(np.cumsum(self.lengths) - self.lengths)
        self._module, self._selection = module, Selection(chosen, module.spaces, numbered=True)
        self._dataset, self._agents, self._memory = dataset, agents, memory
        self._shuffled = self._ordered = self._open(whole_history=False)
        if isinstance(module.model.memory, LSTMSettings):
            self._ordered = self._open(whole_history=True)
        connectors = self._shuffled.connectors
        self.networks = Networks(connectors.network_spaces.observation, connectors.layout, module.model)

    def _open(self, whole_history: bool) -> OfflineData:
        module, memory = self._module, self._module.model.memory
        sequences = None if memory is None else memory.sequences
        if sequences is not None and whole_history:
            # A deployed LSTM remembers the whole episode, not only the burn-in that it was trained with.
            longest = min(int(self.lengths.max()), _LONGEST_BURN_IN)
            sequences = replace(sequences, length=longest, burn_in=longest if self.lengths.max() > longest else 0)
        fitted = module.connectors
        data = OfflineData(
            self._dataset,
            connectors={
                "env_to_module": fitted.env_to_module,
                "module_to_env": fitted.module_to_env,
                "learner": ["n_step"],
            },
            agents=self._agents,
            discount=self.discount,
            sequences=sequences,
            look_back=fitted.look_back,
            engine="local",
            memory=self._memory // (1 + isinstance(memory, LSTMSettings)),
            selection=self._selection,
        )
        data.fit(fitted, {})
        return data

    def _placed(self, batch: Batch) -> Batch:
        """`place` is each row's among the per-step results."""
        return batch | {"place": (self._firsts[batch["trajectory"].long()] + batch["step"]) * batch["mask"]}

    def batches(self) -> Generator[Batch]:
        with closing(self._shuffled.batches(_BATCH_SIZE)) as batches:
            yield from map(self._placed, batches)

    @torch.no_grad()
    def per_step(self, compute: Callable[[Batch], dict[str, Tensor]]) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for batch in map(self._placed, self._ordered.in_order()):
            for name, rows in compute(batch).items():
                if name not in results:
                    results[name] = rows.new_zeros(int(self.lengths.sum()), *rows.shape[1:])
                results[name][batch["place"][batch["mask"]]] = rows[batch["mask"]]
        return results


def check_covers(policy: AgentSpaces, logged: AgentSpaces, dataset: str) -> None:
    """Data that was imported apart may have other bounds, fewer choices, and its words in another order."""
    try:
        both = widened(policy, logged)
    except InputError as error:
        raise InputError(f"{dataset} does not fit the policy. {error}") from None
    for name, words in both.naming.vocabularies.items():
        if unknown := words[len(policy.naming.vocabularies[name]) :]:
            raise InputError(f"In {dataset}, {name} has values that the policy does not know: {listing(unknown)}.")
    for name, leaf in policy.columns().items():
        if not isinstance(leaf, Box) and both.columns()[name] != leaf:
            raise InputError(f"In {dataset}, {name} is {describe(logged.columns()[name])}, beyond {describe(leaf)}.")
