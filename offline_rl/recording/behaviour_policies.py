"""Untrained behaviour policies for recording: uniform random actions, and a user's function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from offline_rl.episodes.episode import find_action_mask, flat_mask
from offline_rl.episodes.spaces import (
    AgentSpaces,
    Array,
    categories,
    describe,
    from_leaves,
    leaves,
    shape_of,
    to_leaves,
)
from offline_rl.episodes.validation import as_leaf_values, stored_dtype
from offline_rl.errors import InputError
from offline_rl.policy.actor_protocol import ActorInput, Decision

_OPTIONAL_PARAMETERS = ("agent", "info", "reward", "rng", "state")


class RandomActor:
    """Uniform over the allowed actions. An unbounded element is sampled as in Gymnasium, and gives no log_prob."""

    def check_spaces(self, spaces: Mapping[str, AgentSpaces]) -> None:
        self._spaces = spaces

    def decide(self, inputs: Sequence[ActorInput], sample: bool | None = None) -> list[Decision]:
        return [self._draw(actor_input) for actor_input in inputs]

    def _draw(self, actor_input: ActorInput) -> Decision:
        space, rng = self._spaces[actor_input.agent].action, actor_input.rng
        mask = find_action_mask(actor_input.observation, actor_input.info)
        allowed = None if mask is None else flat_mask(mask)
        offset = 0
        values: dict[str, Any] = {}
        volumes: list[float] = []
        for name, leaf in leaves(space, "action").items():
            if isinstance(leaf, Box):
                leaf.seed(int(rng.integers(2**63)))
                values[name] = leaf.sample()
                widths = leaf.high.astype(np.float64) - leaf.low
                if stored_dtype(leaf).kind != "f":
                    # An integer range includes both of its bounds.
                    widths = widths + 1
                volumes += widths[widths > 0].tolist()
                continue
            drawn = []
            for count, start in zip(*categories(leaf), strict=True):
                options: Array = (
                    np.arange(count) if allowed is None else np.flatnonzero(allowed[offset : offset + count])
                )
                if len(options) == 0:
                    raise InputError("The action mask allows no action.")
                drawn.append(start + rng.choice(options))
                volumes.append(len(options))
                offset += count
            array = np.array(drawn, stored_dtype(leaf)).reshape(shape_of(leaf))
            values[name] = int(array) if isinstance(leaf, Discrete) else array
        log_prob = -float(np.log(volumes).sum())
        return Decision(from_leaves(space, values, "action"), log_prob if np.isfinite(log_prob) else None)


class FunctionActor:
    """Calls `function(observation)`, which returns an action, or a Decision to give its log-probability too.

    It is also passed those of `agent`, `info`, `reward`, `rng` and `state` that it has parameters for. `rng` is seeded
    per episode, and `state` is a private dict that lasts for one agent's trajectory.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        signature = inspect.signature(function)
        self._parameters = [name for name in list(signature.parameters)[1:] if name in _OPTIONAL_PARAMETERS]
        try:
            signature.bind(None, **dict.fromkeys(self._parameters))
        except TypeError as error:
            raise InputError(
                f"A policy function takes the observation, and may take {', '.join(_OPTIONAL_PARAMETERS)}. "
                f"This one: {error}."
            ) from None

    def check_spaces(self, spaces: Mapping[str, AgentSpaces]) -> None:
        """A function declares no spaces, so each of its actions is checked instead."""
        self._spaces = spaces

    def decide(self, inputs: Sequence[ActorInput], sample: bool | None = None) -> list[Decision]:
        return [self._call(actor_input) for actor_input in inputs]

    def _call(self, actor_input: ActorInput) -> Decision:
        state = {} if actor_input.state is None else actor_input.state
        arguments = {name: state if name == "state" else getattr(actor_input, name) for name in self._parameters}
        result = self._function(actor_input.observation, **arguments)
        action, log_prob = (result.action, result.log_prob) if isinstance(result, Decision) else (result, None)
        space = self._spaces[actor_input.agent].action
        for leaf, value in zip(
            leaves(space, "action").values(), to_leaves(space, action, "action").values(), strict=True
        ):
            (values,) = as_leaf_values("The policy function's action", leaf, [value], lambda row: "a step")
            if values.shape != shape_of(leaf) or not (
                isinstance(leaf, Box) or leaf.contains(values.astype(leaf.dtype))
            ):
                raise InputError(f"The policy function returned {value!r}, which is outside {describe(leaf)}.")
        return Decision(action, log_prob, state)
