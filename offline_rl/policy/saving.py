"""A policy as `policy.json` and `weights.safetensors`."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offline_rl.connectors.action_pieces import UnsquashActions
from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.connectors.connectors import Connectors
from offline_rl.connectors.piece import Setup
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.fs.atomic import write_folder
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.fs.versioned_json import versioned_json
from offline_rl.models.networks import Networks
from offline_rl.models.settings import ModelSettings
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy
from offline_rl.policy.tensor_files import encode_tensors, read_tensors
from offline_rl.references import require_permission

FORMAT_VERSION = 2
DESCRIPTION, WEIGHTS = "policy.json", "weights.safetensors"
_PIPELINES = ("env_to_module", "module_to_env")
_CURE = "Restore it from a copy or a checkpoint."


@dataclass(frozen=True)
class Snapshot:
    """A policy at one moment, as plain data that further training does not change."""

    description: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def take(cls, modules: dict[str, ModulePolicy], mapping: AgentToModule, updates: int) -> "Snapshot":
        description = {
            "format_version": FORMAT_VERSION,
            "updates": updates,
            "modules": [
                {"name": name, "serves": mapping.patterns[name], **_describe(own)} for name, own in modules.items()
            ],
        }
        weights = {
            f"{name}/{key}": tensor.detach().to("cpu", copy=True).contiguous()
            for name, module in modules.items()
            for key, tensor in module.state_dict().items()
            if not key.startswith("connectors.learner.")
        }
        return cls(description, weights)

    @property
    def updates(self) -> int:
        return int(self.description["updates"])

    def save(self, folder: AnyPath, beside: Mapping[str, bytes] | None = None) -> None:
        weights, description = encode_tensors(self.weights), json.dumps(self.description, indent=1)
        write_folder(folder, {**(beside or {}), WEIGHTS: weights, DESCRIPTION: description})

    def restore(self) -> Policy:
        modules = {}
        for described in self.description["modules"]:
            # Making a network draws random numbers, which must not disturb the caller's.
            with torch.random.fork_rng(devices=[]):
                module = modules[described["name"]] = _rebuild(described)
            weights = under(self.weights, f"{described['name']}/")
            module.load_state_dict(_completed(weights, module, self.description["format_version"]))
        mapping = AgentToModule({described["name"]: described["serves"] for described in self.description["modules"]})
        return Policy(modules, mapping, self.updates)


def under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys start with `prefix`, by the rest of their keys."""
    return {key.removeprefix(prefix): own for key, own in tensors.items() if key.startswith(prefix)}


def _completed(weights: dict[str, Tensor], module: ModulePolicy, format_version: int) -> dict[str, Tensor]:
    """Format 1 did not standardise unbounded actions. Moments that were never fitted leave them as they are."""
    unfitted: dict[str, Tensor] = {}
    for name, piece in module.named_modules():
        if format_version == 1 and isinstance(piece, UnsquashActions):
            unfitted |= piece.moments.state_dict(prefix=f"{name}.moments.")
    return unfitted | weights


def _describe(module: ModulePolicy) -> dict[str, Any]:
    connectors = module.connectors
    return {
        "agents": module.agents,
        "spaces": module.spaces.to_json(),
        "connectors": {name: [piece.spec() for piece in getattr(connectors, name)] for name in _PIPELINES},
        "look_back": connectors.look_back,
        "columns": dict(connectors.setup.columns),
        "discount": connectors.setup.discount,
        "model": module.model.model_dump(),
        "squashed": module.network.squashed,
        "masked": module.masked,
        "fallback": module.fallback is not None,
    }


def _rebuild(described: dict[str, Any]) -> ModulePolicy:
    # Format 1 embedded nothing.
    model = ModelSettings.model_validate({"one_hot_up_to": None} | described["model"])
    spaces = AgentSpaces.from_json(described["spaces"])
    connectors = Connectors({name: described["connectors"][name] for name in _PIPELINES}, defaults=())
    columns = {name: tuple(shape) for name, shape in described["columns"].items()}
    setup = Setup(
        spaces.observation, spaces.action, described["agents"], described["discount"], columns, model.one_hot_limit
    )
    connectors.build(setup, described["look_back"])
    networks = Networks(connectors.network_spaces.observation, connectors.layout, model)
    network, falls_back = networks.policy(squashed=described["squashed"]), described.get("fallback", False)
    return ModulePolicy(connectors, network, model, spaces.naming, described["masked"], falls_back)


def load_policy(path: AnyPath | str, *, allow: Collection[str] = ()) -> Policy:
    """Loads the policy of a run's folder, or from its own. `allow` lists the modules of yours that it may import."""
    given = locate(path)
    folder = next((own for own in (given, given / "policy") if (own / DESCRIPTION).is_file()), None)
    if folder is None:
        raise InputError(f"{given} holds no policy: there is no {DESCRIPTION} in it or in its policy folder.")
    with versioned_json(folder / DESCRIPTION, FORMAT_VERSION) as description:
        for module in description["modules"]:
            encoder = module["model"]["encoder"]
            pieces = [spec for name in _PIPELINES for spec in module["connectors"][name]]
            for spec in pieces + ([] if encoder is None else [encoder]):
                require_permission(str(spec["type"]), allow, f"The policy in {folder}")
        try:
            return Snapshot(description, read_tensors(folder / WEIGHTS, _CURE)).restore()
        except RuntimeError as error:
            raise _damaged(folder, error) from None


def stored_spaces(folder: AnyPath) -> dict[str, AgentSpaces]:
    """By module."""
    with versioned_json(folder / DESCRIPTION, FORMAT_VERSION) as description:
        return {module["name"]: AgentSpaces.from_json(module["spaces"]) for module in description["modules"]}


def load_fitted_state(module: ModulePolicy, name: str, folder: AnyPath) -> None:
    """Gives a module's pieces and its fallback their state from a saved policy. No code that it names is imported."""
    try:
        with versioned_json(folder / DESCRIPTION, FORMAT_VERSION) as description:
            version = description["format_version"]
        weights = _completed(under(read_tensors(folder / WEIGHTS, _CURE), f"{name}/"), module, version)
        for pipeline in _PIPELINES:
            getattr(module.connectors, pipeline).load_state_dict(under(weights, f"connectors.{pipeline}."))
        if module.fallback is not None:
            module.fallback.load_state_dict(under(weights, "fallback."))
    except RuntimeError as error:
        raise _damaged(folder, error) from None


def _damaged(folder: AnyPath, error: Exception) -> InputError:
    return InputError(f"{folder / WEIGHTS} is damaged, or not this policy's: {error}")
