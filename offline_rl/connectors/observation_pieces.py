"""Input pieces that normalise, flatten or extend the current observation."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from pydantic import PositiveFloat
from torch import Tensor, nn

from offline_rl.code_references import checked
from offline_rl.connectors.feature_kinds import as_vector, is_embedded, is_image, map_leaves, vector_size, vector_space
from offline_rl.connectors.feature_labels import number_labels
from offline_rl.connectors.moments import Moments, fit_moments
from offline_rl.connectors.piece import InputPiece, Setup
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Leaf, Space, child_name, children, leaves, map_space, shape_of, to_leaves
from offline_rl.errors import InputError, suggestion


class MeanStdFilter(InputPiece, built_in="mean_std_filter"):
    """Standardises each Box that is not an image by the training data's statistics, and clips it to ±`clip`.

    A column that was constant becomes zero: the network has learned nothing about its other values.
    Placeholders such as -9999 do not count towards the mean or the standard deviation.
    """

    @checked
    def __init__(self, clip: PositiveFloat | None = 10.0) -> None:
        super().__init__()
        self.clip = clip
        self.moments = nn.ModuleDict()

    def build(self, setup: Setup) -> Space:
        self._space = setup.observation_space
        for index, leaf in enumerate(leaves(self._space, "").values()):
            if self._is_normalised(leaf):
                self.moments[str(index)] = Moments(shape_of(leaf))
        return map_space(
            lambda leaf: Box(-np.inf, np.inf, shape_of(leaf), np.float32) if self._is_normalised(leaf) else leaf,
            self._space,
        )

    @staticmethod
    def _is_normalised(leaf: Leaf) -> bool:
        return isinstance(leaf, Box) and not is_image(leaf)

    def fit(self, windows: Callable[[], Iterable[Window]]) -> None:
        fit_moments(self.moments, windows, self._space, "obs", "mask")

    def refit_constant_columns(self, windows: Callable[[], Iterable[Window]]) -> bool:
        """Fits the columns that were constant and vary in these windows. Returns whether there were any."""
        fitted = self._leaf_moments
        fresh = {
            key: Moments(moments.mean.shape).to(moments.mean.device)
            for key, moments in fitted.items()
            if not moments.varies.all()
        }
        fit_moments(nn.ModuleDict(fresh), windows, self._space, "obs", "mask")
        has_changed = False
        for key, new in fresh.items():
            old = fitted[key]
            refitted = new.varies & ~old.varies
            old.mean.copy_(torch.where(refitted, new.mean, old.mean))
            old.squares.copy_(torch.where(refitted, new.deviation.square() * old.count, old.squares))
            has_changed |= bool(refitted.any())
        return has_changed

    @property
    def _leaf_moments(self) -> Mapping[str, Moments]:
        return cast(Mapping[str, Moments], self.moments)

    @property
    def width(self) -> int:
        """How many numbers it standardises."""
        return sum(moments.mean.numel() for moments in self._leaf_moments.values())

    def columns(self, window: Window) -> Tensor:
        """[rows, steps, width]: those numbers, side by side."""
        tensors = list(to_leaves(self._space, window["obs"], "obs").values())
        return torch.cat([tensors[int(key)].reshape(*window["mask"].shape, -1).double() for key in self.moments], dim=2)

    def hide(self, columns: Tensor) -> None:
        """Treats these of its `columns`, bool [width], as constant."""
        fitted = list(self._leaf_moments.values())
        for moments, hidden in zip(fitted, columns.split([moments.mean.numel() for moments in fitted]), strict=True):
            moments.squares.masked_fill_(hidden.view_as(moments.squares).to(moments.squares.device), 0)

    def forward(self, window: Window) -> None:
        window["obs"] = map_leaves(self._normalise, self._space, window["obs"])

    def _normalise(self, index: int, leaf: Leaf, values: Tensor) -> Tensor:
        if str(index) not in self.moments:
            return values
        moments = self.moments[str(index)]
        assert isinstance(moments, Moments)
        scale = torch.where(moments.varies, 1 / moments.deviation, 0)
        normalised = ((values - moments.mean) * scale).float()
        return normalised if self.clip is None else normalised.clamp(-self.clip, self.clip)


class FlattenObservations(InputPiece, built_in="flatten_observations"):
    """Joins the leaves into one vector, in sorted key order, with categories one-hot.

    With `keys`, only those entries of a Dict are joined. Images and embedded categories are never joined. If anything
    is left over, the output is a Dict that holds it, with the vector under the key `flat`.
    """

    @checked
    def __init__(self, keys: list[str] | None = None) -> None:
        super().__init__()
        self.keys = keys

    def build(self, setup: Setup) -> Space:
        self._space = space = setup.observation_space
        subspaces = children(space) if isinstance(space, Dict) else None
        for key in self.keys or ():
            if subspaces is None or key not in subspaces:
                raise InputError(f"{self.name}: the observation has no key {key!r}. {suggestion(key, subspaces or ())}")
        self._untouched = {
            key: subspace for key, subspace in (subspaces or {}).items() if self.keys and key not in self.keys
        }
        skipped = {
            name for key, subspace in self._untouched.items() for name in leaves(subspace, child_name("obs", key))
        }
        selected = {name: leaf for name, leaf in leaves(space, "obs").items() if name not in skipped}
        separate = [name for name, leaf in selected.items() if is_image(leaf) or is_embedded(leaf, setup.one_hot_up_to)]
        self._joined = {name: leaf for name, leaf in selected.items() if name not in separate}
        self._separate = {name.removeprefix("obs."): name for name in separate}
        if not self._joined:
            return space
        flat = vector_space(sum(vector_size(leaf) for leaf in self._joined.values()))
        unflattened = self._untouched | {key: selected[name] for key, name in self._separate.items()}
        self._flat_key = free_key("flat", unflattened)
        return Dict({self._flat_key: flat, **unflattened}) if unflattened else flat

    def forward(self, window: Window) -> None:
        if not self._joined:
            return
        tensors = to_leaves(self._space, window["obs"], "obs")
        flat = torch.cat([as_vector(leaf, tensors[name]) for name, leaf in self._joined.items()], dim=-1)
        window["obs"] = self._output(flat, window["obs"], tensors)

    def rearrange(self, labels: Any) -> Any:
        """Does to the features' labels what `forward` does to their values."""
        if not self._joined:
            return labels
        by_leaf = to_leaves(self._space, labels, "obs")
        return self._output([label for name in self._joined for label in by_leaf[name]], labels, by_leaf)

    def _output(self, flat: Any, observation: Any, by_leaf: dict[str, Any]) -> Any:
        unflattened = {key: observation[key] for key in self._untouched}
        unflattened |= {key: by_leaf[name] for key, name in self._separate.items()}
        return {self._flat_key: flat, **unflattened} if unflattened else flat


