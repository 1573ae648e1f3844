"""The trajectory view that pieces work on: consecutive steps from each of many trajectories."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.episodes.spaces import AgentSpaces, from_leaves, map_values
from offline_rl.errors import InputError, suggestion


def zero_unless(keep: Tensor, value: Any) -> Any:
    """Zeroes a nested value wherever `keep`, which matches its leading axes, is false."""

    def zeroed(leaf: Tensor) -> Tensor:
        mask = keep.reshape(keep.shape + (1,) * (leaf.ndim - keep.ndim))
        # onnxruntime has no masked fill for booleans or small integers.
        if leaf.dtype == torch.bool:
            return leaf & mask
        return leaf.masked_fill(~mask, 0) if leaf.is_floating_point() else leaf * mask

    return map_values(zeroed, value)


class Window:
    """Columns shaped [trajectories, time, ...]. A nested column is a dict or tuple of such tensors.

    `window[name]` is a column at the steps that a piece must produce, and `window.view(name, shift)` is that column
    at other steps of the same trajectory. `window["mask"]` is false at the steps that do not exist.
    """

    def __init__(self, columns: dict[str, Any], agents: Sequence[str] = ()) -> None:
        self.columns = columns
        self.rng: np.random.Generator | None = None
        """For data augmentation. Only a training batch has one, seeded by its position in the run."""
        self._agents = agents
        self._context = columns
        self._back = self._ahead = 0
        self._reader = "A piece"
        self._past_only: Sequence[str] = ()

    @property
    def length(self) -> int:
        return int(self.columns["mask"].shape[1])

    def focus(self, back: int, ahead: int, reader: str = "A piece", past_only: Sequence[str] = ()) -> "Window":
        """The window without its first `back` and last `ahead` steps, which `view` can still read."""
        steps = slice(back, self.length - ahead)
        columns = map_values(lambda leaf: leaf[:, steps], self.columns) if back or ahead else dict(self.columns)
        window = Window(columns, self._agents)
        window._context, window._back, window._ahead = self.columns, back, ahead
        window._reader, window._past_only, window.rng = reader, past_only, self.rng
        return window

    def held(self, steps: int) -> "Window":
        """[trajectories * time, steps]: each step as a trajectory of its own, in which every column stays the same."""

        def hold(leaf: Tensor) -> Tensor:
            return leaf.flatten(0, 1)[:, None].expand(-1, steps, *leaf.shape[2:])

        return Window(map_values(hold, self.columns), self._agents)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Any:
        self._check_readable(self.columns, name, 0)
        return self.columns[name]

    def __setitem__(self, name: str, value: Any) -> None:
        """Adds a column or replaces one."""

        def check(leaf: Any) -> None:
            expected = tuple(self.columns["mask"].shape)
            if not isinstance(leaf, Tensor) or leaf.shape[:2] != expected:
                actual = tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
                raise InputError(
                    f"{self._reader} set {name!r} to {actual}; it must be a tensor whose shape starts {expected}."
                )

        map_values(check, value)
        self.columns[name] = value

    def change(self, name: str, function: Callable[[Tensor], Tensor]) -> None:
        """Applies a function to each tensor of a column."""
        self[name] = map_values(function, self[name])

    def view(self, name: str, shift: int | Sequence[int]) -> Any:
        """A column as the piece received it, `shift` steps later; zero outside the trajectory.

        Several shifts, such as `range(-3, 1)`, make a new axis: [trajectories, time, shifts, ...].
        """
        if not isinstance(shift, int):
            return map_values(lambda *views: torch.stack(views, dim=2), *(self.view(name, offset) for offset in shift))
        self._check_readable(self._context, name, shift)
        steps = slice(self._back + shift, self._back + shift + self.length)
        return zero_unless(
            self._context["mask"][:, steps], map_values(lambda leaf: leaf[:, steps], self._context[name])
        )

    def agents(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each agent of the module with a mask of its trajectories, bool [trajectories]."""
        agent_indices = self.columns["agent"].amax(dim=1)
        for index, agent in enumerate(self._agents):
            yield agent, agent_indices == index

    def _check_readable(self, columns: dict[str, Any], name: str, shift: int) -> None:
        if name not in columns:
            if name == "reward":
                hint = "The data must have rewards, and act() must be given reward= after the first step."
            elif name.startswith(("info.", "extra.")):
                hint = "The piece must list it in `reads`, and act() must be given info=."
            else:
                hint = suggestion(name, columns)
            raise InputError(f"{self._reader} reads the column {name!r}, which is not there. {hint}")
        if shift >= 0 and name in self._past_only:
            raise InputError(
                f"{self._reader} reads this step's {name}, which is not known when the policy acts. "
                f"Use window.view({name!r}, -1) for the step before."
            )
        if not -self._back <= shift <= self._ahead:
            raise InputError(
                f"{self._reader} reads {name!r} at shift {shift}, but its look_back is {self._back} and its "
                f"look_ahead {self._ahead}. Raise them on the piece, or set look_back in the job."
            )


def nested_window(columns: dict[str, Tensor], spaces: AgentSpaces, agents: Sequence[str]) -> Window:
    """A window in which the flat per-leaf columns are nested under `obs` and `action`.

    `raw_obs` keeps the observation in the environment's units, whatever the input pieces make of `obs`.
    """
    nested = {
        "obs": from_leaves(spaces.observation, columns, "obs"),
        "action": from_leaves(spaces.action, columns, "action"),
    }
    other_columns = {name: column for name, column in columns.items() if name.partition(".")[0] not in nested}
    raw_observation = from_leaves(spaces.observation, columns, "obs")
    return Window(nested | other_columns | {"raw_obs": raw_observation}, agents)
