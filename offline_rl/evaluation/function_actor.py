"""A user's function as an actor."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.spaces import Box

from offline_rl.episodes.spaces import AgentSpaces, describe, leaves, shape_of, to_leaves
from offline_rl.episodes.validation import as_leaf_values
from offline_rl.errors import InputError
from offline_rl.policy.actor_protocol import ActorInput, Decision

_OPTIONAL_PARAMETERS = ("agent", "info", "reward", "rng", "state")


class FunctionActor:
    """Calls `function(observation)`, which returns an action, or a Decision to give its log-probability too.

    It is also passed those of `agent`, `info`, `reward`, `rng` and `state` that it has parameters for. `rng` is seeded
    per episode, and `state` is a private dict that lasts for one agent's trajectory.
    """

    updates = 0

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        signature = inspect.signature(function)
        self.parameters = [name for name in list(signature.parameters)[1:] if name in _OPTIONAL_PARAMETERS]
        try:
            signature.bind(None, **dict.fromkeys(self.parameters))
        except TypeError as error:
            raise InputError(
                f"A policy function takes the observation, and may take {', '.join(_OPTIONAL_PARAMETERS)}. "
                f"This one: {error}."
            ) from None

    def check_spaces(self, spaces: Mapping[str, AgentSpaces]) -> None:
        """A function declares no spaces, so each of its actions is checked instead."""
        self._spaces = spaces

    def decide(self, inputs: Sequence[ActorInput], sample: bool | None = None) -> list[Decision]:
        return [self._checked(self.call(actor_input), actor_input.agent) for actor_input in inputs]

    def call(self, actor_input: ActorInput) -> Decision:
        """The function's decision, with its action unchecked."""
        state = {} if actor_input.state is None else actor_input.state
        arguments = {name: state if name == "state" else getattr(actor_input, name) for name in self.parameters}
        result = self.function(actor_input.observation, **arguments)
        action, log_prob = (result.action, result.log_prob) if isinstance(result, Decision) else (result, None)
        return Decision(action, log_prob, state)

    def _checked(self, decision: Decision, agent: str) -> Decision:
        space = self._spaces[agent].action
        for leaf, value in zip(
            leaves(space, "action").values(), to_leaves(space, decision.action, "action").values(), strict=True
        ):
            (values,) = as_leaf_values("The policy function's action", leaf, [value], lambda row: "a step")
            if values.shape != shape_of(leaf) or not (
                isinstance(leaf, Box) or leaf.contains(values.astype(leaf.dtype))
            ):
                raise InputError(f"The policy function returned {value!r}, which is outside {describe(leaf)}.")
        return decision
