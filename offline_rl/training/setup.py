"""From a job and its dataset to modules that are ready to train."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from offline_rl.algorithms.catalogue import name_of
from offline_rl.code_references import referenced_objects
from offline_rl.config.job import Job, ModuleSettings
from offline_rl.config.periods import Periods
from offline_rl.connectors.action_chunk import SINGLE_ACTION, ActionChunk
from offline_rl.connectors.action_pieces import ChooseAction
from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.connectors.module_pipelines import Connectors, Description, describe, make_connectors
from offline_rl.connectors.pipeline import DEFAULTS, Pipeline
from offline_rl.episodes.spaces import AgentSpaces, Array
from offline_rl.errors import InputError, warn
from offline_rl.evaluation.off_policy.holdout import split_holdout
from offline_rl.fs.paths import AnyPath
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.hardware import Hardware
from offline_rl.learning.local_group import check_device_fits
from offline_rl.learning.supervised import seeded
from offline_rl.learning.worker import LearnerSpec, TrainableModule
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.data_spec import DataSpec, describe_data
from offline_rl.loading.episode_selection import EpisodeSelection
from offline_rl.loading.mixed_loader import samples_by_dataset
from offline_rl.loading.piece_fitting import fit_pieces
from offline_rl.loading.seen_categories import seen_categories
from offline_rl.models.networks import Networks, PolicyNetwork
from offline_rl.models.settings import ModelSettings
from offline_rl.policy.fallback import vector_leaves
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.preflight import check_saved_form
from offline_rl.policy.saving import Snapshot, load_fitted_state, stored_modules
from offline_rl.settings_base import memory_bytes
from offline_rl.storage.continuing_task_detection import is_running_log
from offline_rl.storage.dataset import Dataset
from offline_rl.training.format_upgrades import models_agree, rescale_format_1_critics
from offline_rl.training.growing_columns import hide_growing_columns
from offline_rl.training.mixed_datasets import covering_spaces, open_mix, with_mixed_categories, without_held_out
from offline_rl.training.module_spaces import grown_model, grown_spaces, matched_by_name, new_spaces
from offline_rl.training.scale_and_fallback_fitting import fit_action_scales, fit_fallback, fit_reward_scales
from offline_rl.training.warm_start import WarmStart, find_warm_start


class TrainingSetup:
    """Builds a job's modules and checks them. Before `fit`, it reads only categories and what a `mix` repeats."""

    def __init__(
        self,
        job: Job,
        dataset: Dataset,
        allow: Collection[str],
        hardware: Hardware,
        checkpoint: AnyPath | None = None,
        candidate_rows: Array | None = None,
    ) -> None:
        """A candidate of `auto` trains on the `candidate_rows` of the dataset's index."""
        check_device_fits(job.training, hardware.device)
        self._job = job
        self._dataset = dataset
        self._allow = allow
        self._device = hardware.local_device
        self._engine = "ray" if hardware.remote and job.resources.engine == "auto" else job.resources.engine
        self._training_mask, self.holdout = split_holdout(dataset, job.evaluation.holdout)
        self._is_candidate = candidate_rows is not None
        if candidate_rows is not None:
            self._training_mask = candidate_rows
        memory = memory_bytes(job.resources.memory)
        self._mixed = without_held_out(
            open_mix(job, dataset), dataset, ~self._training_mask, memory, self._is_candidate
        )
        self._datasets = [dataset, *(other.dataset for other in self._mixed)]
        self._resumed = {} if checkpoint is None else stored_modules(checkpoint)
        self._warm_starts: dict[str, WarmStart | None] = {}
        self._module_settings = {
            name: settings.model_copy(update={"init": settings.init or job.init})
            for name, settings in (job.modules or _one_module_per_space(dataset)).items()
        }
        self.mapping = AgentToModule({name: settings.agents for name, settings in self._module_settings.items()})
        self.modules: dict[str, ModulePolicy] = {}
        self.trainable_modules: dict[str, TrainableModule] = {}
        self._connector_specs: dict[str, Description] = {}
        if all(settings.frozen for settings in self._module_settings.values()):
            raise InputError("Every module is frozen, so there is nothing to train.")
        agents = list(dataset.spaces)
        positions = self.mapping.to_modules(agents)
        for name, settings in self._module_settings.items():
            if name in positions:
                self._add_module(name, settings, [agents[index] for index in positions[name]])
            elif settings.frozen and settings.init is not None:
                self.modules[name] = find_warm_start(name, settings, [], allow).module
            else:
                raise InputError(f"modules.{name} gets no agent. The dataset's agents are: {', '.join(agents)}.")
        if job.fallback is True and all(self.modules[name].fallback is None for name in self.trainable_modules):
            raise InputError(
                "fallback recognises states by numbers and small categories, but there are only images or ids."
            )
        self._warn_of_unused_settings()

    def _warn_of_unused_settings(self) -> None:
        """A setting that only repeats what a module has anyway gets no warning, as when `init` is added to a job."""
        job = self._job
        is_used = {"model": False, "connectors": not job.connectors}
        for name, module in self.modules.items():
            job_connectors = make_connectors(job.connectors or [], module.spaces, ())
            module_specs = [piece.spec() for pipeline in DEFAULTS for piece in getattr(module.connectors, pipeline)]
            job_specs = [piece.spec() for piece in (*job_connectors.env_to_module, *job_connectors.module_to_env)]
            if any(models_agree(job.model, model) for model in (module.model, ModelSettings())):
                is_used["model"] = True
            if self._module_settings[name].connectors is None and all(spec in module_specs for spec in job_specs):
                is_used["connectors"] = True
        for key, used in is_used.items():
            if not used:
                warn(f"The job's `{key}` is not used, since every module has its own or takes it from init.")

    def _add_module(self, name: str, settings: ModuleSettings, agents: list[str]) -> None:
        job = self._job
        resumed = self._resumed.get(name)
        warm_start = None if settings.init is None else find_warm_start(name, settings, agents, self._allow)
        source_module = None if warm_start is None else warm_start.module
        if settings.frozen and source_module is not None:
            for agent in agents if resumed is None else []:
                matched_by_name(source_module.spaces, self._dataset.spaces[agent], str(settings.init))
            self.modules[name] = source_module
            return
        if settings.frozen:
            warn(f"modules.{name} is frozen and has no init, so it acts with untrained weights.")

        # A run goes on in the spaces that it began with, whatever this release would choose.
        spaces = self._choose_spaces(agents, warm_start) if resumed is None else resumed.spaces
        model = grown_model(source_module, spaces) if source_module is not None else settings.model or job.model
        defaults = [pipeline for pipeline in DEFAULTS if getattr(job.default_connectors, pipeline)]
        pieces = job.connectors if settings.connectors is None else settings.connectors
        connectors = make_connectors(pieces, spaces, defaults)
        if source_module is not None:
            connectors.env_to_module = source_module.connectors.env_to_module
            connectors.module_to_env = self._inherited_action_pieces(source_module, connectors)
        self._connector_specs[name] = describe(connectors)
        connectors.drop_unneeded_targets(job.algorithm.needs)
        chunk = self._choose_chunk(source_module)
        trainable_count = sum(not module.frozen for module in self._module_settings.values())
        data = describe_data(
            self._dataset,
            connectors=connectors,
            agents=agents,
            discount=job.algorithm.discount,
            sequences=None if model.memory is None else model.memory.sequences,
            look_back=max(job.look_back, 0 if source_module is None else source_module.connectors.look_back),
            next_actions="next_action" in job.algorithm.needs,
            one_hot_up_to=model.one_hot_limit,
            engine=self._engine,
            memory=memory_bytes(job.resources.memory) // trainable_count,
            selection=EpisodeSelection(self._training_mask, spaces),
            trains_other=True,
            chunk=chunk,
            mixed=self._mixed,
        )
        # Refuses weights that the batch is too small for, before anything is read.
        if self._mixed:
            samples_by_dataset(data.weights, data.samples_in(job.training.batch_size), job.resources.learners)
        unrewarded = [dataset for dataset in self._datasets if not _has_rewards(dataset)]
        if job.algorithm.needs and (unrewarded or not data.has_rewards):
            lacking = (unrewarded or self._datasets)[0]
            raise InputError(
                f"{type(job.algorithm).__name__} needs rewards, and {lacking.reference} has none. "
                "Use bc, or flow_bc for continuous actions."
            )

        algorithm = job.algorithm.for_actions(data.connectors.layout)
        growth = None
        rescaled = resumed is not None and resumed.rescaled
        if warm_start is not None and resumed is None:
            growth = warm_start.load_pieces(data.connectors, spaces.naming)
            rescaled = growth.rescales or warm_start.module.network.mean_range is not None
        networks = Networks(data.connectors.network_spaces.observation, data.connectors.layout, model, rescaled, chunk)
        objective = algorithm.build(networks)
        if not isinstance(getattr(objective, "policy", None), PolicyNetwork):
            raise InputError(
                f"{type(algorithm).__name__}.build must return an Objective whose policy is from networks.policy()."
            )
        if warm_start is not None and growth is not None:
            warm_start.load_into(objective, name_of(algorithm), growth, chunk)
        # Initialising the fallback's clone must not shift the random weights of the modules after it.
        with seeded(job.training.seed):
            uses_fallback = not settings.frozen and self._uses_fallback(data)
            self.modules[name] = ModulePolicy(
                data.connectors, objective.policy, model, spaces.naming, data.has_action_masks, uses_fallback
            )
        if self.modules[name].is_flow and not self._is_candidate and _asks_for_greedy(pieces):
            warn(
                "A flow policy has no most likely action, so it draws its actions although choose_action has sample "
                "false. act(sample=False) starts it from zero noise."
            )
        if not settings.frozen:
            self.trainable_modules[name] = TrainableModule(data, objective, algorithm)
            self._warm_starts[name] = warm_start

    def _choose_chunk(self, source: ModulePolicy | None) -> ActionChunk:
        """The job's, or else that of the policy that it starts from, if the algorithm can keep it."""
        job = self._job
        if job.action_chunk is None:
            return source.chunk if source is not None and job.algorithm.takes_chunks else SINGLE_ACTION
        if job.action_chunk.length > 1 and not job.algorithm.takes_chunks:
            raise InputError(
                f"{type(job.algorithm).__name__} learns one action for each step, so it cannot use action_chunk. "
                "Use fql to learn from rewards, or flow_bc or bc to copy the log."
            )
        job.action_chunk.check_episodes(int(self._dataset.index["length"].to_numpy()[self._training_mask].max()))
        return job.action_chunk

    def _inherited_action_pieces(self, source: ModulePolicy, connectors: Connectors) -> Pipeline:
        """A candidate keeps its own `choose_action`, so that it does not sample because an earlier clone did."""
        inherited = source.connectors.module_to_env
        chooser = next((piece for piece in connectors.module_to_env if isinstance(piece, ChooseAction)), None)
        if not self._is_candidate or chooser is None:
            return inherited
        return Pipeline("module_to_env", [chooser if isinstance(piece, ChooseAction) else piece for piece in inherited])

    def _choose_spaces(self, agents: list[str], warm_start: WarmStart | None) -> AgentSpaces:
        dataset = self._dataset
        logged = covering_spaces(dataset, self._mixed, agents[0])
        # An environment gives a category as its place in the dataset's vocabulary, so then that is kept whole.
        if self._job.evaluation.env is not None or dataset.manifest.environment is not None:
            seen = logged.naming.observed_vocabularies()
        else:
            seen = with_mixed_categories(seen_categories(dataset, agents, self._training_mask), self._mixed, agents)
        if warm_start is None:
            return new_spaces(logged, seen)
        return grown_spaces(warm_start.module, logged, seen, warm_start.init)

    def _uses_fallback(self, data: DataSpec) -> bool:
        possible = bool(vector_leaves(data.connectors))
        if self._job.fallback == "auto":
            return possible and bool(self._job.algorithm.needs) and is_running_log(self._dataset)
        return possible and self._job.fallback

    def fit(self, checkpoint: AnyPath | None, state: TrainingState | None) -> dict[str, DataLoader]:
        """Fits what no checkpoint or earlier run has fitted. Returns each trained module's loader of all its data."""
        loaders = {}
        for name, trainable in self.trainable_modules.items():
            data = trainable.data
            if checkpoint is not None and state is not None:
                load_fitted_state(self.modules[name], name, checkpoint)
                loaders[name] = fit_pieces(data, self._device, data.connectors, state.tensors_under(name, "targets"))
            else:
                loaders[name] = self._fit_new(name, trainable)
        return loaders

    def _fit_new(self, name: str, trainable: TrainableModule) -> DataLoader:
        data = trainable.data
        warm_start = self._warm_starts[name]
        if warm_start is None:
            loader = fit_pieces(data, self._device)
        else:
            target_state = warm_start.target_state(data.connectors)
            loader = fit_pieces(data, self._device, data.connectors, target_state)
            warm_start.refit_constant_columns(trainable.objective, loader)
        if is_running_log(self._dataset):
            hide_growing_columns(loader)
        fit_reward_scales(trainable, loader)
        if warm_start is None or warm_start.head_obstacle(trainable.objective.policy):
            fit_action_scales(trainable, loader)
        if warm_start is not None and warm_start.state is not None:
            rescale_format_1_critics(trainable, warm_start.state, warm_start.name)
        if (fallback := self.modules[name].fallback) is not None:
            steps = sum(dataset.manifest.statistics.steps for dataset in self._datasets)
            fit_fallback(fallback, loader, steps, self._job.training.seed)
        return loader

    def learner_spec(self, loaders: Mapping[str, DataLoader]) -> LearnerSpec:
        """What the learners start from. `loaders` must be those that `fit` returned."""
        trainable_modules = {
            name: replace(trainable, data=loaders[name].spec) for name, trainable in self.trainable_modules.items()
        }
        check_saved_form(self.modules, self.mapping)
        named_classes = referenced_objects(Snapshot.take(self.modules, self.mapping, 0).description)
        return LearnerSpec(trainable_modules, self.modules, self.mapping, self._job.training, named_classes)

    def resolved_job(self) -> dict[str, Any]:
        """The job as JSON, with the dataset pinned and every default that depended on it filled in."""
        job = self._job
        algorithms = [trainable.algorithm for trainable in self.trainable_modules.values()]
        algorithms_agree = all(algorithm == algorithms[0] for algorithm in algorithms)
        modules = dict(self._module_settings)
        for name, settings in modules.items():
            if settings.init is None:
                modules[name] = settings.model_copy(update={"connectors": self._connector_specs[name]})
        resolved: dict[str, Any] = {
            "dataset": self._dataset.reference,
            "fingerprint": self._dataset.fingerprint,
            "fallback": any(self.modules[name].fallback is not None for name in self.trainable_modules),
            "algorithm": algorithms[0] if algorithms_agree else job.algorithm,
        }
        periods = Periods.of(job)
        filled_in = {"log_every": periods.log, "checkpoint_every": periods.checkpoint}
        resolved["training"] = job.training.model_copy(update=filled_in)
        resolved["evaluation"] = evaluation = job.evaluation.model_copy(update={"every": periods.evaluation})
        if isinstance(job.evaluation.holdout, str) and self.holdout is not None:
            resolved["evaluation"] = evaluation.model_copy(update={"holdout": self.holdout.dataset.reference})
        # A module that starts from another run still takes its target pieces from the job.
        has_warm_start = any(settings.init and not settings.frozen for settings in modules.values())
        resolved["connectors"] = job.connectors if has_warm_start else []
        if job.modules or len(modules) > 1:
            resolved["modules"] = modules
        elif job.init is None:
            resolved["connectors"] = next(iter(modules.values())).connectors
        return job.model_copy(update=resolved).model_dump(mode="json", fallback=repr)


def _has_rewards(dataset: Dataset) -> bool:
    return any("reward" in file.columns for file in dataset.manifest.files)


def _asks_for_greedy(pieces: Any) -> bool:
    """Only a list shows that the user asked. Whole pipelines have the default piece in them anyway."""
    return isinstance(pieces, list) and ChooseAction(sample=False).spec() in pieces


def _one_module_per_space(dataset: Dataset) -> dict[str, ModuleSettings]:
    groups: dict[int, list[str]] = {}
    for agent, space_id in dataset.manifest.agents.items():
        groups.setdefault(space_id, []).append(agent)
    if len(groups) == 1:
        return {"default": ModuleSettings(agents=["*"])}
    return {f"module_{number}": ModuleSettings(agents=agents) for number, agents in enumerate(groups.values())}
