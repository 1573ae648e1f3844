"""Gives a function the pieces through which the estimators read a log."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.connectors.feature_kinds import is_image
from offline_rl.episodes.block_conversion import from_block
from offline_rl.episodes.spaces import leaves
from offline_rl.evaluation.function_actor import FunctionActor
from offline_rl.evaluation.off_policy.functions.conversion import observations_of, stored_actions
from offline_rl.learning.supervised import CPU, seeded
from offline_rl.loading.data_spec import describe_data
from offline_rl.loading.piece_fitting import fit_pieces
from offline_rl.models.networks import Networks
from offline_rl.models.settings import ModelSettings
from offline_rl.policy.actor_protocol import ActorInput
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy
from offline_rl.storage.dataset import Dataset

Memory = dict[str, Any]
"""The `state` argument of a function."""


class FunctionModule(ModulePolicy):
    """The default pieces, fitted to the log. Its network only supplies features: the actions are the function's."""

    def __init__(self, actor: FunctionActor, dataset: Dataset, memory: int) -> None:
        model = ModelSettings(hidden=[1])
        spec = describe_data(
            dataset,
            connectors=[],
            agents="*",
            discount=1,
            sequences=None,
            look_back=0,
            one_hot_up_to=model.one_hot_limit,
            engine="local",
            memory=memory,
        )
        connectors = fit_pieces(spec, CPU, None, {}).spec.connectors
        with seeded(0):
            network = Networks(connectors.network_spaces.observation, connectors.layout, model).policy()
        super().__init__(connectors, network, model, spec.spaces.naming, spec.has_action_masks)
        self.actor, self._dataset = actor, dataset

    @cached_property
    def reads_infos(self) -> bool:
        """Whether the function may read logged infos, other than the action mask."""
        stored = {name for file in self._dataset.manifest.files for name in file.columns if name.startswith("info.")}
        return "info" in self.actor.parameters and any(not name.startswith("info.action_mask") for name in stored)

    @property
    def hidden_inputs(self) -> list[str]:
        """What the function may act on, and the features do not show."""
        hidden = [f"its `{name}`" for name in ("state", "reward") if name in self.actor.parameters]
        if self.reads_infos:
            hidden.append("its `info`")
        if any(map(is_image, leaves(self.spaces.observation, "obs").values())):
            hidden.append("images")
        return hidden

    def logged_infos(self, chosen: np.typing.NDArray[np.bool_]) -> list[dict[str, Any]] | None:
        """The info of each step of the chosen trajectories, with any action mask. None if the function takes none."""
        if "info" not in self.actor.parameters:
            return None
        episodes = (episode for unit in self._dataset.read_units() for _, episode in from_block(unit.read()))
        infos = []
        for episode, is_chosen in zip(episodes, chosen, strict=True):
            for step in range(len(episode) if is_chosen else 0):
                mask = {} if episode.action_masks is None else {"action_mask": episode.action_masks[step]}
                infos.append(mask | dict(episode.infos[step] if episode.infos else {}))
        return infos

    def call(
        self,
        columns: Mapping[str, Tensor],
        agents: Sequence[str],
        memories: Sequence[Memory],
        rewards: Sequence[float | None],
        infos: Sequence[Mapping[str, Any]] | None,
        rng: np.random.Generator,
    ) -> dict[str, Tensor]:
        """Calls the function on each row in turn, and returns the leaves of its actions in the log's units."""
        observations = observations_of({name: column.numpy() for name, column in columns.items()}, self.spaces)
        rows = zip(agents, observations, memories, rewards, infos or [{}] * len(agents), strict=True)
        actions = [
            self.actor.call(ActorInput(agent, observation, rng, memory, reward, info)).action
            for agent, observation, memory, reward, info in rows
        ]
        return {name: torch.from_numpy(values) for name, values in stored_actions(actions, self.spaces).items()}


def policy_of_function(actor: FunctionActor, dataset: Dataset, memory: int) -> Policy:
    """A policy for the estimators alone, on this dataset alone."""
    return Policy({"default": FunctionModule(actor, dataset, memory)}, AgentToModule({"default": ["*"]}), 0)
