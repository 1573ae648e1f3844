"""One step of a module as a function of plain tensors, the form that ONNX export needs."""

import math
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.connectors.action_pieces import ChooseAction
from offline_rl.connectors.module_pipelines import total_context
from offline_rl.connectors.window import nested_window
from offline_rl.episodes.spaces import Leaf, categories, leaves, shape_of, to_leaves
from offline_rl.episodes.validation import stored_dtype
from offline_rl.errors import InputError
from offline_rl.policy.module_policy import ModulePolicy

STATE, NEXT_STATE = "state.", "next_state."
_QUEUE = "queue."


class StepGraph(nn.Module):
    """Every tensor has the batch as its first axis. A state is all zeros at the start of an episode."""

    def __init__(self, module: ModulePolicy) -> None:
        super().__init__()
        self.module = module
        self._action_leaves = leaves(module.spaces.action, "action")
        self._look_back, _ = total_context(module.connectors.input_stages)
        self._initial_history = {name: torch.from_numpy(past) for name, past in module.initial_state.history.items()}
        self._zero_rows = {
            name: torch.zeros(past.shape[1:], dtype=past.dtype) for name, past in self._initial_history.items()
        }
        self._omitted: set[str] = set()
        # A greedy continuous action has no density, and a piece of the user's own need not give one.
        has_probability = module.has_density and (module.samples or not module.connectors.layout.dimensions)
        is_built_in = any(type(piece) is ChooseAction for piece in module.connectors.module_to_env)
        self._probability = ["probability"] if has_probability and is_built_in else []
        self._other_codes = module.spaces.naming.other_codes()
        # A column that the pieces run without is omitted from both the inputs and the state.
        for name in ("reward", "step", "agent"):
            self._omitted.add(name)
            try:
                with torch.no_grad():
                    self(*self.examples(2).values())
            except (InputError, KeyError):
                self._omitted.remove(name)

    def examples(self, rows: int) -> dict[str, Tensor]:
        """Valid example inputs by name, in the order that `forward` takes them."""
        module = self.module
        columns = [name for name in self._zero_rows if name not in self._omitted]
        inputs = {name: self._zero_rows[name] for name in columns if name not in ("mask", "step", *self._action_leaves)}
        for name, leaf in leaves(module.spaces.observation, "obs").items():
            if not hasattr(leaf, "low"):
                starts = torch.tensor(categories(leaf)[1].reshape(shape_of(leaf)))
                inputs[name] = inputs[name] + starts.to(inputs[name])
        layout = module.connectors.layout
        if module.masked:
            inputs["action_mask"] = torch.ones(sum(layout.choices), dtype=torch.bool)
        if module.samples:
            inputs["noise"] = torch.zeros(module.connectors.chunk_layout.width)
        if self._look_back:
            inputs |= {STATE + name: self._initial_history[name] for name in columns}
        inputs |= {STATE + _QUEUE + name: queue for name, queue in module.queue.initial.items()}
        if "step" in columns or module.queue.initial:
            inputs[STATE + "steps"] = self._zero_rows["step"]
        if module.initial_state.memory is not None:
            inputs[STATE + "memory"] = module.initial_state.memory
        return {name: tensor.expand(rows, *tensor.shape).clone() for name, tensor in inputs.items()}

    def output_names(self) -> list[str]:
        states = [name.removeprefix(STATE) for name in self.examples(1) if name.startswith(STATE)]
        flags = ["unknown", "valid"] if self._other_codes else ["valid"]
        return [*self._action_leaves, *(NEXT_STATE + name for name in states), *self._probability, *flags]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        module = self.module
        inputs = dict(zip(self.examples(1), tensors, strict=True))
        rows = tensors[0].shape[0]
        # The reward that is passed in belongs to the previous step.
        current = {name: tensor for name, tensor in inputs.items() if name != "reward"}
        current["mask"] = torch.ones(rows).bool()
        if STATE + "steps" in inputs:
            current["step"] = inputs[STATE + "steps"]
        columns = {}
        for name, zero_row in self._zero_rows.items():
            if name not in self._omitted:
                column = current.get(name, zero_row.expand(rows, *zero_row.shape))[:, None]
                columns[name] = torch.cat([self._past(name, inputs), column], dim=1) if self._look_back else column
        window = nested_window(dict(columns), module.spaces, module.agents)
        noise = inputs.get("noise", torch.zeros(rows, module.connectors.chunk_layout.width))
        output, memory = module.forward_window(
            window, inputs.get(STATE + "memory"), inputs.get("action_mask"), noise, None
        )

        results = {NEXT_STATE + name: tensor[:, 1:] for name, tensor in columns.items()}
        action = output["action"]
        if queues := {name: inputs[STATE + _QUEUE + name] for name in module.queue.initial}:
            action, queues = module.queue.advance(action, queues, current["step"])
            results |= {NEXT_STATE + _QUEUE + name: queue for name, queue in queues.items()}
        for name, tensor in to_leaves(module.spaces.action, action, "action").items():
            dtype = torch.from_numpy(np.zeros(0, stored_dtype(self._action_leaves[name]))).dtype
            if tensor.is_floating_point() and not dtype.is_floating_point:
                tensor = tensor.round()
            tensor = tensor.to(dtype)
            results[name] = tensor[:, 0]
            results[NEXT_STATE + name] = torch.cat([columns[name][:, :-1], tensor.to(columns[name])], dim=1)[:, 1:]
        if self._probability:
            results["probability"] = output["action_logp"][:, 0].exp()
        if memory is not None:
            results[NEXT_STATE + "memory"] = memory
        if "step" in current:
            results[NEXT_STATE + "steps"] = current["step"] + 1

        # A row with invalid inputs keeps its state and gets no action.
        valid = self._valid(inputs, rows)
        for name in self.output_names():
            if name in ("unknown", "valid"):
                continue
            if name.startswith(NEXT_STATE):
                default = inputs[STATE + name.removeprefix(NEXT_STATE)]
            elif name == "probability":
                default = torch.tensor(math.nan)
            else:
                default = _no_action(self._action_leaves[name])
            results[name] = _select_rows(valid, results[name], default)
        if self._other_codes:
            results["unknown"] = reduce(
                torch.logical_or, (inputs[name] == code for name, code in self._other_codes.items())
            )
        results["valid"] = valid
        return tuple(results[name] for name in self.output_names())

    def _valid(self, inputs: dict[str, Tensor], rows: int) -> Tensor:
        """[rows]: false where `act` would refuse the inputs."""
        if "reward" in inputs:
            inputs = inputs | {"reward": self._last_reward(inputs)}
        checks = [tensor.float().isfinite() for tensor in inputs.values() if tensor.is_floating_point()]
        for name, leaf in leaves(self.module.spaces.observation, "obs").items():
            if not hasattr(leaf, "low"):
                counts, starts = (torch.tensor(array.reshape(shape_of(leaf))).long() for array in categories(leaf))
                checks.append((inputs[name].long() >= starts) & (inputs[name].long() < starts + counts))
        if "action_mask" in inputs:
            choice_masks = inputs["action_mask"].split(self.module.connectors.layout.choices, 1)
            checks += [mask.float().sum(1) > 0 for mask in choice_masks]
        failures = sum(((~check).float().reshape(rows, -1).sum(dim=1) for check in checks), torch.zeros(rows))
        return failures == 0

    def _last_reward(self, inputs: dict[str, Tensor]) -> Tensor:
        """A reward arrives one step after its action, and there is none before the first."""
        return torch.where(inputs[STATE + "mask"][:, -1], inputs["reward"], 0) if self._look_back else inputs["reward"]

    def _past(self, name: str, inputs: dict[str, Tensor]) -> Tensor:
        past = inputs[STATE + name]
        if name != "reward":
            return past
        return torch.cat([past[:, :-1], self._last_reward(inputs)[:, None]], dim=1)


def _no_action(leaf: Leaf) -> Tensor:
    """The sentinel for "no action": a value outside the space."""
    dtype = stored_dtype(leaf)
    if dtype.kind == "f":
        return torch.from_numpy(np.array(np.nan, dtype))
    lowest = int(np.min(leaf.low if hasattr(leaf, "low") else categories(leaf)[1]))
    return torch.from_numpy(np.array(min(lowest - 1, -1)).astype(dtype))


def _select_rows(condition: Tensor, values: Tensor, default: Tensor) -> Tensor:
    """`torch.where` by row. Non-floats go through int64, since onnxruntime's Where supports only some."""
    dtype = values.dtype if values.is_floating_point() else torch.int64
    condition = condition.reshape(-1, *[1] * (values.ndim - 1))
    return torch.where(condition, values.to(dtype), default.to(dtype)).to(values.dtype)
