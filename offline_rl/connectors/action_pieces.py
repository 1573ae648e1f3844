"""Action pieces: from the network's output to the environment's action, and back."""

from collections.abc import Callable, Iterable
from typing import Protocol, cast

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from offline_rl.code_references import checked
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.feature_kinds import map_leaves
from offline_rl.connectors.moments import Moments, fit_moments
from offline_rl.connectors.piece import ActionPiece, Setup
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Leaf, Space, leaves, map_space


class Distribution(Protocol):
    def greedy(self) -> Tensor: ...
    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]: ...


class OutputWindow(Window):
    """The current step of live trajectories, with the network's action distribution for it."""

    distribution: Distribution
    noise: Tensor
    """Standard normal, [trajectories, action width * chunk length]."""
    has_density: bool
    """False if the policy cannot say how probable one step's action is."""
    sample: bool | None
    """If not None, overrides the `sample` setting of `ChooseAction`."""


class ChooseAction(ActionPiece, built_in="choose_action"):
    """Takes the most likely action, or with `sample` draws one. A flow policy has no likeliest one, and draws."""

    @checked
    def __init__(self, sample: bool = False) -> None:
        super().__init__()
        self.sample = sample

    def build(self, setup: Setup) -> Space:
        self._layout, self._chunk = ActionLayout(setup.action_space), setup.chunk
        return setup.action_space

    def forward(self, window: Window) -> None:
        assert isinstance(window, OutputWindow)
        sample = self.sample if window.sample is None else window.sample
        if sample:
            packed, log_probability = window.distribution.sample(window.noise)
            if window.has_density:
                window["action_logp"] = log_probability[:, None]
        else:
            packed = window.distribution.greedy()
            # A greedy discrete action has probability 1. A greedy continuous action has no density.
            if not self._layout.dimensions:
                window["action_logp"] = torch.zeros(packed.shape[0], 1, device=packed.device)
        steps = packed[:, None]
        if self._chunk.length > 1:
            steps = packed.reshape(-1, self._chunk.length, self._layout.width)[:, : self._chunk.executed]
        window["action"] = window["sampled_action"] = self._layout.unpack(steps)

    def inverse(self, window: Window) -> None:
        """Does nothing: recorded actions have already been chosen."""


class _Bounds(nn.Module):
    """A Box's bounds, and the linear map from [-1, 1] onto the elements that are bounded on both sides."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    bounded: Tensor

    def __init__(self, box: Box) -> None:
        super().__init__()
        low, high = box.low.astype(np.float64), box.high.astype(np.float64)
        bounded = _bounded(box)
        start, stop = np.where(bounded, low, -1), np.where(bounded, high, 1)
        arrays = {"low": low, "high": high, "centre": (start + stop) / 2, "radius": (stop - start) / 2}
        for name, array in (arrays | {"bounded": bounded}).items():
            self.register_buffer(name, torch.as_tensor(array), persistent=False)


def _bounded(box: Box) -> np.typing.NDArray[np.bool_]:
    """Some environments write the largest float32 where they mean infinity."""
    return np.asarray((box.low.astype(np.float64) > -1e30) & (box.high.astype(np.float64) < 1e30))


class _BoxPiece(ActionPiece):
    """Base class of pieces that transform an action's Box leaves and pass the others through."""

    def build(self, setup: Setup) -> Space:
        self._space = setup.action_space
        indexed_leaves = enumerate(leaves(self._space, "action").values())
        self.bounds = nn.ModuleDict(
            {str(index): _Bounds(leaf) for index, leaf in indexed_leaves if isinstance(leaf, Box)}
        )
        return self._space

    def _apply_to_boxes(self, window: Window, function: Callable[[str, Tensor], Tensor]) -> None:
        def apply(index: int, leaf: Leaf, values: Tensor) -> Tensor:
            return function(str(index), values) if isinstance(leaf, Box) else values

        if self.bounds:
            window["action"] = map_leaves(apply, self._space, window["action"])


