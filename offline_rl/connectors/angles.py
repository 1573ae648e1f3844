"""An input piece for observed angles, which jump where they wrap around."""

from typing import Any

import torch
from pydantic import NonNegativeInt

from offline_rl.code_references import checked
from offline_rl.connectors.element_selection import select_elements
from offline_rl.connectors.feature_kinds import vector_space
from offline_rl.connectors.feature_labels import repeated
from offline_rl.connectors.piece import InputPiece, Setup
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Space, from_leaves, leaves, map_space, to_leaves


class SinCosAngles(InputPiece, built_in="sin_cos_angles"):
    """Replaces the angles at `key` and `indices`. That leaf becomes its other numbers, the sines, then the cosines."""

    @checked
    def __init__(
        self, key: str | None = None, indices: list[NonNegativeInt] | None = None, degrees: bool = False
    ) -> None:
        super().__init__()
        self.key, self.indices, self.degrees = key, indices, degrees

    def build(self, setup: Setup) -> Space:
        self._space = setup.observation_space
        self._angles = angles = select_elements(self._space, self.key, self.indices, self.name, "observation")
        self._others = [index for index in range(angles.size) if index not in angles.indices]
        self.register_buffer("order", torch.tensor(self._others + angles.indices), persistent=False)
        names = iter(leaves(self._space, ""))
        encoded = vector_space(angles.size + len(angles.indices))
        return map_space(lambda leaf: encoded if next(names) == angles.leaf else leaf, self._space)

    def forward(self, window: Window) -> None:
        tensors = to_leaves(self._space, window["obs"], "")
        values = tensors[self._angles.leaf][..., None].flatten(2).index_select(2, self.order)
        if values.dtype != torch.float64:
            values = values.float()
        # onnxruntime has no cosine in float64.
        others, angles = values[..., : len(self._others)], values[..., len(self._others) :].float()
        if self.degrees:
            angles = angles * (torch.pi / 180)
        tensors[self._angles.leaf] = torch.cat([others, angles.sin().to(values), angles.cos().to(values)], dim=2)
        window["obs"] = from_leaves(self._space, tensors, "")

    def rearrange(self, labels: Any) -> Any:
        """Does to the features' labels what `forward` does to their values."""
        by_leaf = to_leaves(self._space, labels, "")
        numbers = by_leaf[self._angles.leaf]
        angles = [numbers[index] for index in self._angles.indices]
        by_leaf[self._angles.leaf] = [numbers[index] for index in self._others] + repeated(angles, 2)
        return from_leaves(self._space, by_leaf, "")
