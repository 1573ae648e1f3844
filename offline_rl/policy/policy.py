"""The one object that is deployed."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.episodes.spaces import AgentSpaces, difference, map_values
from offline_rl.errors import InputError, warn
from offline_rl.formatting import listing
from offline_rl.policy.decision import ActorInput, Decision
from offline_rl.policy.module_policy import ModulePolicy, PolicyState
from offline_rl.policy.vocabulary import numbered_observation, worded_action


class Policy:
    """Raw observation in, environment action out, for one agent or many. It acts on the CPU."""

    def __init__(self, modules: Mapping[str, ModulePolicy], mapping: AgentToModule, updates: int) -> None:
        self.modules = {name: module.eval() for name, module in modules.items()}
        self.mapping = mapping
        self.updates = updates
        """How many updates these weights have had."""
        self._rng = np.random.default_rng()
        self._misfits: dict[str, InputError] = {}

    def __repr__(self) -> str:
        lines = [f"Policy after {self.updates:,} updates", repr(self.mapping)]
        for name, module in self.modules.items():
            lines += [f"{name}:", f"  {module.connectors.env_to_module!r}", f"  {module.connectors.module_to_env!r}"]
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

        `reward` is what the agent's last action earned. The action mask is looked for in `info` and the observation
        when not given. `sample` overrides the policy's own choice between drawing an action and taking the best.
        A policy that was trained on a table also takes `{column: value}`, and takes and returns its words.
        """
        actions, states = self._act(agent, [observation], [state], [reward], [info], [action_mask], sample, rng)
        return actions[0], states[0]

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
        if not (count := len(observations)):
            raise InputError("There are no observations to act on.")
        given = {"states": states, "rewards": rewards, "infos": infos, "action_masks": action_masks}
        for name, own in given.items():
            if own is not None and len(own) != count:
                raise InputError(f"There are {count} observations, but {len(own)} {name}.")
        states, rewards, infos, masks = ([None] * count if own is None else own for own in given.values())
        actions, after = self._act(agent, observations, states, rewards, infos, masks, sample, rng)
        return map_values(lambda *rows: np.stack(rows), *actions), after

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
    ) -> tuple[list[Any], list[PolicyState]]:
        if agent is None:
            agents = [name for module in self.modules.values() for name in module.agents]
            if len(agents) > 1:
                raise InputError(f"This policy acts for several agents; pass agent=, one of: {', '.join(agents)}.")
            agent = agents[0]
        spaces = self.modules[self.mapping.module_of(str(agent))].spaces
        situations = [
            ActorInput(str(agent), numbered_observation(observation, spaces), rng or self._rng, *rest)
            for observation, *rest in zip(observations, states, rewards, infos, masks, strict=True)
        ]
        decisions = self.decide(situations, sample)
        return [worded_action(own.action, spaces) for own in decisions], [own.state for own in decisions]

    def decide(self, situations: Sequence[ActorInput], sample: bool | None = None) -> list[Decision]:
        for situation in situations:
            if situation.agent in self._misfits:
                raise self._misfits[situation.agent]
        positions = self.mapping.to_modules(situation.agent for situation in situations)
        decisions = {
            name: self.modules[name].decide([situations[at] for at in own], sample) for name, own in positions.items()
        }
        return self.mapping.to_agents(positions, decisions)

    def check_spaces(self, spaces: Mapping[str, AgentSpaces]) -> None:
        """An agent that the data lacked may never turn up, so it is refused only once it is to act."""
        known, self._misfits = {agent for module in self.modules.values() for agent in module.agents}, {}
        for agent, own in spaces.items():
            try:
                self._check_agent(agent, own, f" for the agent {agent!r}" * (len(spaces) > 1))
            except InputError as error:
                if agent in known or known.isdisjoint(spaces):
                    raise
                self._misfits[agent] = error
        for module in self.modules.values():
            for name, words in module.spaces.naming.vocabularies.items():
                warn(f"The environment's {name} must count from 0 through these words: {listing(words)}.")

    def _check_agent(self, agent: str, spaces: AgentSpaces, whose: str) -> None:
        if problem := difference(self.modules[self.mapping.module_of(agent)].spaces, spaces):
            raise InputError(
                f"The environment's spaces differ from the dataset's{whose}: {problem}. "
                "Use the environment that the data came from, or import the data with its spaces (--env)."
            )
