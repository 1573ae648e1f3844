"""Input pieces that reshape the present observation."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from pydantic import PositiveFloat
from torch import Tensor, nn

from offline_rl.connectors.features import as_vector, is_embedded, is_image, map_leaves, vector_size, vector_space
from offline_rl.connectors.moments import Moments, fit_moments
from offline_rl.connectors.piece import InputPiece, Setup
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Leaf, Space, child_name, children, leaves, map_space, shape_of, to_leaves
from offline_rl.errors import InputError, suggestion
from offline_rl.references import checked


class MeanStdFilter(InputPiece, built_in="mean_std_filter"):
    """Gives each number of a Box, images aside, mean 0 and deviation 1 over the training data, within ±`clip`.

    A column that was constant becomes zero: the network has learned nothing about its other values.
    Placeholders such as -9999 do not count towards the mean or the deviation.
    """

    @checked
    def __init__(self, clip: PositiveFloat | None = 10.0) -> None:
        super().__init__()
        self.clip = clip
        self.moments = nn.ModuleDict()

    def build(self, setup: Setup) -> Space:
        self._space = setup.observation_space
        for number, leaf in enumerate(leaves(self._space, "").values()):
            if self._filters(leaf):
                self.moments[str(number)] = Moments(shape_of(leaf))
        return map_space(
            lambda leaf: Box(-np.inf, np.inf, shape_of(leaf), np.float32) if self._filters(leaf) else leaf, self._space
        )

    @staticmethod
    def _filters(leaf: Leaf) -> bool:
        return isinstance(leaf, Box) and not is_image(leaf)

    def fit(self, windows: Callable[[], Iterable[Window]]) -> None:
        fit_moments(self.moments, windows, self._space, "obs", "mask")

    def forward(self, window: Window) -> None:
        window["obs"] = map_leaves(self._normalise, self._space, window["obs"])

    def _normalise(self, number: int, leaf: Leaf, values: Tensor) -> Tensor:
        if str(number) not in self.moments:
            return values
        moments = self.moments[str(number)]
        assert isinstance(moments, Moments)
        deviation = moments.deviation
        scale = torch.where(deviation > 1e-12 * moments.mean.abs(), 1 / deviation, 0)
        normalised = ((values - moments.mean) * scale).float()
        return normalised if self.clip is None else normalised.clamp(-self.clip, self.clip)


class FlattenObservations(InputPiece, built_in="flatten_observations"):
    """Joins the leaves into one vector, in sorted key order, with categories one-hot.

    With `keys`, only those entries of a Dict are joined. What is not joined, as images and the categories that the
    network embeds never are, stays beside the vector in a Dict, where the vector is called `flat`.
    """

    @checked
    def __init__(self, keys: list[str] | None = None) -> None:
        super().__init__()
        self.keys = keys

    def build(self, setup: Setup) -> Space:
        self._space = space = setup.observation_space
        parts = children(space) if isinstance(space, Dict) else None
        for key in self.keys or ():
            if parts is None or key not in parts:
                raise InputError(f"{self.name}: the observation has no key {key!r}. {suggestion(key, parts or ())}")
        self._untouched = {key: part for key, part in (parts or {}).items() if self.keys and key not in self.keys}
        skipped = {name for key, part in self._untouched.items() for name in leaves(part, child_name("obs", key))}
        chosen = {name: leaf for name, leaf in leaves(space, "obs").items() if name not in skipped}
        apart = [name for name, leaf in chosen.items() if is_image(leaf) or is_embedded(leaf, setup.one_hot_up_to)]
        self._joined = {name: leaf for name, leaf in chosen.items() if name not in apart}
        self._apart = {name.removeprefix("obs."): name for name in apart}
        if not self._joined:
            return space
        flat = vector_space(sum(vector_size(leaf) for leaf in self._joined.values()))
        beside = self._untouched | {key: chosen[name] for key, name in self._apart.items()}
        self._flat_key = free_key("flat", beside)
        return Dict({self._flat_key: flat, **beside}) if beside else flat

    def forward(self, window: Window) -> None:
        if not self._joined:
            return
        tensors = to_leaves(self._space, window["obs"], "obs")
        flat = torch.cat([as_vector(leaf, tensors[name]) for name, leaf in self._joined.items()], dim=-1)
        beside = {key: window["obs"][key] for key in self._untouched}
        beside |= {key: tensors[name] for key, name in self._apart.items()}
        window["obs"] = {self._flat_key: flat, **beside} if beside else flat


def free_key(key: str, taken: Iterable[str]) -> str:
    return free_key(f"{key}_", taken) if key in taken else key


class ExtendingPiece(InputPiece):
    """Adds vectors to the observation. One that is not yet a Dict moves under the key `observation`."""

    def extend_space(self, space: Space, sizes: dict[str, int]) -> Space:
        self._is_dict = isinstance(space, Dict)
        parts = dict(space.spaces) if isinstance(space, Dict) else {"observation": space}
        self._keys = {key: free_key(key, parts) for key in sizes}
        return Dict(parts | {self._keys[key]: vector_space(size) for key, size in sizes.items()})

    def extend(self, window: Window, vectors: dict[str, Tensor]) -> None:
        parts: dict[str, Any] = window["obs"] if self._is_dict else {"observation": window["obs"]}
        window["obs"] = parts | {self._keys[key]: vector for key, vector in vectors.items()}


class InfoToObservation(ExtendingPiece, built_in="info_to_observation"):
    """Adds numbers from `info` to the observation. `a.b` is `info["a"]["b"]`; an absent key reads as zero."""

    @checked
    def __init__(self, keys: list[str]) -> None:
        super().__init__()
        self.reads = [f"info.{key}" for key in keys]

    def build(self, setup: Setup) -> Space:
        return self.extend_space(setup.observation_space, {name: math.prod(setup.columns[name]) for name in self.reads})

    def forward(self, window: Window) -> None:
        self.extend(window, {name: window[name].reshape(*window["mask"].shape, -1) for name in self.reads})
