"""A promoted policy behind JSON: rows in, and actions, probabilities and states out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Dict

from offline_rl.episodes.episode import find_action_mask
from offline_rl.episodes.spaces import map_values
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.policy.module_policy import ModulePolicy, PolicyState
from offline_rl.policy.saving import load_policy
from offline_rl.policy.state_text import state_from_text, state_to_text
from offline_rl.policy.step_graph import STATE, StepGraph


class _Row(NamedTuple):
    observation: Any
    action_mask: Any = None
    state: str | None = None
    reward: float | None = None
    info: dict[str, Any] | None = None


class RowAnswer(NamedTuple):
    action: Any
    probability: float | None
    outside: bool | None
    unknown: bool
    state: str | None
    """None if the policy remembers nothing."""
    restarted: bool
    """Whether the row's state was of another version, so that this one began without it."""


class ServedPolicy:
    def __init__(self, folder: AnyPath, allow: Collection[str]) -> None:
        self._policy = load_policy(folder, allow=allow)
        assert self._policy.provenance is not None
        self._state_prefix = f"{self._policy.provenance['name']}@{self._policy.provenance['version']}:"
        self._stateful = {name for name, module in self._policy.modules.items() if _has_state(module)}

    def answer(
        self, rows: Sequence[Mapping[str, Any]], agent: str | None, sample: bool | None, explore: float
    ) -> list[RowAnswer]:
        """Each row has some of the fields of `_Row`."""
        return self._answer([_Row(**row) for row in rows], agent, sample, explore)

    def _answer(self, rows: Sequence[_Row], agent: str | None, sample: bool | None, explore: float) -> list[RowAnswer]:
        name = self._policy.module_for(agent)[1]
        module = self._policy.modules[name]
        if module.masked and any(_lacks_mask(row) for row in rows):
            raise InputError("This policy was trained with action masks, so every row needs one.")
        if not isinstance(module.spaces.action, Dict) and any(isinstance(row.action_mask, Mapping) for row in rows):
            raise InputError("This policy's action mask is a list, with a flag for each choice in order.")
        states = [self._state_of(row, module) for row in rows]
        try:
            result = self._policy.act_detailed(
                [row.observation for row in rows],
                states,
                rewards=[row.reward for row in rows],
                infos=[row.info for row in rows],
                action_masks=[row.action_mask for row in rows],
                agent=agent,
                sample=sample,
                explore=explore,
            )
        except InputError:
            raise
        # JSON can hold nests of any shape, which fail in as many ways.
        except (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError) as error:
            raise InputError(f"A row does not fit the policy's observation or mask: {error}") from error
        return [
            RowAnswer(
                action=map_values(lambda leaf: np.asarray(leaf).tolist(), action),
                probability=probability,
                outside=outside,
                unknown=unknown,
                state=self._state_prefix + state_to_text(next_state) if name in self._stateful else None,
                restarted=row.state is not None and state is None,
            )
            for row, state, action, probability, outside, unknown, next_state in zip(
                rows,
                states,
                result.actions,
                result.probabilities,
                result.outside,
                result.unknown,
                result.states,
                strict=True,
            )
        ]

    def _state_of(self, row: _Row, module: ModulePolicy) -> PolicyState | None:
        if row.state is None:
            return None
        if row.state.startswith(self._state_prefix):
            return state_from_text(row.state.removeprefix(self._state_prefix), module.initial_state)
        if row.state.partition("@")[0] != self._state_prefix.partition("@")[0]:
            raise InputError(
                "The state is not this policy's. Send it as it was returned, or none at an episode's start."
            )
        return None


def _lacks_mask(row: _Row) -> bool:
    return row.action_mask is None and find_action_mask(row.observation, row.info) is None


def _has_state(module: ModulePolicy) -> bool:
    with torch.no_grad():
        return any(name.startswith(STATE) for name in StepGraph(module).examples(1))
