"""Evaluates a series of policy snapshots by rollouts, in this process or on remote runners."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from offline_rl.distributed.ray_session import ensure_ray
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.evaluation.rollouts.env_runner import EnvRunner
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.rollouts.rollout_spec import RolloutSpec
from offline_rl.policy.saving import Snapshot


class RolloutEvaluator(Protocol):
    rollouts: RolloutSpec
    hooks: CallbackList
    spaces: Mapping[str, AgentSpaces]

    def submit(self, snapshot: Snapshot) -> None:
        """May return before the episodes have been played."""

    def collect(self, wait: bool) -> list[Evaluation]:
        """The evaluations finished since the last call, in submission order. With `wait`, it waits for all."""


class _LocalEvaluator:
    def __init__(self, rollouts: RolloutSpec, runner: EnvRunner) -> None:
        self.rollouts, self.hooks, self._runner = rollouts, runner.hooks, runner
        self.spaces: Mapping[str, AgentSpaces] = runner.spaces
        self._finished: list[Evaluation] = []

    def submit(self, snapshot: Snapshot) -> None:
        self._finished.append(self._runner.evaluate(snapshot.restore(), self.rollouts.episodes, self.rollouts.seed))

    def collect(self, wait: bool) -> list[Evaluation]:
        finished, self._finished = self._finished, []
        return finished


@contextmanager
def open_evaluator(rollouts: RolloutSpec, runners: int, callbacks: Iterable[Any]) -> Iterator[RolloutEvaluator]:
    with rollouts.runner(() if runners else callbacks) as runner:
        if not runners:
            yield _LocalEvaluator(rollouts, runner)
            return
    from offline_rl.evaluation.rollouts.remote_runners import RemoteRunners

    ensure_ray()
    with RemoteRunners(rollouts, runners, CallbackList(callbacks), runner) as remote:
        yield remote
