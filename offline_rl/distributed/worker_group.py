"""Ray Train workers that share a torch process group and run commands in lockstep."""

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
_SHUTDOWN_TIMEOUT_SECONDS = 120
_NO_RETRIES: dict[str, Any] = {"max_failures": 0, "controller_failure_limit": 0, "max_preemption_failures": 0}
_UNUSED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")
"""Each starts an actor. The cleaner also waits for Ray's API server, which an embedded Ray lacks."""


class WorkerState(ExitStack):
    """What a worker keeps between commands. It is closed when the worker ends."""

    def __init__(self, rank: int, world_size: int, device: torch.device) -> None:
        super().__init__()
        self.rank = rank
        self.world_size = world_size
        self.device = device
        self.learner_group: Any = None
        """Set by the command that starts a job on this worker."""


class WorkerGroup:
    """Ray Train places the workers, connects them by NCCL or gloo, and stops all if one dies. Ray must be running."""

    def __init__(self, world_size: int, on_gpu: bool, wait: float) -> None:
        require_learners(world_size, on_gpu, wait)
        this_node = {NODE_LABEL: ray.get_runtime_context().get_node_id()}
        self._queue: Any = ray.remote(CommandQueue).options(num_cpus=0, label_selector=this_node).remote(world_size)
        self._failure: BaseException | None = None
        self.world_size = world_size
        self._idle = False
        # fit() blocks, so it gets a thread. There it also installs no signal handlers.
        self._thread = threading.Thread(
            target=self._fit, args=(world_size, on_gpu, ShippedCode.collect()), name="offline-rl-train", daemon=True
        )
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        self._thread.start()

    def _fit(self, world_size: int, on_gpu: bool, shipped_code: ShippedCode) -> None:
        try:
            # Ray Train requires a storage path, though the job handles checkpoints and restarts itself.
            with tempfile.TemporaryDirectory(prefix="offline-rl-") as unused_folder:
                ray_private.torch_trainer_without(_UNUSED_CALLBACKS)(
                    partial(_serve, self._queue, shipped_code),
                    torch_config=ray_private.torch_config_with(use_loopback_store),
                    scaling_config=ray.train.ScalingConfig(
                        num_workers=world_size, use_gpu=on_gpu, resources_per_worker=learner_resources(on_gpu)
                    ),
                    run_config=ray.train.RunConfig(
                        name="offline-rl",
                        storage_path=unused_folder,
                        failure_config=ray.train.FailureConfig(**_NO_RETRIES),
                    ),
                ).fit()
        except BaseException as error:
            self._failure = error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._idle:
            self._queue.stop_workers.remote()
        else:
            # Workers that are waiting for a command then fail, and Ray Train stops the rest.
            ray.kill(self._queue)
        self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        ray.kill(self._queue)

    def call(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Runs `function(worker_state, *arguments)` on every worker. Returns the results by rank, or raises."""
        command = serialize((function, arguments), "The job's algorithm, model or pieces")
        self._idle = False
        results_ref = self._queue.broadcast.remote(command)
        while not ray.wait([results_ref], timeout=_POLL_SECONDS)[0]:
            if not self._thread.is_alive():
                raise LearnerLost(f"A learner died. {_describe_failure(self._failure)}")
        results = [outcome.result() for outcome in ray.get(results_ref)]
        self._idle = True
        return results


def _describe_failure(failure: BaseException | None) -> str:
    errors = getattr(failure, "worker_failures", {})
    if not errors:
        return f"Ray says: {failure}"
    # Prefer the rank that died to those that only noticed its loss.
    root_causes = {rank: error for rank, error in errors.items() if "LearnerLost" not in repr(error)}
    rank, error = next(iter((root_causes or errors).items()))
    return f"Ray says of rank {rank}: {getattr(error, 'health_check_failure', error)}"


def _serve(queue: Any, shipped_code: ShippedCode) -> None:
    shipped_code.enter()
    # Always one thread, since the thread count changes how sums are rounded.
    torch.set_num_threads(1)
    context = ray.train.get_context()
    result = None
    with WorkerState(context.get_world_rank(), context.get_world_size(), ray.train.torch.get_device()) as state:
        while (command := ray.get(queue.next_command.remote(state.rank, result))) is not None:
            result = RemoteResult.of(
                partial(_run_command, state, command), f"learner {state.rank}", reraise=(LearnerLost,)
            )


def _run_command(state: WorkerState, command: bytes) -> Any:
    function, arguments = deserialize(command)
    try:
        return function(state, *arguments)
    except RayError as error:
        if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
            raise
        raise LearnerLost(f"Its data was lost with a node: {error}") from None
