"""Saves and loads a policy as `policy.json` and `weights.safetensors`."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offline_rl.code_references import require_permission
from offline_rl.connectors.action_chunk import SINGLE_ACTION, ActionChunk
from offline_rl.connectors.action_pieces import UnsquashActions
from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.connectors.module_pipelines import Connectors
from offline_rl.connectors.piece import Setup
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.fs.atomic import write_folder
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.fs.versioned_json import versioned_json
from offline_rl.models.networks import FlowNetwork, Networks
from offline_rl.models.settings import ModelSettings
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy
from offline_rl.policy.tensor_files import encode_tensors, read_tensors

FORMAT_VERSION = 2
DESCRIPTION, WEIGHTS = "policy.json", "weights.safetensors"
_PIPELINES = ("env_to_module", "module_to_env")
_RESTORE_HINT = "Restore it from a copy or a checkpoint."


@dataclass(frozen=True)
class Snapshot:
    """A copy of a policy as plain data, which further training does not change."""

    description: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def take(
        cls, modules: dict[str, ModulePolicy], mapping: AgentToModule, updates: int, device: str | None = "cpu"
    ) -> "Snapshot":
        """If `device` is None, each copy stays where its weights are, so that taking it waits for no GPU."""
        description = {
            "format_version": FORMAT_VERSION,
            "updates": updates,
            "modules": [
                {"name": name, "serves": mapping.patterns[name], **_describe(module)}
                for name, module in modules.items()
            ],
        }
        weights = {
            f"{name}/{key}": tensor.detach().to(device, copy=True).contiguous()
            for name, module in modules.items()
            for key, tensor in module.state_dict().items()
            if not key.startswith("connectors.learner.")
        }
        return cls(description, weights)

    @property
    def updates(self) -> int:
        return int(self.description["updates"])

    def on_cpu(self) -> "Snapshot":
        return Snapshot(self.description, {key: tensor.cpu() for key, tensor in self.weights.items()})

    def is_finite(self) -> bool:
        """Reads one value from each device."""
        flags = [tensor.isfinite().all() for tensor in self.weights.values()]
        devices = {flag.device for flag in flags}
        return all(torch.stack([flag for flag in flags if flag.device == device]).all() for device in devices)

    def save(self, folder: AnyPath, extra_files: Mapping[str, bytes] | None = None) -> None:
        weights = encode_tensors(self.on_cpu().weights)
        description = json.dumps(self.description, indent=1)
        write_folder(folder, {**(extra_files or {}), WEIGHTS: weights, DESCRIPTION: description})

    def restore(self) -> Policy:
        modules = {}
        for entry in self.description["modules"]:
            # Initialising a network draws random numbers, which must not advance the caller's generator.
            with torch.random.fork_rng(devices=[]):
                module = _rebuild(entry)
            modules[entry["name"]] = module
            weights = tensors_with_prefix(self.weights, f"{entry['name']}/")
            module.load_state_dict(_upgrade_weights(weights, module, self.description["format_version"]))
        mapping = AgentToModule({entry["name"]: entry["serves"] for entry in self.description["modules"]})
        provenance, ranges = self.description.get("provenance"), self.description.get("observation_ranges")
        return Policy(modules, mapping, self.updates, provenance, ranges)


def tensors_with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _upgrade_weights(weights: dict[str, Tensor], module: ModulePolicy, format_version: int) -> dict[str, Tensor]:
    """Adds what format 1 lacks: it did not standardise unbounded actions, so their moments stay unfitted (identity)."""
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
        "rescaled": module.network.mean_range is not None,
        "masked": module.masked,
        "fallback": module.fallback is not None,
        "action_chunk": module.chunk.model_dump(),
        "flow_steps": module.network.steps if isinstance(module.network, FlowNetwork) else None,
    }


def _rebuild(entry: dict[str, Any]) -> ModulePolicy:
    # Format 1 had no embeddings, and does not store this key.
    model = ModelSettings.model_validate({"one_hot_up_to": None} | entry["model"])
    spaces = AgentSpaces.from_json(entry["spaces"])
    connectors = Connectors({name: entry["connectors"][name] for name in _PIPELINES}, defaults=())
    columns = {name: tuple(shape) for name, shape in entry["columns"].items()}
    chunk = ActionChunk.model_validate(entry.get("action_chunk", SINGLE_ACTION))
    setup = Setup(
        spaces.observation, spaces.action, entry["agents"], entry["discount"], columns, model.one_hot_limit, chunk
    )
    connectors.build(setup, entry["look_back"])
    rescaled, flow_steps = entry.get("rescaled", False), entry.get("flow_steps")
    networks = Networks(connectors.network_spaces.observation, connectors.layout, model, rescaled, chunk)
    network = networks.policy(squashed=entry["squashed"]) if flow_steps is None else networks.flow_policy(flow_steps)
    with_fallback = entry.get("fallback", False)
    return ModulePolicy(connectors, network, model, spaces.naming, entry["masked"], with_fallback)


def load_policy(path: AnyPath | str, *, allow: Collection[str] = ()) -> Policy:
    """Loads a policy from a run's folder, from a policy folder, or by its promoted `NAME` or `NAME@2`.

    `allow` lists the modules of yours that it may import.
    """
    location = locate(path)
    if not any((candidate / DESCRIPTION).is_file() for candidate in (location, location / "policy")):
        # Imported here, so that loading a folder needs no database.
        from offline_rl.registry.promoted_policies import folder_named_by

        location = folder_named_by(path) or location
    folder = next(
        (candidate for candidate in (location, location / "policy") if (candidate / DESCRIPTION).is_file()), None
    )
    if folder is None:
        raise InputError(f"{location} holds no policy: there is no {DESCRIPTION} in it or in its policy folder.")
    with versioned_json(folder / DESCRIPTION, FORMAT_VERSION) as description:
        for module in description["modules"]:
            encoder = module["model"]["encoder"]
            specs = [spec for name in _PIPELINES for spec in module["connectors"][name]]
            if encoder is not None:
                specs.append(encoder)
            for spec in specs:
                require_permission(str(spec["type"]), allow, f"The policy in {folder}")
        try:
            policy = Snapshot(description, read_tensors(folder / WEIGHTS, _RESTORE_HINT)).restore()
        except RuntimeError as error:
            raise _damaged_error(folder, error) from None
    policy.folder = folder.resolve()
    return policy


def stored_provenance(folder: AnyPath) -> dict[str, Any] | None:
    """That of the promoted policy in this folder, or None if the folder holds none."""
    if not (folder / DESCRIPTION).is_file():
        return None
    with versioned_json(folder / DESCRIPTION, FORMAT_VERSION) as description:
        provenance: dict[str, Any] | None = description.get("provenance")
        return provenance


class StoredModule(NamedTuple):
    spaces: AgentSpaces
    rescaled: bool


def stored_modules(folder: AnyPath) -> dict[str, StoredModule]:
    """What a saved policy's modules were built with, read without loading their weights."""
    with versioned_json(folder / DESCRIPTION, FORMAT_VERSION) as description:
        return {
            module["name"]: StoredModule(AgentSpaces.from_json(module["spaces"]), module.get("rescaled", False))
            for module in description["modules"]
        }


def load_fitted_state(module: ModulePolicy, name: str, folder: AnyPath) -> None:
    """Loads a saved policy's piece and fallback state into a module. No code that the policy names is imported."""
    try:
        with versioned_json(folder / DESCRIPTION, FORMAT_VERSION) as description:
            version = description["format_version"]
        weights = _upgrade_weights(
            tensors_with_prefix(read_tensors(folder / WEIGHTS, _RESTORE_HINT), f"{name}/"), module, version
        )
        for pipeline in _PIPELINES:
            getattr(module.connectors, pipeline).load_state_dict(
                tensors_with_prefix(weights, f"connectors.{pipeline}.")
            )
        if module.fallback is not None:
            module.fallback.load_state_dict(tensors_with_prefix(weights, "fallback."))
    except RuntimeError as error:
        raise _damaged_error(folder, error) from None


def _damaged_error(folder: AnyPath, error: Exception) -> InputError:
    return InputError(f"{folder / WEIGHTS} is damaged, or not this policy's: {error}")
