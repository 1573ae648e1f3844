"""Lets a run from an earlier release resume with the settings and the reward scaling that it started with."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from offline_rl.algorithms.auto import Auto
from offline_rl.algorithms.catalogue import name_of
from offline_rl.algorithms.cql import CQL, RAW_TEMPERATURE_RATE, DiscreteCQLObjective
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.config.job import Job
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.worker import TrainableModule
from offline_rl.models.networks import Critics, ValueNetwork
from offline_rl.models.settings import ModelSettings
from offline_rl.settings_base import Settings

_ADDED_TO_ALGORITHMS = ("normalize_rewards", "normalize_advantages", "target_every")
_FORMAT_1_DEFAULTS: dict[type, dict[str, Any]] = {
    CQL: {"normalize_rewards": False, "temperature_learning_rate": RAW_TEMPERATURE_RATE}
}
"""Format 1's values for settings that are new or have a new default, where today's default would train differently."""
_BECAME_AUTO = (
    ("training", "cuda_graphs", False),
    ("training", "log_every", 100),
    ("training", "checkpoint_every", 1000),
    ("evaluation", "every", 1000),
)


def _format_1_defaults(job: Job) -> dict[str, Any]:
    for algorithm_class, defaults in _FORMAT_1_DEFAULTS.items():
        if isinstance(job.algorithm, algorithm_class):
            return defaults
    return {}


def _model_as_stored(model: ModelSettings, stored: dict[str, Any]) -> ModelSettings:
    """Format 1 had no embeddings, so a job that leaves out `one_hot_up_to` keeps such a run's one-hot inputs."""
    is_unset = "one_hot_up_to" not in model.model_fields_set and stored.get("one_hot_up_to") is None
    return model.model_copy(update={"one_hot_up_to": None}) if is_unset else model


def models_agree(requested: ModelSettings, model: ModelSettings) -> bool:
    """A module's `one_hot_up_to` may be format 1's, or have grown with a category, so it counts only if requested."""
    ignored = {"one_hot_up_to"} - requested.model_fields_set
    return requested.model_dump(exclude=ignored) == model.model_dump(exclude=ignored)


def with_stored_defaults(job: Job, stored: dict[str, Any]) -> tuple[Job, dict[str, Any]]:
    """Fills in the resuming job and the run's stored job, so that the two can be compared.

    Where the job leaves out a setting whose default has changed, it takes the run's value.
    """
    old_defaults = _format_1_defaults(job)
    algorithm = job.algorithm
    fields = type(algorithm).model_fields
    new_defaults = {key: fields[key].default for key in _ADDED_TO_ALGORITHMS if key in fields}
    added_keys: dict[str, Any] = {"fallback": False, "limits": {}, "action_chunk": None, "mix": {}}
    stored = added_keys | stored | {"algorithm": new_defaults | old_defaults | stored["algorithm"]}
    inherited = {key: stored["algorithm"][key] for key in old_defaults.keys() - algorithm.model_fields_set}
    if isinstance(algorithm, Auto) and algorithm.among is None:
        inherited["among"] = stored["algorithm"].get("among")
    update: dict[str, Any] = {"algorithm": algorithm.model_copy(update=inherited)}
    update["model"] = _model_as_stored(job.model, stored["model"])
    update["modules"] = modules = dict(job.modules)
    for name, module in job.modules.items():
        if module.model is not None and (model := stored["modules"].get(name, {}).get("model")):
            modules[name] = module.model_copy(update={"model": _model_as_stored(module.model, model)})
    if job.fallback == "auto":
        update["fallback"] = stored["fallback"]
    return job.model_copy(update=update), stored


def as_format_1(job: Job) -> dict[str, Any]:
    """The job as format 1 wrote it, by which a sweep of that format recognises its finished trials."""
    document = job.model_dump(mode="json", fallback=repr)
    added_settings: list[tuple[Settings, dict[str, Any], Sequence[str]]] = [
        (job, document, ["fallback", "limits", "action_chunk", "mix"]),
        (job.algorithm, document["algorithm"], _ADDED_TO_ALGORITHMS),
        (job.evaluation.estimates, document["evaluation"]["estimates"], ["max_seconds"]),
        (job.training, document["training"], ["compile"]),
        (job.model, document["model"], ["one_hot_up_to"]),
    ]
    for name, module in job.modules.items():
        if module.model:
            added_settings.append((module.model, document["modules"][name]["model"], ["one_hot_up_to"]))
    for settings, section, keys in added_settings:
        for key in set(keys) - settings.model_fields_set:
            section.pop(key, None)
    for section_name, key, default in _BECAME_AUTO:
        if document[section_name][key] == "auto":
            document[section_name][key] = default
    if isinstance(job.algorithm, CQL) and job.algorithm.temperature_learning_rate is None:
        document["algorithm"]["temperature_learning_rate"] = RAW_TEMPERATURE_RATE
    return document


def upgraded_state(state: TrainingState, trainable_modules: dict[str, TrainableModule]) -> TrainingState:
    """Converts a format-1 checkpoint's reward scale.

    That format had no `level`. Its unit was `unit.size`, or 1 for CQL, and MARWIL kept its advantages unscaled.
    """
    if state.progress.format_version > 1:
        return state
    tensors = dict(state.tensors)
    for name, trainable in trainable_modules.items():
        if not isinstance(getattr(trainable.objective, "reward_scale", None), RewardScale):
            continue
        prefix = f"{name}/objective/"
        scale = RewardScale().state_dict()
        scale["unit"] = tensors.pop(f"{prefix}unit.size", scale["unit"])
        tensors |= {f"{prefix}reward_scale.{key}": value for key, value in scale.items()}
        if isinstance(trainable.algorithm, MARWIL):
            tensors[f"{prefix}mean_square"] = tensors[f"{prefix}mean_square"] / scale["unit"].square()
    return replace(state, tensors=tensors)


@torch.no_grad()
def rescale_format_1_critics(trainable: TrainableModule, origin: TrainingState, module: str) -> None:
    """After a warm start from a format-1 run, makes its networks predict the same values in the fitted scale."""
    objective = trainable.objective
    scale = getattr(objective, "reward_scale", None)
    same_algorithm = origin.progress.modules[module].algorithm == name_of(trainable.algorithm)
    if origin.progress.format_version > 1 or not same_algorithm or not isinstance(scale, RewardScale):
        return
    unit = float(origin.tensors_under(module, "objective").get("unit.size", 1))
    heads: list[nn.Module] = [network.head for network in objective.modules() if isinstance(network, ValueNetwork)]
    heads += [head for network in objective.modules() if isinstance(network, Critics) for head in network.heads]
    level = float(scale.level)
    if isinstance(objective, DiscreteCQLObjective):
        # Q is a sum of one output for each choice.
        heads = [objective.policy.head, objective.target.head]
        level /= len(objective.policy.layout.choices)
    for head in heads:
        head.get_parameter("output.weight").mul_(unit / float(scale.unit))
        head.get_parameter("output.bias").mul_(unit).sub_(level).div_(float(scale.unit))
