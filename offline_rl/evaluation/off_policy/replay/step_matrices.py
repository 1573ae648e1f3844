"""A log's raw steps as matrices, for the model that replays it."""

import math
from collections.abc import Mapping

import torch
from gymnasium.spaces import Box
from torch import Tensor

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.episodes.spaces import AgentSpaces, from_leaves, leaves, map_values
from offline_rl.evaluation.off_policy.ensemble import action_vectors

_MOST_LEVELS = 4
"""A column of numbers with no more values than this, as a flag or a tariff, is a category."""
_FLOOR_SHARE = 0.01


class StateMatrix:
    """A state is a row of `numbers`, standardised, and a row of `levels`, each a category's index from 0."""

    def __init__(self, columns: Mapping[str, Tensor], spaces: AgentSpaces) -> None:
        """`columns` has the observation's leaves and the infos that the policy reads, each [steps, ...]."""
        self._columns, known = columns, leaves(spaces.observation, "obs")
        values = torch.cat([column.reshape(len(column), -1).double() for column in columns.values()], dim=1)
        sizes = {name: math.prod(column.shape[1:]) for name, column in columns.items()}
        discrete = [not isinstance(known.get(name, Box(0, 1)), Box) for name in sizes for _ in range(sizes[name])]
        distinct = [column.unique(return_inverse=True) for column in values.T]
        categorical = torch.tensor(
            [flag or len(found[0]) <= _MOST_LEVELS for flag, found in zip(discrete, distinct, strict=True)]
        )
        self._sizes, self._order = list(sizes.values()), categorical.byte().argsort(stable=True)
        names = element_names(sizes, spaces.naming.columns.get("obs"), "obs")
        self.names = [names[at] for at in self._order.tolist()]
        """Of the numbers, and then of the categories."""
        kept = [found for found, flag in zip(distinct, categorical, strict=True) if flag]
        self._level_values = [found[0] for found in kept]
        self.counts = [len(levels) for levels in self._level_values]
        self.levels = torch.stack([found[1] for found in kept], dim=1) if kept else values[:, :0].long()
        numbers = values[:, ~categorical]
        self._mean = numbers.mean(dim=0)
        self._deviation = (numbers - self._mean).square().mean(dim=0).sqrt()
        self.numbers = ((numbers - self._mean) / self._deviation).float()
        low, high = self.numbers.amin(dim=0), self.numbers.amax(dim=0)
        # A value at which the log piles up, as an empty queue does at 0, is a limit of the plant.
        self.low, self.high = (
            torch.where((self.numbers == end).double().mean(dim=0) > _FLOOR_SHARE, end, end + 2 * (end - other))
            for end, other in ((low, high), (high, low))
        )
        self.width = self.numbers.shape[1] + sum(self.counts)

    def vectors(self, numbers: Tensor, levels: Tensor) -> Tensor:
        """[..., width], with categories one-hot."""
        hot = [torch.nn.functional.one_hot(levels[..., at], count) for at, count in enumerate(self.counts)]
        return torch.cat([numbers, *hot], dim=-1)

    def values(self, numbers: Tensor, levels: Tensor) -> Tensor:
        """[..., names], in the log's units."""
        words = [values[levels[..., at, None]] for at, values in enumerate(self._level_values)]
        return torch.cat([self._mean + self._deviation * numbers, *words], dim=-1)

    def columns(self, numbers: Tensor, levels: Tensor) -> dict[str, Tensor]:
        """As the policy takes them, with one row per state."""
        values = self.values(numbers, levels).flatten(0, -2)[:, self._order.argsort()]
        found = {}
        for (name, logged), part in zip(self._columns.items(), values.split(self._sizes, dim=1), strict=True):
            part = part if logged.is_floating_point() else part.round()
            found[name] = part.to(logged.dtype).reshape(-1, *logged.shape[1:])
        return found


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
        found = leaves(spaces.action, "action")
        sizes = {name: math.prod(columns[name].shape[1:]) for name in found}
        names = element_names(sizes, spaces.naming.columns.get("action"), "action")
        owners = [name for name, size in sizes.items() for _ in range(size)]
        order = sorted(range(len(names)), key=lambda at: isinstance(found[owners[at]], Box))
        self.names = [names[at] for at in order]
        """In their packed order."""
        self.words = [spaces.naming.vocabularies.get(owners[at]) for at in order]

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
            names += [short] if size == 1 else [f"{short}[{at}]" for at in range(size)]
    return names
