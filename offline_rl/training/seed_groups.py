"""Which of a sweep's trials train together."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from offline_rl.config.job import Job
from offline_rl.config.trials import SweepSettings
from offline_rl.distributed.ray_session import cluster_address
from offline_rl.errors import InputError
from offline_rl.settings import memory_bytes

_MOST_SEEDS = 16

SeedGroup = dict[str, Job]


def seed_groups(jobs: Mapping[str, Job], settings: SweepSettings) -> dict[str, SeedGroup]:
    """Each under the name of its first trial. A trial that trains alone is a group too."""
    alike: defaultdict[str, SeedGroup] = defaultdict(dict)
    for name, job in jobs.items():
        document = job.model_dump(mode="json", fallback=repr, exclude={"training": {"seed"}})
        alike[json.dumps(document, sort_keys=True) if _joins(job, settings) else name][name] = job
    groups: dict[str, SeedGroup] = {}
    for trials in alike.values():
        names = list(trials)
        # No GPU should stand idle.
        fewest = math.ceil(torch.cuda.device_count() / len(alike)) if settings.together == "auto" else 1
        count = min(max(math.ceil(len(names) / _room(trials[names[0]])), fewest), len(names))
        groups |= {names[first]: {name: trials[name] for name in names[first::count]} for first in range(count)}
    return groups


def needs_no_ray(groups: Sequence[SeedGroup]) -> bool:
    """Whether seeds train together, and Ray could only run the groups one after another."""
    jobs = [job for group in groups for job in group.values()]
    in_turn = len(groups) == 1 or (torch.cuda.device_count() == 1 and all(map(_on_local_gpu, jobs)))
    return len(jobs) > len(groups) and in_turn and cluster_address() is None


def _on_local_gpu(job: Job) -> bool:
    return job.resources.device != "cpu" and cluster_address() is None and torch.cuda.is_available()


def _joins(job: Job, settings: SweepSettings) -> bool:
    if settings.together == "auto":
        shared_out = settings.at_once is not None or settings.per_gpu > 1
        return (
            _on_local_gpu(job)
            and job.resources.learners == 1
            and job.training.cuda_graphs is not False
            and not shared_out
        )
    if settings.together and job.resources.learners > 1:
        raise InputError("sweep.together is for trials with one learner. Leave it out.")
    return settings.together


def _room(job: Job) -> int:
    """Every seed has its own pool of episodes, and half of a GPU is left for the networks."""
    if not _on_local_gpu(job):
        return _MOST_SEEDS
    pools = int(torch.cuda.get_device_properties(0).total_memory) // 2 // memory_bytes(job.resources.memory)
    return min(max(pools, 1), _MOST_SEEDS)
