"""The environment, episodes and seeds of an evaluation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from offline_rl.evaluation.rollouts.env_runner import EnvRunner


@dataclass(frozen=True)
class RolloutSpec:
    env: str
    env_args: Mapping[str, Any]
    envs: int
    max_steps: int | None
    episodes: int
    seed: int

    def runner(self, callbacks: Iterable[Any] = ()) -> EnvRunner:
        return EnvRunner(self.env, self.env_args, envs=self.envs, max_steps=self.max_steps, callbacks=callbacks)
