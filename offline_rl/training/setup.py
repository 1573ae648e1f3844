"""From a job and its dataset to modules that are ready to train."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from offline_rl.algorithms.catalogue import name_of
from offline_rl.config.job import Job, ModuleSettings
from offline_rl.config.periods import Periods
from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.connectors.connectors import Description, describe, make_connectors
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.off_policy.holdout import split_holdout
from offline_rl.fs.paths import AnyPath
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.hardware import Hardware
from offline_rl.learning.local_group import UpdateMode
from offline_rl.learning.supervised import seeded
from offline_rl.learning.worker import LearnerSpec, TrainableModule
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.data_spec import DataSpec, describe_data
from offline_rl.loading.episode_selection import EpisodeSelection
from offline_rl.loading.piece_fitting import fit_pieces
from offline_rl.models.networks import Networks, PolicyNetwork
from offline_rl.models.settings import ModelSettings
from offline_rl.policy.fallback import vector_leaves
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.preflight import check_saved_form
from offline_rl.policy.saving import Snapshot, load_fitted_state, stored_spaces
from offline_rl.references import named_in
from offline_rl.settings import memory_bytes
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.running_log import is_running_log
from offline_rl.training.format_upgrades import models_agree, rescale_format_1_critics
from offline_rl.training.initial_fits import fit_fallback, fit_reward_scales
from offline_rl.training.warm_start import WarmStart, find_warm_start, matched_by_name


class TrainingSetup:
    """Checks everything that can be checked without reading the data."""

    def __init__(
        self, job: Job, dataset: Dataset, allow: Collection[str], hardware: Hardware, checkpoint: AnyPath | None = None
    ) -> None:
        UpdateMode.choose(job.training, hardware.device, job.resources.learners)
        self._job, self._dataset, self._allow = job, dataset, allow
        self._device = torch.device("cpu") if hardware.remote else hardware.device
        self._engine = "ray" if hardware.remote and job.resources.engine == "auto" else job.resources.engine
        trained, self.holdout = split_holdout(dataset, job.evaluation.holdout)
        self._trained, self._begun = trained, {} if checkpoint is None else stored_spaces(checkpoint)
        self._origins: dict[str, WarmStart | None] = {}
        self._settings = {
            name: own.model_copy(update={"init": own.init or job.init})
            for name, own in (job.modules or _one_module_per_space(dataset)).items()
        }
        self.mapping = AgentToModule({name: own.agents for name, own in self._settings.items()})
        self.modules: dict[str, ModulePolicy] = {}
        self.trainees: dict[str, TrainableModule] = {}
        self._described: dict[str, Description] = {}
        if all(own.frozen for own in self._settings.values()):
            raise InputError("Every module is frozen, so there is nothing to train.")
        agents = list(dataset.spaces)
        positions = self.mapping.to_modules(agents)
        for name, own in self._settings.items():
            if name in positions:
                self._add(name, own, [agents[at] for at in positions[name]])
            elif own.frozen and own.init is not None:
                self.modules[name] = find_warm_start(name, own, {}, allow).module
            else:
                raise InputError(f"modules.{name} gets no agent. The dataset's agents are: {', '.join(agents)}.")
        if job.fallback is True and all(self.modules[name].fallback is None for name in self.trainees):
            raise InputError(
                "fallback recognises states by numbers and small categories, but there are only images or ids."
            )
        self._warn_of_unused_settings()

    def _warn_of_unused_settings(self) -> None:
        """A job may repeat what its modules have from elsewhere, as when `init` is added to it."""
        job, unused = self._job, {"model": True, "connectors": True}
        for name, module in self.modules.items():
            own, given = self._settings[name], make_connectors(job.connectors or [], module.spaces, ())
            has = [piece.spec() for pipeline in DEFAULTS for piece in getattr(module.connectors, pipeline)]
            asked = [piece.spec() for piece in (*given.env_to_module, *given.module_to_env)]
            unused["model"] &= not any(models_agree(job.model, model) for model in (module.model, ModelSettings()))
            unused["connectors"] &= bool(job.connectors) and (
                own.connectors is not None or any(spec not in has for spec in asked)
            )
        for key in (key for key, flag in unused.items() if flag):
            warn(f"The job's `{key}` is not used, since every module has its own or takes it from init.")

    def _add(self, name: str, own: ModuleSettings, agents: list[str]) -> None:
        job, spaces = self._job, self._dataset.spaces[agents[0]]
        by_agent = {agent: self._dataset.spaces[agent] for agent in agents}
        begun = self._begun.get(name)
        origin = None if own.init is None else find_warm_start(name, own, by_agent, self._allow, begun)
        earlier = None if origin is None else origin.module
        if own.frozen and earlier is not None:
            self.modules[name] = earlier
            return
        if own.frozen:
            warn(f"modules.{name} is frozen and has no init, so it acts with untrained weights.")

        if earlier is not None:
            spaces = matched_by_name(begun or earlier.spaces, spaces, str(own.init))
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
        data = describe_data(
            self._dataset,
            connectors=connectors,
            agents=agents,
            discount=job.algorithm.discount,
            sequences=None if model.memory is None else model.memory.sequences,
            look_back=max(job.look_back, 0 if earlier is None else earlier.connectors.look_back),
            next_actions="next_action" in job.algorithm.needs,
            one_hot_up_to=model.one_hot_limit,
            engine=self._engine,
            memory=memory_bytes(job.resources.memory) // sum(not other.frozen for other in self._settings.values()),
            selection=EpisodeSelection(self._trained, spaces),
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
        if origin is not None:
            origin.hand_over(objective, name_of(algorithm))
        # Making the fallback's clone must not change the first weights of the modules after it.
        with seeded(job.training.seed):
            falls_back = not own.frozen and self._falls_back(data)
            self.modules[name] = ModulePolicy(
                data.connectors, objective.policy, model, spaces.naming, data.has_action_masks, falls_back
            )
        if not own.frozen:
            self.trainees[name], self._origins[name] = TrainableModule(data, objective, algorithm), origin

    def _falls_back(self, data: DataSpec) -> bool:
        possible = bool(vector_leaves(data.connectors))
        if self._job.fallback == "auto":
            return possible and bool(self._job.algorithm.needs) and is_running_log(self._dataset)
        return possible and self._job.fallback

    def fit(self, checkpoint: AnyPath | None, state: TrainingState | None) -> dict[str, DataLoader]:
        """Fits what no checkpoint or earlier run has fitted. Returns each trained module's loader of all its data."""
        loaders = {}
        for name, trainee in self.trainees.items():
            data = trainee.data
            if checkpoint is not None and state is not None:
                load_fitted_state(self.modules[name], name, checkpoint)
                loaders[name] = fit_pieces(data, self._device, data.connectors, state.part(name, "targets"))
            else:
                loaders[name] = self._fit_new(name, trainee)
        return loaders

    def _fit_new(self, name: str, trainee: TrainableModule) -> DataLoader:
        data, origin = trainee.data, self._origins[name]
        if origin is None:
            loader = fit_pieces(data, self._device)
        else:
            loader = fit_pieces(data, self._device, origin.module.connectors, origin.target_state(data.connectors))
        fit_reward_scales(trainee, loader)
        if origin is not None and origin.state is not None:
            rescale_format_1_critics(trainee, origin.state, origin.name)
        if (fallback := self.modules[name].fallback) is not None:
            fit_fallback(fallback, loader, self._dataset.manifest.statistics.steps, self._job.training.seed)
        return loader

    def learner_spec(self, loaders: Mapping[str, DataLoader]) -> LearnerSpec:
        """`loaders` are those that `fit` returned."""
        trainees = {name: replace(trainee, data=loaders[name].spec) for name, trainee in self.trainees.items()}
        check_saved_form(self.modules, self.mapping)
        named = named_in(Snapshot.take(self.modules, self.mapping, 0).description)
        return LearnerSpec(trainees, self.modules, self.mapping, self._job.training, named)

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
            "fallback": any(self.modules[name].fallback is not None for name in self.trainees),
            "algorithm": algorithms[0] if all(each == algorithms[0] for each in algorithms) else job.algorithm,
        }
        periods = Periods.of(job)
        filled_in = {"log_every": periods.log, "checkpoint_every": periods.checkpoint}
        resolved["training"] = job.training.model_copy(update=filled_in)
        resolved["evaluation"] = evaluation = job.evaluation.model_copy(update={"every": periods.evaluation})
        if isinstance(job.evaluation.holdout, str) and self.holdout is not None:
            resolved["evaluation"] = evaluation.model_copy(update={"holdout": self.holdout.dataset.reference})
        # A module that starts from another run still takes its target pieces from the job.
        resolved["connectors"] = job.connectors if any(own.init and not own.frozen for own in modules.values()) else []
        if job.modules or len(modules) > 1:
            resolved["modules"] = modules
        elif job.init is None:
            resolved["connectors"] = next(iter(modules.values())).connectors
        return job.model_copy(update=resolved).model_dump(mode="json", fallback=repr)


def _one_module_per_space(dataset: Dataset) -> dict[str, ModuleSettings]:
    groups: dict[int, list[str]] = {}
    for agent, spaces in dataset.manifest.agents.items():
        groups.setdefault(spaces, []).append(agent)
    if len(groups) == 1:
        return {"default": ModuleSettings(agents=["*"])}
    return {f"module_{number}": ModuleSettings(agents=agents) for number, agents in enumerate(groups.values())}
