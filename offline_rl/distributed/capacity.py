"""Whether a cluster has room for a job."""

import math
from collections.abc import Mapping

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from offline_rl.distributed.ray_session import cluster_address
from offline_rl.errors import InputError, warn

_SECONDS_TO_BECOME_FREE = 30
_RUNNERS_PER_CPU = 2


def has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def learner_resources(on_gpu: bool) -> dict[str, float]:
    return {"CPU": 1, "GPU": 1} if on_gpu else {"CPU": 1}


def _count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'s' * (number != 1)}"


def _amounts(resources: Mapping[str, float]) -> str:
    return " and ".join(_count(resources.get(kind, 0), kind) for kind in ("CPU", "GPU"))


def _where() -> str:
    return f"the cluster at {address}" if (address := cluster_address()) else "Ray on this machine"


def require_learners(learners: int, on_gpu: bool, wait: float) -> None:
    """Waits with a request that an autoscaler can see. Without `wait`, only for resources that exist but are busy."""
    each = learner_resources(on_gpu)
    asked = f"The job asks for {_count(learners, 'learner')} with 1 CPU{' and 1 GPU' * on_gpu} each"
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    fitting = sum(min(int(node.get(kind, 0)) for kind in each) for node in nodes)
    if fitting < learners and not wait:
        raise InputError(
            f"{asked}, but {_where()} has {_amounts(ray.cluster_resources())} on {_count(len(nodes), 'node')}, which "
            f"is room for {fitting}. Change resources.learners or resources.device, or set resources.wait to the "
            "seconds that an autoscaler may take."
        )
    if fitting < learners:
        warn(f"{asked}, and {_where()} has room for {fitting}. Waiting up to {wait:g} seconds for more.")
    request, seconds = placement_group([each] * learners), wait or _SECONDS_TO_BECOME_FREE
    try:
        # In short waits, between which Ctrl-C is heard.
        granted = any(request.wait(seconds / math.ceil(seconds)) for _ in range(math.ceil(seconds)))
    finally:
        remove_placement_group(request)
    if not granted:
        raise InputError(
            f"{asked}, but after {seconds:g} seconds {_where()} has {_amounts(ray.available_resources())} free, of "
            f"{_amounts(ray.cluster_resources())}. Ask for less, or raise resources.wait."
        )


def require_runners(runners: int) -> None:
    """Runners reserve nothing, so that they fit beside the learners."""
    if runners > (most := int(_RUNNERS_PER_CPU * ray.cluster_resources().get("CPU", 0))):
        raise InputError(
            f"The job asks for {_count(runners, 'runner')}, but {_where()} has {_amounts(ray.cluster_resources())}, "
            f"which is room for {most}. Lower evaluation.runners."
        )
