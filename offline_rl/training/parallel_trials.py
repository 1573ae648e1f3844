"""Runs a sweep's trials as Ray tasks."""

import os
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any

import ray

from offline_rl.config.job import Job
from offline_rl.config.trials import SweepSettings
from offline_rl.distributed.capacity import has_gpus, require_learners
from offline_rl.distributed.code_shipping import ShippedCode
from offline_rl.distributed.engine import find_placement
from offline_rl.distributed.ray_session import NODE_LABEL, ensure_ray
from offline_rl.distributed.script_definitions import ScriptDefinitions
from offline_rl.distributed.serialization import RemoteResult, deserialize, serialize
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.datasets import open_dataset
from offline_rl.registry.home import home_folder

_MAX_RETRIES = 2
_CANCEL_TIMEOUT_SECONDS = 60


def run_in_parallel(
    trials: Mapping[str, Callable[[], Any]],
    jobs: Mapping[str, Job],
    settings: SweepSettings,
    folder: AnyPath,
    on_wait: Callable[[], None] = lambda: None,
) -> Generator[tuple[str, Callable[[], Any]]]:
    """Yields each trial's name as it ends, with a function that returns its result or raises its error.

    A trial whose process dies is retried, and resumes from its checkpoint. `on_wait` is called about once a second.
    """
    ensure_ray()
    paths = [
        home_folder(),
        folder,
        *{open_dataset(name).path for job in jobs.values() for name in (job.dataset, *job.mix)},
    ]
    node_selector = {NODE_LABEL: f"in({','.join(find_placement('ray', paths).nodes)})"}
    reservations = {}
    max_running = settings.at_once or len(trials)
    for name, job in jobs.items():
        reservations[name], capacity = _trial_resources(job, settings, node_selector)
        max_running = min(max_running, capacity)
    task = ray.remote(max_calls=1, max_retries=_MAX_RETRIES)(_run_trial)
    shipped_code = ray.put(ShippedCode.collect())
    variables = {key: value for key, value in os.environ.items() if key.startswith(("OFFLINE_RL_", "AWS_"))}
    variables["OFFLINE_RL_HOME"] = str(home_folder())
    waiting = list(trials)
    running: dict[Any, str] = {}
    try:
        while waiting or running:
            while waiting and len(running) < max_running:
                name = waiting.pop(0)
                packed = _serialize_trial(trials[name], jobs[name])
                placed_task = task.options(label_selector=node_selector, **reservations[name])
                running[placed_task.remote(shipped_code, variables, packed)] = name
            finished, _ = ray.wait(list(running), timeout=1)
            on_wait()
            for result_ref in finished:
                yield running.pop(result_ref), partial(_result, result_ref)
    finally:
        for result_ref in running:
            ray.cancel(result_ref, recursive=False)
        if running:
            # Cancelled trials save a checkpoint before they end.
            ray.wait(list(running), num_returns=len(running), timeout=_CANCEL_TIMEOUT_SECONDS)


def _trial_resources(
    job: Job, settings: SweepSettings, node_selector: Mapping[str, str]
) -> tuple[dict[str, float], int]:
    """The resources that a trial's task reserves, and how many such trials may run at once."""
    resources = job.resources
    if ":" in resources.device:
        raise InputError(f"Ray chooses each trial's GPU, so resources.device cannot be {resources.device}. Use cuda.")
    on_gpu = has_gpus() if resources.device == "auto" else resources.device == "cuda"
    if settings.per_gpu > 1 and (not on_gpu or resources.learners > 1):
        raise InputError("sweep.per_gpu is for trials with one learner on a GPU. Leave it out.")
    require_learners(resources.learners, on_gpu, resources.wait)
    if resources.learners > 1:
        # Its learners make their own reservation, and give up if the other trials keep them waiting.
        total = ray.cluster_resources()
        return {"num_cpus": 0}, max(1, int(min(total["CPU"], total["GPU" if on_gpu else "CPU"])) // resources.learners)
    usable = [
        node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] in node_selector[NODE_LABEL]
    ]
    if not resources.wait and not any(node.get("CPU") and (node.get("GPU") or not on_gpu) for node in usable):
        raise InputError(
            f"No node that could run a trial sees {home_folder()}, the dataset and the sweep's folder. "
            "Put them on a shared disk, or set sweep.at_once to 1."
        )
    return {"num_cpus": 1, "num_gpus": on_gpu / settings.per_gpu}, 2**31


def _serialize_trial(train: Callable[[], Any], job: Job) -> bytes:
    dataset_env = open_dataset(job.dataset).manifest.environment
    env = job.evaluation.env or (dataset_env.id if dataset_env else None)
    return serialize((train, ScriptDefinitions.used_by(job.model_dump(mode="json", fallback=repr), env)), "The job")


def _run_trial(shipped_code: ShippedCode, variables: Mapping[str, str], packed: bytes) -> RemoteResult:
    shipped_code.enter()
    os.environ.update(variables)
    # The trial is on the cluster already, so a single learner should run in this task.
    os.environ.pop("RAY_ADDRESS", None)

    def trial() -> Any:
        train, definitions = deserialize(packed)
        definitions.install()
        return train()

    return RemoteResult.of(trial, "a trial")


def _result(result_ref: "ray.ObjectRef[RemoteResult]") -> Any:
    return ray.get(result_ref).result()
