"""The actor protocol, with its input and output for one agent's step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from offline_rl.episodes.spaces import AgentSpaces


@dataclass(frozen=True)
class ActorInput:
    agent: str
    observation: Any
    rng: np.random.Generator
    state: Any = None
    """The state from the agent's last decision; None at the start of its trajectory."""
    reward: float | None = None
    """The reward for the agent's last action."""
    info: Mapping[str, Any] | None = None
    action_mask: Any = None


@dataclass(frozen=True)
class Decision:
    """An action, with its log-probability and the actor's next state where there are any."""

    action: Any
    """What the environment receives."""
    log_prob: float | None = None
    """The action's log-probability, or its log density in the environment's units."""
    state: Any = None
    sampled_action: Any = None
    """The action as the network chose it, before scaling and clipping."""


class Actor(Protocol):
    """Anything that an EnvRunner can run."""

    def check_spaces(self, spaces: Mapping[str, AgentSpaces]) -> None:
        """Raises if the actor cannot act in an environment with these spaces, given by agent."""

    def decide(self, inputs: Sequence[ActorInput], sample: bool | None = None) -> list[Decision]:
        """One decision per input."""
