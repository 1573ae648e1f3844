"""One step of a module as a function of plain tensors, which is what ONNX can hold."""

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.connectors.action_pieces import ChooseAction
from offline_rl.connectors.connectors import reach
from offline_rl.connectors.window import nested_window
from offline_rl.episodes.spaces import Leaf, categories, leaves, shape_of, to_leaves
from offline_rl.episodes.validation import stored_dtype
from offline_rl.errors import InputError
from offline_rl.policy.module_policy import ModulePolicy

STATE, NEXT_STATE = "state.", "next_state."


class StepGraph(nn.Module):
    """Every tensor has the batch as its first axis. A state is all zeros at the start of an episode."""

    def __init__(self, module: ModulePolicy) -> None:
        super().__init__()
        self.module = module
        self._actions, self._look_back = (
            leaves(module.spaces.action, "action"),
            reach(module.connectors.input_stages)[0],
        )
        self._blank = {name: torch.from_numpy(own) for name, own in module.initial_state.history.items()}
        self._kinds = {name: torch.zeros(own.shape[1:], dtype=own.dtype) for name, own in self._blank.items()}
        self._left_out: set[str] = set()
        # What the pieces can do without is no input, and is not kept in the state.
        for name in ("reward", "step", "agent"):
            self._left_out.add(name)
            try:
                with torch.no_grad():
                    self(*self.examples(2).values())
            except (InputError, KeyError):
                self._left_out.remove(name)

    def examples(self, rows: int) -> dict[str, Tensor]:
        """Valid inputs by name, in order."""
        module, kept = self.module, [name for name in self._kinds if name not in self._left_out]
        given = {name: self._kinds[name] for name in kept if name not in ("mask", "step", *self._actions)}
        for name, leaf in leaves(module.spaces.observation, "obs").items():
            if not hasattr(leaf, "low"):
                given[name] = given[name] + torch.tensor(categories(leaf)[1].reshape(shape_of(leaf))).to(given[name])
        layout = module.connectors.layout
        if module.masked:
            given["action_mask"] = torch.ones(sum(layout.choices), dtype=torch.bool)
        if any(isinstance(own, ChooseAction) and own.sample for own in module.connectors.module_to_env):
            given["noise"] = torch.zeros(layout.width)
        given |= {STATE + name: self._blank[name] for name in kept if self._look_back}
        if "step" in kept:
            given[STATE + "steps"] = self._kinds["step"]
        if (memory := module.initial_state.memory) is not None:
            given[STATE + "memory"] = memory
        return {name: own.expand(rows, *own.shape).clone() for name, own in given.items()}

    def output_names(self) -> list[str]:
        states = [name.removeprefix(STATE) for name in self.examples(1) if name.startswith(STATE)]
        return [*self._actions, *(NEXT_STATE + name for name in states), "valid"]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        module, given, rows = self.module, dict(zip(self.examples(1), tensors, strict=True)), tensors[0].shape[0]
        present = {name: own for name, own in given.items() if name != "reward"} | {"mask": torch.ones(rows).bool()}
        present |= {"step": given[STATE + "steps"]} if STATE + "steps" in given else {}
        columns = {}
        for name, kind in self._kinds.items():
            if name not in self._left_out:
                now = present.get(name, kind.expand(rows, *kind.shape))[:, None]
                columns[name] = torch.cat([self._past(name, given), now], dim=1) if self._look_back else now
        window = nested_window(dict(columns), module.spaces, module.agents)
        noise = given.get("noise", torch.zeros(rows, module.connectors.layout.width))
        output, memory = module.respond(window, given.get(STATE + "memory"), given.get("action_mask"), noise, None)

        results = {NEXT_STATE + name: own[:, 1:] for name, own in columns.items()}
        for name, own in to_leaves(module.spaces.action, output["action"], "action").items():
            dtype = torch.from_numpy(np.zeros(0, stored_dtype(self._actions[name]))).dtype
            own = (own.round() if own.is_floating_point() and not dtype.is_floating_point else own).to(dtype)
            results[name] = own[:, 0]
            results[NEXT_STATE + name] = torch.cat([columns[name][:, :-1], own.to(columns[name])], dim=1)[:, 1:]
        results |= {} if memory is None else {NEXT_STATE + "memory": memory}
        results |= {NEXT_STATE + "steps": present["step"] + 1} if "step" in present else {}
        valid = self._valid(given, rows)
        for name in self.output_names()[:-1]:
            is_state = name.startswith(NEXT_STATE)
            instead = given[STATE + name.removeprefix(NEXT_STATE)] if is_state else _no_action(self._actions[name])
            results[name] = _choose(valid, results[name], instead)
        return *(results[name] for name in self.output_names()[:-1]), valid

    def _valid(self, given: dict[str, Tensor], rows: int) -> Tensor:
        """[rows]: false where `act` would refuse the inputs."""
        given = given | ({"reward": self._last_reward(given)} if "reward" in given else {})
        checks = [tensor.float().isfinite() for tensor in given.values() if tensor.is_floating_point()]
        for name, leaf in leaves(self.module.spaces.observation, "obs").items():
            if not hasattr(leaf, "low"):
                counts, starts = (torch.tensor(part.reshape(shape_of(leaf))).long() for part in categories(leaf))
                checks.append((given[name].long() >= starts) & (given[name].long() < starts + counts))
        if "action_mask" in given:
            checks += [
                part.float().sum(1) > 0 for part in given["action_mask"].split(self.module.connectors.layout.choices, 1)
            ]
        faults = sum(((~check).float().reshape(rows, -1).sum(dim=1) for check in checks), torch.zeros(rows))
        return faults == 0

    def _last_reward(self, given: dict[str, Tensor]) -> Tensor:
        """A reward arrives one step after its action, and there is none before the first."""
        return torch.where(given[STATE + "mask"][:, -1], given["reward"], 0) if self._look_back else given["reward"]

    def _past(self, name: str, given: dict[str, Tensor]) -> Tensor:
        past = given[STATE + name]
        if name != "reward":
            return past
        return torch.cat([past[:, :-1], self._last_reward(given)[:, None]], dim=1)


def _no_action(leaf: Leaf) -> Tensor:
    """A value outside the space."""
    if (dtype := stored_dtype(leaf)).kind == "f":
        return torch.from_numpy(np.array(np.nan, dtype))
    lowest = int(np.min(leaf.low if hasattr(leaf, "low") else categories(leaf)[1]))
    return torch.from_numpy(np.array(min(lowest - 1, -1)).astype(dtype))


def _choose(flags: Tensor, values: Tensor, instead: Tensor) -> Tensor:
    """By row. onnxruntime can choose only among some types."""
    wide = values.dtype if values.is_floating_point() else torch.int64
    flags = flags.reshape(-1, *[1] * (values.ndim - 1))
    return torch.where(flags, values.to(wide), instead.to(wide)).to(values.dtype)
