"""What goes into, and comes out of, one agent's decision."""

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
    """From the agent's last decision; None at the start of its trajectory."""
    reward: float | None = None
    """What its last action earned."""
    info: Mapping[str, Any] | None = None
    action_mask: Any = None


@dataclass(frozen=True)
class Decision:
    """An action, with what is known of how it was chosen."""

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
        """Refuses an environment in which it cannot act."""

    def decide(self, situations: Sequence[ActorInput], sample: bool | None = None) -> list[Decision]:
        """One decision per situation."""