class UnsquashActions(_BoxPiece, built_in="unsquash_actions"):
    """The network works in [-1, 1]; this maps that range linearly onto each element's bounds.

    An element that lacks a bound is standardised instead, by its mean and standard deviation in the training data.
    """

    def build(self, setup: Setup) -> Space:
        def network_space(leaf: Leaf) -> Space:
            if not isinstance(leaf, Box):
                return leaf
            limit = np.where(_bounded(leaf), 1, np.inf).astype(np.float32)
            return Box(-limit, limit, dtype=np.float32)

        space = super().build(setup)
        self.moments = nn.ModuleDict()
        for index, leaf in enumerate(leaves(space, "action").values()):
            if isinstance(leaf, Box) and not _bounded(leaf).all():
                self.moments[str(index)] = Moments(leaf.shape)
        return map_space(network_space, space)

    def fit(self, windows: Callable[[], Iterable[Window]]) -> None:
        fit_moments(self.moments, windows, self._space, "action", "acted")

    def _centre_and_radius(self, key: str) -> tuple[Tensor, Tensor]:
        bounds = cast(_Bounds, self.bounds[key])
        if key not in self.moments:
            return bounds.centre, bounds.radius
        moments = cast(Moments, self.moments[key])
        deviation = torch.where(moments.varies, moments.deviation, 1)
        return (
            torch.where(bounds.bounded, bounds.centre, moments.mean),
            torch.where(bounds.bounded, bounds.radius, deviation),
        )

    def forward(self, window: Window) -> None:
        def unsquash(key: str, values: Tensor) -> Tensor:
            centre, radius = self._centre_and_radius(key)
            return centre + radius * values

        self._apply_to_boxes(window, unsquash)
        self._rescale_density(window, -1)

    def inverse(self, window: Window) -> None:
        def squash(key: str, values: Tensor) -> Tensor:
            centre, radius = self._centre_and_radius(key)
            return torch.where(radius > 0, (values - centre) / radius, 0)

        self._apply_to_boxes(window, squash)
        self._rescale_density(window, +1)

    def _rescale_density(self, window: Window, sign: int) -> None:
        """Corrects `action_logp` for the change of variables."""
        if "action_logp" in window:
            for key in self.bounds:
                radius = self._centre_and_radius(key)[1]
                log_jacobian = torch.where(radius > 0, radius, 1).log().sum().float()
                window["action_logp"] = window["action_logp"] + sign * log_jacobian


def rescaling(source: UnsquashActions, target: UnsquashActions) -> tuple[Tensor, Tensor]:
    """The offset and scale [dimensions] at which the network's actions mean to `target` what they meant to `source`."""
    offsets, scales = [torch.zeros(0)], [torch.zeros(0)]
    for key in source.bounds:
        (old_centre, old_radius), (centre, radius) = source._centre_and_radius(key), target._centre_and_radius(key)
        offsets.append(torch.where(radius > 0, (old_centre - centre) / radius, 0).flatten().float())
        scales.append(torch.where(radius > 0, old_radius / radius, 1).flatten().float())
    return torch.cat(offsets), torch.cat(scales)


def covers(target: UnsquashActions, source: UnsquashActions) -> bool:
    """Whether every action within the bounds of `source` is within those of `target`."""
    pairs = [(cast(_Bounds, source.bounds[key]), cast(_Bounds, target.bounds[key])) for key in source.bounds]
    return all(((new.low <= old.low) & (new.high >= old.high)).all() for old, new in pairs)


class ClipActions(_BoxPiece, built_in="clip_actions"):
    """Clips actions to their bounds, both those sent to the environment and the recorded ones."""

    def forward(self, window: Window) -> None:
        def clip(key: str, values: Tensor) -> Tensor:
            bounds = cast(_Bounds, self.bounds[key])
            return values.double().clamp(bounds.low, bounds.high)

        self._apply_to_boxes(window, clip)

    def inverse(self, window: Window) -> None:
        self.forward(window)
