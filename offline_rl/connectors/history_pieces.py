"""Input pieces that add earlier steps to the observation."""

from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from offline_rl.code_references import checked
from offline_rl.connectors.feature_kinds import (
    StackedImages,
    as_vector,
    channel_axis,
    is_embedded,
    map_leaves,
    vector_size,
    vector_space,
)
from offline_rl.connectors.feature_labels import Label, leaf_labels, number_labels, repeated
from offline_rl.connectors.observation_pieces import ExtendingPiece
from offline_rl.connectors.piece import InputPiece, Setup
from offline_rl.connectors.window import Window, zero_unless
from offline_rl.episodes.spaces import Leaf, Space, categories, leaves, map_space, shape_of, to_leaves
from offline_rl.errors import InputError


class FrameStacking(InputPiece, built_in="frame_stacking"):
    """The last `frames` observations, oldest first, with zeros before the episode's start.

    Images are stacked along their channels, and embedded categories as indices. Every other leaf becomes one longer
    vector, with categories one-hot.
    """

    @checked
    def __init__(self, frames: PositiveInt = 4) -> None:
        super().__init__()
        self.frames = frames
        self.look_back = frames - 1

    def build(self, setup: Setup) -> Space:
        self._space, self._one_hot_up_to = setup.observation_space, setup.one_hot_up_to
        return map_space(self._stacked_space, self._space)

    def _stacked_space(self, leaf: Leaf) -> Space:
        axis = channel_axis(leaf)
        if is_embedded(leaf, self._one_hot_up_to):
            return MultiDiscrete(np.tile(categories(leaf)[0] + 1, self.frames))
        if axis is None:
            return vector_space(vector_size(leaf) * self.frames)
        assert isinstance(leaf, Box)
        shape = list(shape_of(leaf))
        if axis == 0:
            # An image without channels gets a channel axis, last.
            shape.append(1)
            axis = -1
        shape[axis] *= self.frames
        stacked = StackedImages(min(leaf.low.min(), 0), max(leaf.high.max(), 0), shape, np.dtype(leaf.dtype).type)
        stacked.channel_axis = axis
        return stacked

    def forward(self, window: Window) -> None:
        shifts = range(1 - self.frames, 1)
        mask = window.view("mask", shifts)

        def stack(index: int, leaf: Leaf, frames: Tensor) -> Tensor:
            axis = channel_axis(leaf)
            if is_embedded(leaf, self._one_hot_up_to):
                # Indices start at 1, so that 0 can pad the steps before the episode's start.
                starts = torch.as_tensor(categories(leaf)[1], device=frames.device).reshape(shape_of(leaf))
                indices: Tensor = zero_unless(mask, frames - starts + 1).flatten(2)
                return indices
            if axis is None:
                stacked: Tensor = zero_unless(mask, as_vector(leaf, frames)).flatten(2)
                return stacked
            return frames.movedim(2, -1) if axis == 0 else torch.cat(frames.unbind(2), dim=axis)

        window["obs"] = map_leaves(stack, self._space, window.view("obs", shifts))

    def rearrange(self, labels: Any) -> Any:
        """Does to the features' labels what `forward` does to their values."""

        def stack(index: int, leaf: Leaf, frame: list[Label]) -> list[Label]:
            if is_embedded(leaf, self._one_hot_up_to):
                # Each element's table begins with a row for the padding.
                tables = groupby(frame, attrgetter("slot"))
                frame = [label for slot, table in tables for label in (Label(slot, None), *table)]
            return repeated(frame, self.frames)

        return map_leaves(stack, self._space, labels)


class PreviousActionsAndRewards(ExtendingPiece, built_in="previous_actions_rewards"):
    """Adds the last `actions` actions (categories one-hot) and `rewards` rewards, oldest first, zero at the start."""

    @checked
    def __init__(self, actions: NonNegativeInt = 1, rewards: NonNegativeInt = 1) -> None:
        super().__init__()
        if actions == rewards == 0:
            raise InputError(f"{self.name}: actions and rewards are both 0, so the piece would add nothing.")
        self.actions, self.rewards = actions, rewards
        self.look_back = max(actions, rewards)

    def build(self, setup: Setup) -> Space:
        self._action_space = setup.action_space
        width = sum(vector_size(leaf) for leaf in leaves(setup.action_space, "action").values())
        sizes = {"previous_actions": self.actions * width, "previous_rewards": self.rewards}
        return self.extend_space(setup.observation_space, {key: size for key, size in sizes.items() if size})

    def forward(self, window: Window) -> None:
        features = {}
        if self.actions:
            shifts = range(-self.actions, 0)
            tensors = to_leaves(self._action_space, window.view("action", shifts), "action")
            vectors = [as_vector(leaf, tensors[name]) for name, leaf in leaves(self._action_space, "action").items()]
            features["previous_actions"] = zero_unless(window.view("mask", shifts), torch.cat(vectors, dim=-1)).flatten(
                2
            )
        if self.rewards:
            features["previous_rewards"] = window.view("reward", range(-self.rewards, 0))
        self.extend(window, features)

    def rearrange(self, labels: Any) -> Any:
        action_leaves = leaves(self._action_space, "action")
        action = [label for name, leaf in action_leaves.items() for label in leaf_labels(name, leaf)]
        added = {
            "previous_actions": repeated(action, self.actions),
            "previous_rewards": number_labels("reward", self.rewards),
        }
        return self.extended(labels, {key: added[key] for key in self._keys})
