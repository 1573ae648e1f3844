"""Trains the "other" category, by putting it in the place of a real one in a small share of the samples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import AgentSpaces, from_leaves, to_leaves
from offline_rl.loading.device_transfer import upload

_ONE_SAMPLE_IN = 20


class CategoryDropout:
    """A sample loses one column at most, at all of its steps, so no known value is bootstrapped from "other"."""

    def __init__(self, spaces: AgentSpaces) -> None:
        self._space = spaces.observation
        self._other_codes = spaces.naming.other_codes()

    def draw(self, samples: int, entropy: Sequence[int], device: torch.device) -> Tensor:
        """[samples]: the number of the column to replace. Most are beyond the last column, and replace none."""
        draws = np.random.default_rng(entropy).integers(_ONE_SAMPLE_IN * len(self._other_codes), size=samples)
        return upload({"draws": draws}, device)["draws"]

    def apply(self, window: Window, draws: Tensor) -> None:
        values = to_leaves(self._space, window["obs"], "obs")
        for column, (name, code) in enumerate(self._other_codes.items()):
            values[name] = values[name].masked_fill((draws == column)[:, None] & window["mask"], code)
        window["obs"] = from_leaves(self._space, values, "obs")
