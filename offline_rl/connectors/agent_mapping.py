"""Maps agents to the modules that act for them, by name or glob pattern."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from offline_rl.errors import InputError

Item = TypeVar("Item")


def matches(agent: str, patterns: Iterable[str]) -> bool:
    return any(agent == pattern or fnmatchcase(agent, pattern) for pattern in patterns)


class AgentToModule:
    """Groups agents' steps into one batch per module, and puts the modules' results back into the agents' order."""

    def __init__(self, patterns: Mapping[str, Sequence[str]]) -> None:
        self.patterns = {module: list(agent_patterns) for module, agent_patterns in patterns.items()}

    def __repr__(self) -> str:
        pairs = (f"{' '.join(patterns)} -> {module}" for module, patterns in self.patterns.items())
        return f"agent_to_module: {'; '.join(pairs)}"

    def module_of(self, agent: str) -> str:
        """The first module with a matching pattern."""
        for module, patterns in self.patterns.items():
            if matches(agent, patterns):
                return module
        raise InputError(f"No module acts for the agent {agent!r} ({self!r}).")

    def to_modules(self, agents: Iterable[str]) -> dict[str, list[int]]:
        """For each module, the positions of its agents."""
        positions: dict[str, list[int]] = {}
        for position, agent in enumerate(agents):
            positions.setdefault(self.module_of(agent), []).append(position)
        return positions

    @staticmethod
    def to_agents(positions: Mapping[str, Sequence[int]], results: Mapping[str, Sequence[Item]]) -> list[Item]:
        """The inverse of `to_modules`."""
        by_position: dict[int, Item] = {}
        for module, module_positions in positions.items():
            by_position.update(zip(module_positions, results[module], strict=True))
        return [by_position[position] for position in range(len(by_position))]
