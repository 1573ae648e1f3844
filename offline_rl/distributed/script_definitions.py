"""What a script or a notebook has defined, and no other process can import."""

from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from offline_rl.references import named_in, remember


@dataclass(frozen=True)
class ScriptDefinitions:
    named: dict[str, Any]
    environments: list[EnvSpec]

    @classmethod
    def used_by(cls, document: Any, env: str | None) -> "ScriptDefinitions":
        """`document` is a JSON value with references in it. An id without a version takes all of them along."""
        wanted = (env or "").rpartition(":")[2]
        specs = [spec for id, spec in gym.registry.items() if wanted in (id, id.removesuffix(f"-v{spec.version}"))]
        makers = [named_in(spec.entry_point).get(str(spec.entry_point), spec.entry_point) for spec in specs]
        environments = [replace(spec, entry_point=maker) for spec, maker in zip(specs, makers, strict=True)]
        return cls(named_in([document, env]), environments)

    def install(self) -> None:
        remember(self.named)
        gym.registry.update({spec.id: spec for spec in self.environments})