def free_key(key: str, existing_keys: Iterable[str]) -> str:
    """`key`, with underscores appended until it is unused."""
    return free_key(f"{key}_", existing_keys) if key in existing_keys else key


class ExtendingPiece(InputPiece):
    """Base class of pieces that add vectors to the observation. A non-Dict one moves under the key `observation`."""

    def extend_space(self, space: Space, sizes: dict[str, int]) -> Space:
        self._is_dict = isinstance(space, Dict)
        subspaces = dict(space.spaces) if isinstance(space, Dict) else {"observation": space}
        self._keys = {key: free_key(key, subspaces) for key in sizes}
        return Dict(subspaces | {self._keys[key]: vector_space(size) for key, size in sizes.items()})

    def extend(self, window: Window, vectors: dict[str, Tensor]) -> None:
        window["obs"] = self.extended(window["obs"], vectors)

    def extended(self, observation: Any, vectors: dict[str, Any]) -> dict[str, Any]:
        entries: dict[str, Any] = observation if self._is_dict else {"observation": observation}
        return entries | {self._keys[key]: vector for key, vector in vectors.items()}


class InfoToObservation(ExtendingPiece, built_in="info_to_observation"):
    """Adds numbers from `info` to the observation. `a.b` is `info["a"]["b"]`; an absent key reads as zero."""

    @checked
    def __init__(self, keys: list[str]) -> None:
        super().__init__()
        self.reads = [f"info.{key}" for key in keys]

    def build(self, setup: Setup) -> Space:
        self._sizes = {name: math.prod(setup.columns[name]) for name in self.reads}
        return self.extend_space(setup.observation_space, self._sizes)

    def forward(self, window: Window) -> None:
        self.extend(window, {name: window[name].reshape(*window["mask"].shape, -1) for name in self.reads})

    def rearrange(self, labels: Any) -> Any:
        return self.extended(
            labels, {name: number_labels(self._keys[name], size) for name, size in self._sizes.items()}
        )
