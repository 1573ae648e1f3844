"""An action piece for actions that are positions, such as the target of a robot's gripper."""

import numpy as np
import torch
from gymnasium.spaces import Box
from pydantic import NonNegativeInt
from torch import Tensor

from offline_rl.code_references import checked
from offline_rl.connectors.element_selection import select_elements
from offline_rl.connectors.piece import ActionPiece, Setup
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Space, from_leaves, leaves, map_space, to_leaves
from offline_rl.errors import InputError


class RelativeActions(ActionPiece, built_in="relative_actions"):
    """The network predicts an action's offset from the observed numbers at `key` and `indices`.

    They go with the numbers at `action_key` and `action_indices`, by default all, and the others stay absolute.
    Every action of a chunk is relative to the observation at which the chunk was predicted.
    """

    origin_indices: Tensor
    """For each element of the action's leaf, the element of the observation's leaf that it is relative to."""
    is_relative: Tensor

    @checked
    def __init__(
        self,
        key: str | None = None,
        indices: list[NonNegativeInt] | None = None,
        action_key: str | None = None,
        action_indices: list[NonNegativeInt] | None = None,
    ) -> None:
        super().__init__()
        self.key, self.indices, self.action_key, self.action_indices = key, indices, action_key, action_indices

    def build(self, setup: Setup) -> Space:
        self._observation_space, self._action_space = setup.observation_space, setup.action_space
        origin = select_elements(setup.observation_space, self.key, self.indices, self.name, "observation")
        action = select_elements(setup.action_space, self.action_key, self.action_indices, self.name, "action")
        if len(origin.indices) != len(action.indices):
            raise InputError(
                f"{self.name}: {len(action.indices)} numbers of the action cannot be relative to "
                f"{len(origin.indices)} of the observation. Pair them up with indices and action_indices."
            )
        self._origin_leaf, self._action_leaf = origin.leaf, action.leaf
        origin_indices = np.full(action.size, -1)
        origin_indices[action.indices] = origin.indices
        is_relative = (origin_indices >= 0).reshape(action.box.shape)
        self.register_buffer("origin_indices", torch.as_tensor(origin_indices.clip(min=0)), persistent=False)
        self.register_buffer("is_relative", torch.as_tensor(np.asarray(is_relative)), persistent=False)

        # Offsets are far smaller than the bounds. Left without any, they are standardised by unsquash_actions.
        low, high = np.where(is_relative, -np.inf, action.box.low), np.where(is_relative, np.inf, action.box.high)
        names = iter(leaves(setup.action_space, ""))
        offsets = Box(low, high, dtype=np.float64)
        return map_space(lambda leaf: offsets if next(names) == action.leaf else leaf, setup.action_space)

    def forward(self, window: Window) -> None:
        self._add_origin(window, +1)

    def inverse(self, window: Window) -> None:
        self._add_origin(window, -1)

    def _add_origin(self, window: Window, sign: int) -> None:
        observed = to_leaves(self._observation_space, window["raw_obs"], "")[self._origin_leaf]
        actions = to_leaves(self._action_space, window["action"], "")
        action = actions[self._action_leaf].double()
        origin = observed[..., None].flatten(2).double().index_select(2, self.origin_indices).reshape_as(action)
        actions[self._action_leaf] = torch.where(self.is_relative, action + sign * origin, action)
        window["action"] = from_leaves(self._action_space, actions, "")
