"""EnvRunners as Ray actors. Each request is self-contained, so a restarted runner can take over from a dead one."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import ray
from ray.exceptions import RayActorError, RayError

from offline_rl.distributed.capacity import require_runners
from offline_rl.distributed.code_shipping import ShippedCode
from offline_rl.distributed.script_definitions import ScriptDefinitions
from offline_rl.distributed.serialization import RemoteResult, deserialize, serialize
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import OfflineRLError
from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.evaluation.rollouts.env_runner import EnvRunner
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.evaluation.rollouts.rollout_spec import RolloutSpec
from offline_rl.evaluation.rollouts.rounds import Round, begin_evaluation, conclude_evaluation, split_into_rounds
from offline_rl.policy.saving import Snapshot

_RETRIES = 3
_SECONDS_TO_CLOSE = 5


@dataclass(frozen=True)
class _RolloutRequest:
    rollouts: RolloutSpec
    snapshot: Snapshot
    hooks: CallbackList
    definitions: ScriptDefinitions


class _RunnerActor:
    def __init__(self, shipped_code: ShippedCode) -> None:
        shipped_code.enter()
        self._runner: EnvRunner | None = None

    def play(self, request: bytes, episodes: range) -> RemoteResult:
        return RemoteResult.of(partial(self._play, request, episodes), "a runner")

    def _play(self, serialized: bytes, episodes: range) -> Round:
        request: _RolloutRequest = deserialize(serialized)
        request.definitions.install()
        if self._runner is None:
            self._runner = request.rollouts.runner(request.hooks.callbacks)
        else:
            self._runner.hooks.callbacks = request.hooks.callbacks
        self._runner.hooks.updates = request.hooks.updates
        self._runner.hooks.last_evaluation = request.hooks.last_evaluation
        return self._runner.play(request.snapshot.restore(), episodes, request.rollouts.seed)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.__exit__()


@dataclass(frozen=True)
class _PendingEvaluation:
    updates: int
    start: Round
    rounds: list["ray.ObjectRef[RemoteResult]"]


class RemoteRunners:
    """`local_runner` is configured like the remote ones, and supplies their spaces and conditions."""

    def __init__(self, rollouts: RolloutSpec, runners: int, hooks: CallbackList, local_runner: EnvRunner) -> None:
        require_runners(runners)
        serialize(hooks.for_runners(), "A callback")
        self.rollouts, self.hooks = rollouts, hooks
        self._conditions = local_runner.conditions(rollouts.seed)
        self.spaces: Mapping[str, AgentSpaces] = local_runner.spaces
        self._rounds = split_into_rounds(rollouts.episodes, rollouts.envs)
        self._max_pending = math.ceil(runners / len(self._rounds)) + 1
        self._pending: deque[_PendingEvaluation] = deque()
        self._finished: list[Evaluation] = []
        actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=_RETRIES, scheduling_strategy="SPREAD")
        # Holding this reference keeps Ray from freeing a large argument that an actor's restart still needs.
        self._shipped_code = ray.put(ShippedCode.collect())
        self._actors: deque[Any] = deque(actor(_RunnerActor).remote(self._shipped_code) for _ in range(runners))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            with suppress(RayError):
                if not self._pending:
                    ray.get([actor.close.remote() for actor in self._actors], timeout=_SECONDS_TO_CLOSE)
        finally:
            for actor in self._actors:
                ray.kill(actor)

    def submit(self, snapshot: Snapshot) -> None:
        """Waits only if the runners have fallen behind."""
        while len(self._pending) >= self._max_pending:
            self._conclude_oldest()
        start = begin_evaluation(self.hooks, snapshot.updates)
        definitions = ScriptDefinitions.used_by(snapshot.description, self.rollouts.env)
        request = _RolloutRequest(self.rollouts, snapshot, self.hooks.for_runners(), definitions)
        request_ref = ray.put(serialize(request, "A callback, a piece or the environment's arguments"))
        rounds = []
        for episodes in self._rounds:
            rounds.append(self._actors[0].play.remote(request_ref, episodes))
            self._actors.rotate(-1)
        self._pending.append(_PendingEvaluation(snapshot.updates, start, rounds))

    def collect(self, wait: bool) -> list[Evaluation]:
        while self._pending and (wait or self._oldest_is_ready()):
            self._conclude_oldest()
        finished, self._finished = self._finished, []
        return finished

    def _oldest_is_ready(self) -> bool:
        _, unfinished = ray.wait(self._pending[0].rounds, num_returns=len(self._rounds), timeout=0)
        return not unfinished

    def _conclude_oldest(self) -> None:
        pending = self._pending[0]
        try:
            rounds = [outcome.result() for outcome in ray.get(pending.rounds)]
        except RayActorError as error:
            raise OfflineRLError(f"A runner died {_RETRIES + 1} times over the same episodes. {error}") from None
        self._pending.popleft()
        evaluation = conclude_evaluation(self.hooks, pending.updates, [pending.start, *rounds], self._conditions)
        self._finished.append(evaluation)
