"""Classes, functions and environments defined in a script or notebook, which other processes cannot import."""

from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from offline_rl.code_references import referenced_objects, register_objects


@dataclass(frozen=True)
class ScriptDefinitions:
    by_reference: dict[str, Any]
    environments: list[EnvSpec]

    @classmethod
    def used_by(cls, document: Any, env: str | None) -> "ScriptDefinitions":
        """Those that the JSON value `document` refers to, and `env`. An id without a version brings every version."""
        env_id = (env or "").rpartition(":")[2]
        environments = []
        for registered_id, spec in gym.registry.items():
            if env_id in (registered_id, registered_id.removesuffix(f"-v{spec.version}")):
                entry_point = referenced_objects(spec.entry_point).get(str(spec.entry_point), spec.entry_point)
                environments.append(replace(spec, entry_point=entry_point))
        return cls(referenced_objects([document, env]), environments)

    def install(self) -> None:
        register_objects(self.by_reference)
        gym.registry.update({spec.id: spec for spec in self.environments})
