"""Which of a sweep's trials train together."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from offline_rl.algorithms.auto import Auto
from offline_rl.config.job import Job
from offline_rl.config.trials import SweepSettings
from offline_rl.distributed.ray_session import cluster_address
from offline_rl.errors import InputError
from offline_rl.settings_base import memory_bytes

_MAX_SEEDS_PER_GROUP = 16

SeedGroup = dict[str, Job]


def seed_groups(jobs: Mapping[str, Job], settings: SweepSettings) -> dict[str, SeedGroup]:
    """The groups, each under the name of its first trial. A trial that trains alone is a group of one."""
    by_settings: defaultdict[str, SeedGroup] = defaultdict(dict)
    for name, job in jobs.items():
        document = job.model_dump(mode="json", fallback=repr, exclude={"training": {"seed"}})
        key = json.dumps(document, sort_keys=True) if _may_train_together(job, settings) else name
        by_settings[key][name] = job
    groups: dict[str, SeedGroup] = {}
    for trials in by_settings.values():
        names = list(trials)
        # No GPU should stand idle.
        min_groups = math.ceil(torch.cuda.device_count() / len(by_settings)) if settings.together == "auto" else 1
        group_count = min(max(math.ceil(len(names) / _max_group_size(trials[names[0]])), min_groups), len(names))
        for first in range(group_count):
            groups[names[first]] = {name: trials[name] for name in names[first::group_count]}
    return groups


def needs_no_ray(groups: Sequence[SeedGroup]) -> bool:
    """Whether seeds train together, and Ray could only run the groups one after another."""
    jobs = [job for group in groups for job in group.values()]
    sequential = len(groups) == 1 or (torch.cuda.device_count() == 1 and all(map(_on_local_gpu, jobs)))
    return len(jobs) > len(groups) and sequential and cluster_address() is None


def _on_local_gpu(job: Job) -> bool:
    return job.resources.device != "cpu" and cluster_address() is None and torch.cuda.is_available()


def _may_train_together(job: Job, settings: SweepSettings) -> bool:
    if isinstance(job.algorithm, Auto):
        if settings.together is True:
            raise InputError("sweep.together needs a named algorithm: with auto, each seed may pick another.")
        return False
    if settings.together == "auto":
        has_own_parallelism = settings.at_once is not None or settings.per_gpu > 1
        return (
            _on_local_gpu(job)
            and job.resources.learners == 1
            and job.training.cuda_graphs is not False
            and not has_own_parallelism
        )
    if settings.together and job.resources.learners > 1:
        raise InputError("sweep.together is for trials with one learner. Leave it out.")
    return settings.together


def _max_group_size(job: Job) -> int:
    """Every seed has its own pool of episodes, and half of a GPU is left for the networks."""
    if not _on_local_gpu(job):
        return _MAX_SEEDS_PER_GROUP
    pools = int(torch.cuda.get_device_properties(0).total_memory) // 2 // memory_bytes(job.resources.memory)
    return min(max(pools, 1), _MAX_SEEDS_PER_GROUP)
