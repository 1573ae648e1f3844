"""The behaviour policy that takes uniform random actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from offline_rl.episodes.episode import find_action_mask, flat_mask
from offline_rl.episodes.spaces import AgentSpaces, Array, categories, from_leaves, leaves, shape_of
from offline_rl.episodes.validation import stored_dtype
from offline_rl.errors import InputError
from offline_rl.policy.actor_protocol import ActorInput, Decision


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
