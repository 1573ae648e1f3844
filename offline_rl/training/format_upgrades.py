"""Lets a run that an earlier release began go on with the settings and the scaling that it began with."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from offline_rl.algorithms.catalogue import name_of
from offline_rl.algorithms.cql import CQL, RAW_TEMPERATURE_RATE, DiscreteCQLObjective
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.config.job import Job
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.worker import TrainableModule
from offline_rl.models.networks import Critics, ValueNetwork
from offline_rl.models.settings import ModelSettings

_ADDED_TO_ALGORITHMS = ("normalize_rewards", "normalize_advantages", "target_every")
_FORMAT_1_DEFAULTS: dict[type, dict[str, Any]] = {
    CQL: {"normalize_rewards": False, "temperature_learning_rate": RAW_TEMPERATURE_RATE}
}
"""Of the settings that format 1 lacked or that had another default, where today's default would train otherwise."""
_BECAME_AUTO = (
    ("training", "cuda_graphs", False),
    ("training", "log_every", 100),
    ("training", "checkpoint_every", 1000),
    ("evaluation", "every", 1000),
)


def _format_1_defaults(job: Job) -> dict[str, Any]:
    return next((values for kind, values in _FORMAT_1_DEFAULTS.items() if isinstance(job.algorithm, kind)), {})


def _model_as_stored(model: ModelSettings, stored: dict[str, Any]) -> ModelSettings:
    """Format 1 embedded nothing, and a job need not say so."""
    is_unsaid = "one_hot_up_to" not in model.model_fields_set and stored.get("one_hot_up_to") is None
    return model.model_copy(update={"one_hot_up_to": None}) if is_unsaid else model


def models_agree(one: ModelSettings, other: ModelSettings) -> bool:
    return _model_as_stored(one, other.model_dump()) == _model_as_stored(other, one.model_dump())


def with_stored_defaults(job: Job, stored: dict[str, Any]) -> tuple[Job, dict[str, Any]]:
    """A job that resumes a run, and that run's stored job, each completed so that the two can be compared.

    Where the job leaves out a setting whose default has changed, it takes the run's.
    """
    changed, algorithm = _format_1_defaults(job), job.algorithm
    fields = type(algorithm).model_fields
    added = {key: fields[key].default for key in _ADDED_TO_ALGORITHMS if key in fields}
    stored = {"fallback": False} | stored | {"algorithm": added | changed | stored["algorithm"]}
    inherited = {key: stored["algorithm"][key] for key in changed.keys() - algorithm.model_fields_set}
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
    for settings, section, added in (
        (job, document, ["fallback"]),
        (job.algorithm, document["algorithm"], _ADDED_TO_ALGORITHMS),
        (job.evaluation.estimates, document["evaluation"]["estimates"], ["max_seconds"]),
        (job.training, document["training"], ["compile"]),
        (job.model, document["model"], ["one_hot_up_to"]),
        *(
            (module.model, document["modules"][name]["model"], ["one_hot_up_to"])
            for name, module in job.modules.items()
            if module.model
        ),
    ):
        for key in set(added) - settings.model_fields_set:
            section.pop(key, None)
    for section_name, key, default in _BECAME_AUTO:
        if document[section_name][key] == "auto":
            document[section_name][key] = default
    if isinstance(job.algorithm, CQL) and job.algorithm.temperature_learning_rate is None:
        document["algorithm"]["temperature_learning_rate"] = RAW_TEMPERATURE_RATE
    return document


def upgraded_state(state: TrainingState, trainees: dict[str, TrainableModule]) -> TrainingState:
    """Format 1 had no level. Its unit was `unit.size`, or 1 for CQL, and MARWIL kept its advantages unscaled."""
    if state.progress.format_version > 1:
        return state
    tensors = dict(state.tensors)
    for name, trainee in trainees.items():
        if not isinstance(getattr(trainee.objective, "reward_scale", None), RewardScale):
            continue
        objective, scale = f"{name}/objective/", RewardScale().state_dict()
        scale["unit"] = tensors.pop(f"{objective}unit.size", scale["unit"])
        tensors |= {f"{objective}reward_scale.{key}": value for key, value in scale.items()}
        if isinstance(trainee.algorithm, MARWIL):
            tensors[f"{objective}mean_square"] = tensors[f"{objective}mean_square"] / scale["unit"].square()
    return replace(state, tensors=tensors)


@torch.no_grad()
def rescale_format_1_critics(trainee: TrainableModule, origin: TrainingState, module: str) -> None:
    """After a warm start from a format-1 run, makes its networks predict the same values in the fitted scale."""
    objective, scale = trainee.objective, getattr(trainee.objective, "reward_scale", None)
    taken_over = origin.progress.modules[module].algorithm == name_of(trainee.algorithm)
    if origin.progress.format_version > 1 or not taken_over or not isinstance(scale, RewardScale):
        return
    unit = float(origin.part(module, "objective").get("unit.size", 1))
    heads: list[nn.Module] = [part.head for part in objective.modules() if isinstance(part, ValueNetwork)]
    heads += [head for part in objective.modules() if isinstance(part, Critics) for head in part.heads]
    level = float(scale.level)
    if isinstance(objective, DiscreteCQLObjective):
        # Q is a sum of one output for each choice.
        heads, level = [objective.policy.head, objective.target.head], level / len(objective.policy.layout.choices)
    for head in heads:
        head.get_parameter("output.weight").mul_(unit / float(scale.unit))
        head.get_parameter("output.bias").mul_(unit).sub_(level).div_(float(scale.unit))
