"""Evaluates one policy after another, in this process or on remote runners."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.evaluation.callbacks import Hooks
from offline_rl.evaluation.results import Evaluation
from offline_rl.evaluation.runner import EnvRunner
from offline_rl.policy.saving import Snapshot
from offline_rl.storage.ray_session import ray_session


@dataclass(frozen=True)
class Rollouts:
    """What an evaluation consists of."""

    env: str
    env_args: Mapping[str, Any]
    envs: int
    max_steps: int | None
    episodes: int
    seed: int

    def runner(self, callbacks: Iterable[Any] = ()) -> EnvRunner:
        return EnvRunner(self.env, self.env_args, envs=self.envs, max_steps=self.max_steps, callbacks=callbacks)


class Evaluator(Protocol):
    rollouts: Rollouts
    hooks: Hooks
    spaces: Mapping[str, AgentSpaces]

    def submit(self, snapshot: Snapshot) -> None:
        """May return before the episodes have been played."""

    def collect(self, wait: bool) -> list[Evaluation]:
        """Those that have finished since the last call, in the order of their submission. With `wait`, all."""


class _InProcess:
    def __init__(self, rollouts: Rollouts, runner: EnvRunner) -> None:
        self.rollouts, self.hooks, self._runner = rollouts, runner.hooks, runner
        self.spaces: Mapping[str, AgentSpaces] = runner.spaces
        self._finished: list[Evaluation] = []

    def submit(self, snapshot: Snapshot) -> None:
        self._finished.append(self._runner.evaluate(snapshot.restore(), self.rollouts.episodes, self.rollouts.seed))

    def collect(self, wait: bool) -> list[Evaluation]:
        finished, self._finished = self._finished, []
        return finished


@contextmanager
def open_evaluator(rollouts: Rollouts, runners: int, callbacks: Iterable[Any]) -> Iterator[Evaluator]:
    with rollouts.runner(() if runners else callbacks) as runner:
        if not runners:
            yield _InProcess(rollouts, runner)
            return
    from offline_rl.evaluation.remote import RemoteRunners

    with ray_session(), RemoteRunners(rollouts, runners, Hooks(callbacks), runner) as remote:
        yield remote
