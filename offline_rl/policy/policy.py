"""`Policy`: the trained policy that users load and deploy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.cures import cure
from offline_rl.episodes.space_growth import without_other
from offline_rl.episodes.spaces import AgentSpaces, map_values, space_mismatch
from offline_rl.errors import InputError, warn
from offline_rl.formatting import listing
from offline_rl.fs.paths import AnyPath
from offline_rl.policy.actor_protocol import ActorInput, Decision
from offline_rl.policy.module_policy import ModulePolicy, PolicyState
from offline_rl.policy.out_of_range_check import Ranges, outside_ranges
from offline_rl.policy.vocabulary import decode_action, encode_observation, has_other


@dataclass(frozen=True)
class DetailedActions:
    """What `Policy.act_detailed` returns. Each member has an entry per row."""

    actions: list[Any]
    probabilities: list[float | None]
    """With which the action was taken; a density if it is continuous, or None if the policy has none for it."""
    outside: list[bool | None]
    """Whether a number of the observation is outside the log's range. None unless the policy is a promoted one."""
    states: list[PolicyState]
    unknown: list[bool]
    """Whether the observation has a category that the policy was not trained on, and treated as "other"."""


class Policy:
    """Raw observation in, environment action out, for one agent or many. It acts on the CPU."""

    def __init__(
        self,
        modules: Mapping[str, ModulePolicy],
        mapping: AgentToModule,
        updates: int,
        provenance: dict[str, Any] | None = None,
        ranges: Mapping[str, Ranges] | None = None,
    ) -> None:
        self.modules = {name: module.eval() for name, module in modules.items()}
        self.mapping = mapping
        self.updates = updates
        """The number of training updates behind these weights."""
        self.provenance = provenance
        """For a promoted policy: its name, version, run, dataset, fingerprint and verdict."""
        self.folder: AnyPath | None = None
        """Where it was loaded from."""
        self._ranges = ranges or {}
        self._rng = np.random.default_rng()
        self._deferred_errors: dict[str, InputError] = {}

    def __repr__(self) -> str:
        lines = [f"Policy after {self.updates:,} updates", repr(self.mapping)]
        for name, module in self.modules.items():
            lines += [f"{name}:", f"  {module.connectors.env_to_module!r}", f"  {module.connectors.module_to_env!r}"]
            if module.is_flow:
                lines.append("  a flow, which draws its actions")
            if module.chunk.length > 1:
                lines.append(f"  action_chunk: predicts {module.chunk.length}, plays {module.chunk.executed}")
        return "\n".join(lines)

    def act(
        self,
        observation: Any,
        state: PolicyState | None = None,
        *,
        reward: float | None = None,
        info: Mapping[str, Any] | None = None,
        action_mask: Any = None,
        agent: str | None = None,
        sample: bool | None = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Any, PolicyState]:
        """The action, and the state to pass in at this agent's next step. Start each episode with `state=None`.

        `reward` is the reward for the agent's last action. Without `action_mask`, the mask is looked for in `info` and
        the observation. `sample` overrides the policy's choice between sampling and acting greedily. A policy that was
        trained on a table also takes `{column: value}`, and takes and returns categories as the table wrote them.
        """
        result = self._act(agent, [observation], [state], [reward], [info], [action_mask], sample, rng)
        _warn_of_unknown(result)
        return result.actions[0], result.states[0]

    def act_batch(
        self,
        observations: Any,
        states: Sequence[PolicyState | None] | None = None,
        *,
        rewards: Sequence[float | None] | None = None,
        infos: Sequence[Mapping[str, Any] | None] | None = None,
        action_masks: Any = None,
        agent: str | None = None,
        sample: bool | None = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Any, list[PolicyState]]:
        """As `act`, for many episodes in one pass. The actions are stacked along a first axis.

        `observations` is a list, a DataFrame, or an array (or a dict or tuple of arrays) with a row for each.
        """
        result = self.act_detailed(
            observations,
            states,
            rewards=rewards,
            infos=infos,
            action_masks=action_masks,
            agent=agent,
            sample=sample,
            rng=rng,
        )
        _warn_of_unknown(result)
        return map_values(lambda *rows: np.stack(rows), *result.actions), result.states

    def act_detailed(
        self,
        observations: Any,
        states: Sequence[PolicyState | None] | None = None,
        *,
        rewards: Sequence[float | None] | None = None,
        infos: Sequence[Mapping[str, Any] | None] | None = None,
        action_masks: Any = None,
        agent: str | None = None,
        sample: bool | None = None,
        explore: float = 0,
        rng: np.random.Generator | None = None,
    ) -> DetailedActions:
        """As `act_batch`, with each action's probability, and flags for rows that are unlike the log.

        `explore` is the share of rows that get a random action, uniform over those that are allowed.
        """
        if not 0 <= explore <= 1:
            raise InputError(f"explore is a share, from 0 to 1, unlike {explore}.")
        if hasattr(observations, "to_dict"):
            observations = observations.to_list() if observations.ndim == 1 else observations.to_dict("records")
        elif isinstance(observations, dict | tuple):
            # A pandas Series would be read by its labels.
            observations = map_values(lambda leaf: leaf.to_list() if hasattr(leaf, "iloc") else leaf, observations)
            sizes: set[int] = set()
            map_values(lambda leaf: sizes.add(len(leaf)), observations)
            if len(sizes) != 1:
                raise InputError(f"The parts of the observations differ in their number of rows: {sorted(sizes)}.")
            observations = [map_values(itemgetter(row), observations) for row in range(sizes.pop())]
        count = len(observations)
        if not count:
            raise InputError("There are no observations to act on.")
        per_row = {"states": states, "rewards": rewards, "infos": infos, "action_masks": action_masks}
        for name, values in per_row.items():
            if values is not None and len(values) != count:
                raise InputError(f"There are {count} observations, but {len(values)} {name}.")
        states, rewards, infos, masks = ([None] * count if values is None else values for values in per_row.values())
        return self._act(agent, observations, states, rewards, infos, masks, sample, rng, explore)

    def module_for(self, agent: str | None) -> tuple[str, str]:
        """The agent, which need not be named if there is only one, and the name of its module."""
        if agent is None:
            agents = [name for module in self.modules.values() for name in module.agents]
            if len(agents) > 1:
                raise InputError(f"This policy acts for several agents; pass agent=, one of: {', '.join(agents)}.")
            agent = agents[0]
        return str(agent), self.mapping.module_of(str(agent))

    def _act(
        self,
        agent: str | None,
        observations: Any,
        states: Any,
        rewards: Any,
        infos: Any,
        masks: Any,
        sample: bool | None,
        rng: np.random.Generator | None,
        explore: float = 0,
    ) -> DetailedActions:
        agent, module = self.module_for(agent)
        spaces = self.modules[module].spaces
        inputs = [
            ActorInput(agent, encode_observation(observation, spaces), rng or self._rng, *fields)
            for observation, *fields in zip(observations, states, rewards, infos, masks, strict=True)
        ]
        decisions = self.decide(inputs, sample, explore)
        outside: list[bool | None] = [None] * len(inputs)
        if module in self._ranges:
            outside = [*outside_ranges([row.observation for row in inputs], spaces, self._ranges[module])]
        return DetailedActions(
            actions=[decode_action(decision.action, spaces) for decision in decisions],
            probabilities=[_probability(decision.log_prob) for decision in decisions],
            outside=outside,
            states=[decision.state for decision in decisions],
            unknown=has_other([row.observation for row in inputs], spaces),
        )

    def decide(self, inputs: Sequence[ActorInput], sample: bool | None = None, explore: float = 0) -> list[Decision]:
        for actor_input in inputs:
            if actor_input.agent in self._deferred_errors:
                raise self._deferred_errors[actor_input.agent]
        positions = self.mapping.to_modules(actor_input.agent for actor_input in inputs)
        decisions = {
            name: self.modules[name].decide([inputs[position] for position in module_positions], sample, explore)
            for name, module_positions in positions.items()
        }
        return self.mapping.to_agents(positions, decisions)

    def check_spaces(self, spaces: Mapping[str, AgentSpaces]) -> None:
        """Checks an environment's spaces against the dataset's.

        An agent that was not in the data may never appear, so its error is deferred until it has to act.
        """
        trained_agents = {agent for module in self.modules.values() for agent in module.agents}
        self._deferred_errors = {}
        for agent, agent_spaces in spaces.items():
            try:
                self._check_agent(agent, agent_spaces, f" for the agent {agent!r}" if len(spaces) > 1 else "")
            except InputError as error:
                if agent in trained_agents or trained_agents.isdisjoint(spaces):
                    raise
                self._deferred_errors[agent] = error
        for module in self.modules.values():
            for name, words in without_other(module.spaces).naming.vocabularies.items():
                warn(f"The environment's {name} must count from 0 through these words: {listing(words)}.")

    def _check_agent(self, agent: str, spaces: AgentSpaces, agent_phrase: str) -> None:
        if problem := space_mismatch(without_other(self.modules[self.mapping.module_of(agent)].spaces), spaces):
            raise InputError(
                f"The environment's spaces differ from the dataset's{agent_phrase}: {problem}. "
                f"Use the environment that the data came from, or import the data with its spaces ({cure(env=...)})."
            )


def _warn_of_unknown(result: DetailedActions) -> None:
    if any(result.unknown):
        warn(
            'An observation has a category that the policy was not trained on, which it treated as "other". '
            "act_detailed flags such rows."
        )


def _probability(log_probability: float | None) -> float | None:
    return None if log_probability is None or math.isnan(log_probability) else math.exp(log_probability)
