"""Workers on Ray Train that share a torch process group, and carry out orders in step."""

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import ray
import ray.train
import ray.train.torch
import torch
from ray.exceptions import RayError, RayTaskError

from offline_rl.distributed.capacity import learner_resources, require_learners
from offline_rl.distributed.code_shipping import ShippedCode
from offline_rl.distributed.command_queue import CommandQueue
from offline_rl.distributed.ray_session import NODE_LABEL
from offline_rl.distributed.rendezvous import use_loopback_store
from offline_rl.distributed.serialization import RemoteResult, deserialize, serialize
from offline_rl.errors import LearnerLost
from offline_rl.private_apis import ray_private

_POLL_SECONDS = 0.2
_SECONDS_TO_END = 120
_NO_RETRIES: dict[str, Any] = {"max_failures": 0, "controller_failure_limit": 0, "max_preemption_failures": 0}
_UNUSED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")
"""Each starts an actor. The cleaner also waits for Ray's API server, which an embedded Ray lacks."""


class WorkerState(ExitStack):
    """What a worker keeps between orders. It is closed when the worker ends."""

    def __init__(self, rank: int, workers: int, device: torch.device) -> None:
        super().__init__()
        self.rank, self.workers, self.device = rank, workers, device
        self.kept: Any = None


class WorkerGroup:
    """Ray Train places them, connects them by NCCL or gloo, and stops all when one dies. Ray must be running."""

    def __init__(self, count: int, on_gpu: bool, wait: float) -> None:
        require_learners(count, on_gpu, wait)
        here = {NODE_LABEL: ray.get_runtime_context().get_node_id()}
        self._mailbox: Any = ray.remote(CommandQueue).options(num_cpus=0, label_selector=here).remote(count)
        self._failure: BaseException | None = None
        self.count, self._idle = count, False
        # In a thread, fit() also leaves the signals alone.
        self._thread = threading.Thread(
            target=self._fit, args=(count, on_gpu, ShippedCode.here()), name="offline-rl-train", daemon=True
        )
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        self._thread.start()

    def _fit(self, count: int, on_gpu: bool, surroundings: ShippedCode) -> None:
        try:
            # Ray Train wants a folder, but checkpoints and restarts are the job's own.
            with tempfile.TemporaryDirectory(prefix="offline-rl-") as unused:
                ray_private.torch_trainer_without(_UNUSED_CALLBACKS)(
                    partial(_serve, self._mailbox, surroundings),
                    torch_config=ray_private.torch_config_with(use_loopback_store),
                    scaling_config=ray.train.ScalingConfig(
                        num_workers=count, use_gpu=on_gpu, resources_per_worker=learner_resources(on_gpu)
                    ),
                    run_config=ray.train.RunConfig(
                        name="offline-rl",
                        storage_path=unused,
                        failure_config=ray.train.FailureConfig(**_NO_RETRIES),
                    ),
                ).fit()
        except BaseException as error:
            self._failure = error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._idle:
            self._mailbox.dismiss.remote()
        else:
            # Those that wait for an order then fail, and Ray Train ends the rest.
            ray.kill(self._mailbox)
        self._thread.join(_SECONDS_TO_END)
        ray.kill(self._mailbox)

    def call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`function(desk, *arguments)` on every worker. An exception on any is raised here."""
        order = serialize((function, arguments), "The job's algorithm, model or pieces")
        self._idle, answers = False, self._mailbox.ask.remote(order)
        while not ray.wait([answers], timeout=_POLL_SECONDS)[0]:
            if not self._thread.is_alive():
                raise LearnerLost(f"A learner died. {_cause(self._failure)}")
        results = [outcome.result() for outcome in ray.get(answers)]
        self._idle = True
        return results


def _cause(failure: BaseException | None) -> str:
    failures = getattr(failure, "worker_failures", {})
    # A rank that only noticed the loss of another is no cause.
    dead = {rank: own for rank, own in failures.items() if "LearnerLost" not in repr(own)} or failures
    for rank, own in dead.items():
        return f"Ray says of rank {rank}: {getattr(own, 'health_check_failure', own)}"
    return f"Ray says: {failure}"


def _serve(mailbox: Any, surroundings: ShippedCode) -> None:
    surroundings.enter()
    # One thread each, wherever they run, since the count changes how sums are rounded.
    torch.set_num_threads(1)
    context, answer = ray.train.get_context(), None
    with WorkerState(context.get_world_rank(), context.get_world_size(), ray.train.torch.get_device()) as desk:
        while (order := ray.get(mailbox.next_order.remote(desk.rank, answer))) is not None:
            answer = RemoteResult.of(partial(_carry_out, desk, order), f"learner {desk.rank}", passes=(LearnerLost,))


def _carry_out(desk: WorkerState, order: bytes) -> Any:
    function, arguments = deserialize(order)
    try:
        return function(desk, *arguments)
    except RayError as error:
        if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
            raise
        raise LearnerLost(f"Its data was lost with a node: {error}") from None
