"""A log's raw states and actions as matrices, for the dynamics model."""

import math
from collections.abc import Mapping

import torch
from gymnasium.spaces import Box
from torch import Tensor

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.episodes.spaces import AgentSpaces, from_leaves, leaves, map_values
from offline_rl.evaluation.off_policy.mlp_ensemble import action_vectors

_MAX_LEVELS = 4
"""A numeric column with at most this many distinct values, such as a flag or a tariff, counts as categorical."""
_HARD_LIMIT_SHARE = 0.01
_BAND_WIDTHS = (0.05, 0.002)
"""Shares of a column's range. The narrow one finds a limit that is seldom reached."""
_STANDARD_ERRORS = 4


def _piles_up(numbers: Tensor, end: Tensor, opposite: Tensor) -> Tensor:
    """For each column, whether that extreme is a hard limit of the system, which a replay must not pass.

    The log then piles up at it, as an empty queue does at 0, or towards it, as a cosine does at 1.
    """
    is_limit = (numbers == end).double().mean(dim=0) > _HARD_LIMIT_SHARE
    for width in _BAND_WIDTHS:
        bands = ((numbers - end) / (opposite - end) / width).floor()
        outermost, next_in = (bands == 0).sum(dim=0), (bands == 1).sum(dim=0)
        is_limit |= outermost - next_in > _STANDARD_ERRORS * (outermost + next_in).sqrt()
    return is_limit


class StateMatrix:
    """A state is a row of `numbers`, standardised, and a row of `levels`, each a category's index from 0."""

    def __init__(self, columns: Mapping[str, Tensor], spaces: AgentSpaces) -> None:
        """`columns` has the observation's leaves and the infos that the policy reads, each [steps, ...]."""
        self._columns = columns
        leaf_spaces = leaves(spaces.observation, "obs")
        values = torch.cat([column.reshape(len(column), -1).double() for column in columns.values()], dim=1)
        sizes = {name: math.prod(column.shape[1:]) for name, column in columns.items()}
        discrete = [not isinstance(leaf_spaces.get(name, Box(0, 1)), Box) for name in sizes for _ in range(sizes[name])]
        # Each column's distinct values, and each step's index into them.
        encodings = [column.unique(return_inverse=True) for column in values.T]
        categorical = torch.tensor(
            [flag or len(distinct) <= _MAX_LEVELS for flag, (distinct, _) in zip(discrete, encodings, strict=True)]
        )
        self._sizes = list(sizes.values())
        self._order = categorical.byte().argsort(stable=True)
        names = element_names(sizes, spaces.naming.columns.get("obs"), "obs")
        self.names = [names[index] for index in self._order.tolist()]
        """Column names: the numbers first, then the categories."""
        categories = [encoding for encoding, flag in zip(encodings, categorical, strict=True) if flag]
        self._level_values = [distinct for distinct, _ in categories]
        self.counts = [len(levels) for levels in self._level_values]
        self.levels = torch.stack([codes for _, codes in categories], dim=1) if categories else values[:, :0].long()
        numbers = values[:, ~categorical]
        self._mean = numbers.mean(dim=0)
        self._deviation = (numbers - self._mean).square().mean(dim=0).sqrt()
        self.numbers = ((numbers - self._mean) / self._deviation).float()
        low, high = self.numbers.amin(dim=0), self.numbers.amax(dim=0)
        self.low, self.high = (
            torch.where(_piles_up(self.numbers, end, opposite), end, end + 2 * (end - opposite))
            for end, opposite in ((low, high), (high, low))
        )
        self.width = self.numbers.shape[1] + sum(self.counts)

    def vectors(self, numbers: Tensor, levels: Tensor) -> Tensor:
        """[..., width], with categories one-hot."""
        one_hots = [torch.nn.functional.one_hot(levels[..., index], count) for index, count in enumerate(self.counts)]
        return torch.cat([numbers, *one_hots], dim=-1)

    def values(self, numbers: Tensor, levels: Tensor) -> Tensor:
        """[..., names], in the log's units."""
        categories = [values[levels[..., index, None]] for index, values in enumerate(self._level_values)]
        return torch.cat([self._mean + self._deviation * numbers, *categories], dim=-1)

    def columns(self, numbers: Tensor, levels: Tensor) -> dict[str, Tensor]:
        """The states as the policy's input columns, with one row per state."""
        values = self.values(numbers, levels).flatten(0, -2)[:, self._order.argsort()]
        columns = {}
        for (name, logged), column in zip(self._columns.items(), values.split(self._sizes, dim=1), strict=True):
            column = column if logged.is_floating_point() else column.round()
            columns[name] = column.to(logged.dtype).reshape(-1, *logged.shape[1:])
        return columns


class ActionMatrix:
    """The environment's actions, packed, with their numbers standardised."""

    def __init__(self, columns: Mapping[str, Tensor], spaces: AgentSpaces) -> None:
        self.layout, self._space = ActionLayout(spaces.action), spaces.action
        numbers = self.layout.split(self._packed(columns))[1].float()
        self._mean = numbers.mean(dim=0)
        deviation = (numbers - self._mean).square().mean(dim=0).sqrt()
        self._deviation = torch.where(deviation > 0, deviation, 1)
        self.logged = self.pack(columns)
        self.width = sum(self.layout.choices) + self.layout.dimensions
        leaf_spaces = leaves(spaces.action, "action")
        sizes = {name: math.prod(columns[name].shape[1:]) for name in leaf_spaces}
        names = element_names(sizes, spaces.naming.columns.get("action"), "action")
        element_leaves = [name for name, size in sizes.items() for _ in range(size)]
        order = sorted(range(len(names)), key=lambda index: isinstance(leaf_spaces[element_leaves[index]], Box))
        self.names = [names[index] for index in order]
        """Element names, in packed order."""
        self.vocabularies = [spaces.naming.vocabularies.get(element_leaves[index]) for index in order]

    def _packed(self, columns: Mapping[str, Tensor]) -> Tensor:
        nested = map_values(lambda leaf: leaf[:, None], from_leaves(self._space, columns, "action"))
        return self.layout.pack(nested)[:, 0]

    def pack(self, columns: Mapping[str, Tensor]) -> Tensor:
        choices, numbers = self.layout.split(self._packed(columns))
        return self.join(choices, (numbers - self._mean) / self._deviation)

    def join(self, choices: Tensor, numbers: Tensor) -> Tensor:
        return self.layout.join(choices if self.layout.choices else None, numbers if self.layout.dimensions else None)

    def vectors(self, actions: Tensor) -> Tensor:
        return action_vectors(self.layout, actions)

    def values(self, actions: Tensor) -> Tensor:
        """[..., names]: each choice's index, and each number in the log's units."""
        choices, numbers = self.layout.split(actions)
        return torch.cat([choices, self._mean + self._deviation * numbers], dim=-1)


def element_names(sizes: Mapping[str, int], table_columns: list[str] | None, role: str) -> list[str]:
    names = []
    for name, size in sizes.items():
        if name == role and table_columns is not None and len(table_columns) == size:
            names += table_columns
        else:
            short = name.removeprefix(f"{role}.")
            names += [short] if size == 1 else [f"{short}[{index}]" for index in range(size)]
    return names
