"""Actors that are not trained: random play, and a user's function."""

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
from offline_rl.policy.decision import ActorInput, Decision

_OFFERED = ("agent", "info", "reward", "rng", "state")


class RandomActor:
    """Uniform over the allowed actions. An element without both bounds is drawn as Gymnasium does, with no log_prob."""

    def check_spaces(self, spaces: Mapping[str, AgentSpaces]) -> None:
        self._spaces = spaces

    def decide(self, situations: Sequence[ActorInput], sample: bool | None = None) -> list[Decision]:
        return [self._draw(situation) for situation in situations]

    def _draw(self, situation: ActorInput) -> Decision:
        space, rng = self._spaces[situation.agent].action, situation.rng
        mask = find_action_mask(situation.observation, situation.info)
        allowed, offset = None if mask is None else flat_mask(mask), 0
        values: dict[str, Any] = {}
        volumes: list[float] = []
        for name, leaf in leaves(space, "action").items():
            if isinstance(leaf, Box):
                leaf.seed(int(rng.integers(2**63)))
                values[name] = leaf.sample()
                widths = leaf.high.astype(np.float64) - leaf.low + (stored_dtype(leaf).kind != "f")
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
    per episode, and `state` is a dict of its own that lasts for one agent's trajectory.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        signature = inspect.signature(function)
        self._wanted = [name for name in list(signature.parameters)[1:] if name in _OFFERED]
        try:
            signature.bind(None, **dict.fromkeys(self._wanted))
        except TypeError as error:
            raise InputError(
                f"A policy function takes the observation, and may take {', '.join(_OFFERED)}. This one: {error}."
            ) from None

    def check_spaces(self, spaces: Mapping[str, AgentSpaces]) -> None:
        """A function declares no spaces, so each of its actions is checked instead."""
        self._spaces = spaces

    def decide(self, situations: Sequence[ActorInput], sample: bool | None = None) -> list[Decision]:
        return [self._call(situation) for situation in situations]

    def _call(self, situation: ActorInput) -> Decision:
        state = {} if situation.state is None else situation.state
        arguments = {name: state if name == "state" else getattr(situation, name) for name in self._wanted}
        result = self._function(situation.observation, **arguments)
        action, log_prob = (result.action, result.log_prob) if isinstance(result, Decision) else (result, None)
        space = self._spaces[situation.agent].action
        for leaf, value in zip(
            leaves(space, "action").values(), to_leaves(space, action, "action").values(), strict=True
        ):
            (values,) = as_leaf_values("The policy function's action", leaf, [value], lambda row: "a step")
            if values.shape != shape_of(leaf) or not (
                isinstance(leaf, Box) or leaf.contains(values.astype(leaf.dtype))
            ):
                raise InputError(f"The policy function returned {value!r}, which is outside {describe(leaf)}.")
        return Decision(action, log_prob, state)
