"""Runs a sweep's trials as Ray tasks."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import ray

from offline_rl.config.job import Job
from offline_rl.config.trials import SweepSettings
from offline_rl.distributed.capacity import has_gpus, require_learners
from offline_rl.distributed.code_shipping import ShippedCode
from offline_rl.distributed.engine import placement
from offline_rl.distributed.ray_session import NODE_LABEL, ensure_ray
from offline_rl.distributed.script_definitions import ScriptDefinitions
from offline_rl.distributed.serialization import RemoteResult, deserialize, serialize
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.datasets import open_dataset
from offline_rl.registry.home import home_folder

_RETRIES = 2
_SECONDS_TO_CHECKPOINT = 60


def run_in_parallel(
    work: Mapping[str, Callable[[], Any]], jobs: Mapping[str, Job], settings: SweepSettings, folder: AnyPath
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each trial as it ends, with a function that returns or raises as it did. One whose process dies is resumed."""
    ensure_ray()
    paths = [home_folder(), folder, *{open_dataset(job.dataset).path for job in jobs.values()}]
    nodes = {NODE_LABEL: f"in({','.join(placement('ray', paths).nodes)})"}
    needs = {name: _needs(job, settings, nodes) for name, job in jobs.items()}
    most = min(settings.at_once or len(work), *(room for _, room in needs.values()))
    task, surroundings = ray.remote(max_calls=1, max_retries=_RETRIES)(_run), ray.put(ShippedCode.here())
    variables = {key: own for key, own in os.environ.items() if key.startswith(("OFFLINE_RL_", "AWS_"))}
    variables["OFFLINE_RL_HOME"] = str(home_folder())
    waiting, running = list(work), dict[Any, str]()
    try:
        while waiting or running:
            while waiting and len(running) < most:
                packed = _packed(work[name := waiting.pop(0)], jobs[name])
                options = task.options(label_selector=nodes, **needs[name][0])
                running[options.remote(surroundings, variables, packed)] = name
            for ended in ray.wait(list(running), timeout=1)[0]:
                yield running.pop(ended), partial(_result, ended)
    finally:
        for each in running:
            ray.cancel(each, recursive=False)
        if running:
            ray.wait(list(running), num_returns=len(running), timeout=_SECONDS_TO_CHECKPOINT)


def _needs(job: Job, settings: SweepSettings, nodes: Mapping[str, str]) -> tuple[dict[str, float], int]:
    """What a trial's task reserves, and how many such trials may be under way."""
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
    usable = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] in nodes[NODE_LABEL]]
    if not resources.wait and not any(own.get("CPU") and (own.get("GPU") or not on_gpu) for own in usable):
        raise InputError(
            f"No node that could run a trial sees {home_folder()}, the dataset and the sweep's folder. "
            "Put them on a shared disk, or set sweep.at_once to 1."
        )
    return {"num_cpus": 1, "num_gpus": on_gpu / settings.per_gpu}, 2**31


def _packed(work: Callable[[], Any], job: Job) -> bytes:
    stored = open_dataset(job.dataset).manifest.environment
    env = job.evaluation.env or (stored.id if stored else None)
    return serialize((work, ScriptDefinitions.used_by(job.model_dump(mode="json", fallback=repr), env)), "The job")


def _run(surroundings: ShippedCode, variables: Mapping[str, str], packed: bytes) -> RemoteResult:
    surroundings.enter()
    os.environ.update(variables)
    # This task is the trial's place on the cluster already.
    os.environ.pop("RAY_ADDRESS", None)

    def trial() -> Any:
        work, definitions = deserialize(packed)
        definitions.install()
        return work()

    return RemoteResult.of(trial, "a trial")


def _result(ended: "ray.ObjectRef[RemoteResult]") -> Any:
    return ray.get(ended).result()
