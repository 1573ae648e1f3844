"""Whether a cluster has room for a job."""

import math
from collections.abc import Mapping

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from offline_rl.distributed.ray_session import cluster_address
from offline_rl.errors import InputError, warn
from offline_rl.formatting import sentence

_DEFAULT_WAIT_SECONDS = 30
_RUNNERS_PER_CPU = 2


def has_gpus() -> bool:
    """Whether Ray has GPUs that torch can use. Ray also counts Apple's, AMD's and Intel's, whatever torch's build."""
    return bool(ray.cluster_resources().get("GPU")) and _torch_supports_gpus()


def _torch_supports_gpus() -> bool:
    import torch

    # A cluster's nodes run the same build as this one, which may itself have no GPU.
    is_alone = cluster_address() is None and len(ray.nodes()) == 1
    return bool(torch.cuda.is_available() if is_alone else torch.backends.cuda.is_built())


def learner_resources(on_gpu: bool) -> dict[str, float]:
    return {"CPU": 1, "GPU": 1} if on_gpu else {"CPU": 1}


def _format_count(number: float, noun: str) -> str:
    return f"{number:g} {noun}" if number == 1 else f"{number:g} {noun}s"


def _format_resources(resources: Mapping[str, float]) -> str:
    return " and ".join(_format_count(resources.get(kind, 0), kind) for kind in ("CPU", "GPU"))


def _cluster_name() -> str:
    return f"the cluster at {address}" if (address := cluster_address()) else "Ray on this machine"


def require_learners(learners: int, on_gpu: bool, wait: float) -> None:
    """Raises unless the learners can be placed, after waiting with a request that an autoscaler can see.

    With `wait` at 0, it waits only for resources that exist but are busy.
    """
    per_learner = learner_resources(on_gpu)
    hardware = "1 CPU and 1 GPU" if on_gpu else "1 CPU"
    demand = f"The job asks for {_format_count(learners, 'learner')} with {hardware} each"
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    capacity = sum(min(int(node.get(kind, 0)) for kind in per_learner) for node in nodes)
    if capacity < learners and not wait:
        raise InputError(
            f"{demand}, but {_cluster_name()} has {_format_resources(ray.cluster_resources())} on "
            f"{_format_count(len(nodes), 'node')}, which is room for {capacity}. Change resources.learners or "
            "resources.device, or set resources.wait to the seconds that an autoscaler may take."
        )
    if capacity < learners:
        warn(f"{demand}, and {_cluster_name()} has room for {capacity}. Waiting up to {wait:g} seconds for more.")
    reservation = placement_group([per_learner] * learners)
    seconds = wait or _DEFAULT_WAIT_SECONDS
    try:
        # Several short waits, since Ctrl-C is only handled between them.
        granted = any(reservation.wait(seconds / math.ceil(seconds)) for _ in range(math.ceil(seconds)))
    finally:
        remove_placement_group(reservation)
    if not granted:
        raise InputError(
            f"{demand}, but after {seconds:g} seconds {_cluster_name()} has "
            f"{_format_resources(ray.available_resources())} free, of {_format_resources(ray.cluster_resources())}. "
            "Ask for less, or raise resources.wait."
        )
    if on_gpu and not _torch_supports_gpus():
        raise InputError(
            f"{sentence(_cluster_name())} has GPUs, but this build of torch cannot use them. Install one for CUDA "
            "or ROCm, or set resources.device to cpu."
        )


def require_runners(runners: int) -> None:
    """Raises if there are too many for the cluster's CPUs. They reserve none, so that they fit beside the learners."""
    capacity = int(_RUNNERS_PER_CPU * ray.cluster_resources().get("CPU", 0))
    if runners > capacity:
        raise InputError(
            f"The job asks for {_format_count(runners, 'runner')}, but {_cluster_name()} has "
            f"{_format_resources(ray.cluster_resources())}, which is room for {capacity}. Lower evaluation.runners."
        )
