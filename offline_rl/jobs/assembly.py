"""From a job and its dataset to modules that are ready to train."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.connectors.connectors import Connectors, Description, as_function, describe, make_connectors
from offline_rl.connectors.mapping import AgentToModule, matches
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.episodes.spaces import difference
from offline_rl.errors import InputError, warn
from offline_rl.learning.learner import Learner
from offline_rl.loading.offline_data import OfflineData, memory_bytes
from offline_rl.models.networks import Networks, PolicyNetwork
from offline_rl.policy.module import ModulePolicy
from offline_rl.policy.saving import load_policy
from offline_rl.runs.job import Job, ModuleSettings
from offline_rl.storage.dataset import Dataset


@dataclass(frozen=True)
class Trainee:
    """A module that is being trained."""

    data: OfflineData
    learner: Learner
    algorithm: Algorithm
    starts_from: Connectors | None


class Assembly:
    """Checks everything that can be checked without reading the data."""

    def __init__(self, job: Job, dataset: Dataset, allow: Collection[str]) -> None:
        self._job, self._dataset, self._allow = job, dataset, allow
        self.device = _choose_device(job.resources.device)
        self._settings = job.modules or _one_module_per_space(dataset)
        self.mapping = AgentToModule({name: own.agents for name, own in self._settings.items()})
        self.modules: dict[str, ModulePolicy] = {}
        self.trainees: dict[str, Trainee] = {}
        self._described: dict[str, Description] = {}
        if all(own.frozen for own in self._settings.values()):
            raise InputError("Every module is frozen, so there is nothing to train.")
        agents = list(dataset.spaces)
        positions = self.mapping.to_modules(agents)
        for name, own in self._settings.items():
            if name in positions:
                self._add(name, own, [agents[at] for at in positions[name]])
            elif own.frozen and own.init is not None:
                self.modules[name] = self._earlier_module(name, own, [])
            else:
                raise InputError(f"modules.{name} gets no agent. The dataset's agents are: {', '.join(agents)}.")
        for key in ("model", "connectors"):
            overridden = all(own.init or getattr(own, key) is not None for own in self._settings.values())
            # A job's target pieces still apply to a module that starts from another run.
            still_used = overridden and key == "connectors" and self._only_target_pieces_reach_a_module()
            if overridden and not still_used and getattr(job, key) != Job.model_fields[key].default:
                warn(f"The job's `{key}` is not used, since every module has its own. Set modules.NAME.{key}.")

    def _only_target_pieces_reach_a_module(self) -> bool:
        spaces = next(iter(self._dataset.spaces.values()))
        given = make_connectors(self._job.connectors, spaces, ())
        tuned = any(own.init and not own.frozen for own in self._settings.values())
        return tuned and not len(given.env_to_module) and not len(given.module_to_env)

    def _add(self, name: str, own: ModuleSettings, agents: list[str]) -> None:
        job, spaces = self._job, self._dataset.spaces[agents[0]]
        earlier = None if own.init is None else self._earlier_module(name, own, agents)
        if own.frozen and earlier is not None:
            self.modules[name] = earlier
            return
        if own.frozen:
            warn(f"modules.{name} is frozen and has no init, so it acts with untrained weights.")

        model = earlier.model if earlier is not None else own.model or job.model
        defaults = [pipeline for pipeline in DEFAULTS if getattr(job.default_connectors, pipeline)]
        connectors = make_connectors(job.connectors if own.connectors is None else own.connectors, spaces, defaults)
        if earlier is not None:
            connectors.env_to_module, connectors.module_to_env = (
                earlier.connectors.env_to_module,
                earlier.connectors.module_to_env,
            )
        self._described[name] = describe(connectors)
        connectors.keep_only_what_serves(job.algorithm.needs)
        data = OfflineData(
            self._dataset,
            connectors=connectors,
            agents=agents,
            discount=job.algorithm.discount,
            sequences=None if model.memory is None else model.memory.sequences,
            look_back=max(job.look_back, 0 if earlier is None else earlier.connectors.look_back),
            engine=job.resources.engine,
            memory=memory_bytes(job.resources.memory) // sum(not other.frozen for other in self._settings.values()),
            device=self.device,
        )
        if job.algorithm.needs and not data.has_rewards:
            raise InputError(
                f"{type(job.algorithm).__name__} needs rewards, and {self._dataset.reference} has none. Use bc."
            )

        algorithm = job.algorithm.for_actions(data.connectors.layout)
        objective = algorithm.build(Networks(data.connectors.network_spaces.observation, data.connectors.layout, model))
        if not isinstance(getattr(objective, "policy", None), PolicyNetwork):
            raise InputError(
                f"{type(algorithm).__name__}.build must return an Objective whose policy is from networks.policy()."
            )
        if earlier is not None:
            _take_over(objective, earlier, name)
        objective.to(self.device)
        self.modules[name] = ModulePolicy(
            data.connectors, objective.policy, model, spaces.naming, data.has_action_masks
        )
        if not own.frozen:
            learner = Learner(
                objective,
                algorithm,
                planned_updates=job.training.updates,
                seed=int(np.random.SeedSequence([job.training.seed, len(self.trainees)]).generate_state(1)[0]),
                precision="bfloat16" if job.training.precision == "bfloat16" else "float32",
            )
            self.trainees[name] = Trainee(data, learner, algorithm, None if earlier is None else earlier.connectors)

    def _earlier_module(self, name: str, own: ModuleSettings, agents: list[str]) -> ModulePolicy:
        assert own.init is not None
        if own.model is not None or own.connectors is not None:
            raise InputError(f"modules.{name} takes its model and connectors from init. Remove its own.")
        policy = load_policy(own.init, allow=self._allow)
        # A frozen module may serve agents that only the environment has.
        served = agents or [
            agent for each in policy.modules.values() for agent in each.agents if matches(agent, own.agents)
        ]
        sources = list(policy.modules) if len(policy.modules) == 1 else list(policy.mapping.to_modules(served))
        if not sources:
            raise InputError(f"Neither the dataset nor {own.init} has an agent that matches modules.{name}.")
        if len(sources) > 1:
            raise InputError(
                f"The agents of modules.{name} have different modules in {own.init}: {', '.join(sources)}."
            )
        module = policy.modules[sources[0]]
        for agent in agents:
            if problem := difference(module.spaces, self._dataset.spaces[agent]):
                raise InputError(f"modules.{name}.init was trained on other spaces: in this dataset {problem}.")
            if module.spaces.naming.vocabularies != self._dataset.spaces[agent].naming.vocabularies:
                raise InputError(f"modules.{name}.init was trained on other categories than this dataset has.")
        module.agents = served or module.agents
        return module

    def resolved_job(self) -> dict[str, Any]:
        """The job as JSON, with the dataset pinned and every default that depended on it filled in."""
        job = self._job
        algorithms = [trainee.algorithm for trainee in self.trainees.values()]
        modules = dict(self._settings)
        for name, own in modules.items():
            if own.init is None:
                modules[name] = own.model_copy(update={"connectors": self._described[name]})
        resolved: dict[str, Any] = {
            "dataset": self._dataset.reference,
            "fingerprint": self._dataset.fingerprint,
            "algorithm": algorithms[0] if all(each == algorithms[0] for each in algorithms) else job.algorithm,
        }
        if job.modules or len(modules) > 1:
            still_used = any(own.init and not own.frozen for own in modules.values()) and not as_function(
                job.connectors
            )
            resolved |= {"modules": modules, "connectors": job.connectors if still_used else []}
        else:
            resolved["connectors"] = next(iter(modules.values())).connectors
        return job.model_copy(update=resolved).model_dump(mode="json", fallback=repr)


def _take_over(objective: Objective, earlier: ModulePolicy, name: str) -> None:
    policy = objective.policy
    if policy.squashed != earlier.network.squashed:
        raise InputError(f"modules.{name}.init comes from an algorithm with another kind of continuous policy.")
    for network in [policy, *(target for target, source, _ in objective.followers if source is policy)]:
        network.load_state_dict(earlier.network.state_dict())


def _one_module_per_space(dataset: Dataset) -> dict[str, ModuleSettings]:
    groups: dict[int, list[str]] = {}
    for agent, spaces in dataset.manifest.agents.items():
        groups.setdefault(spaces, []).append(agent)
    if len(groups) == 1:
        return {"default": ModuleSettings(agents=["*"])}
    return {f"module_{number}": ModuleSettings(agents=agents) for number, agents in enumerate(groups.values())}


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"resources.device is {name}, but torch finds {torch.cuda.device_count()} GPUs. Use cpu or auto."
        )
    return device
