"""Where a job's learners run: in this process or on Ray, and on which kind of device."""

from dataclasses import dataclass

import torch

from offline_rl.distributed.cpu_limit import limit_torch_threads
from offline_rl.distributed.ray_session import cluster_address, ensure_ray
from offline_rl.errors import InputError
from offline_rl.learning.settings import ResourceSettings


def is_remote(resources: ResourceSettings) -> bool:
    return resources.learners > 1 or (cluster_address() is not None and resources.engine != "local")


@dataclass(frozen=True)
class Hardware:
    """Where the learners will run. `find` starts Ray if they need it."""

    resources: ResourceSettings
    remote: bool
    device: torch.device

    @property
    def local_device(self) -> torch.device:
        """Where the job's own process computes. With remote learners, any GPU of its node may be theirs."""
        return torch.device("cpu") if self.remote else self.device

    @classmethod
    def find(cls, resources: ResourceSettings) -> "Hardware":
        limit_torch_threads()
        name = resources.device
        if not is_remote(resources):
            return cls(resources, False, _local_device(name))
        from offline_rl.distributed.capacity import has_gpus, require_learners

        if ":" in name:
            raise InputError(f"Ray chooses each learner's GPU, so resources.device cannot be {name}. Use cuda.")
        ensure_ray()
        on_gpu = has_gpus() if name == "auto" else name == "cuda"
        require_learners(resources.learners, on_gpu, resources.wait)
        return cls(resources, True, torch.device("cuda" if on_gpu else "cpu"))


def _local_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"resources.device is {name}, but torch finds {torch.cuda.device_count()} GPUs. Use cpu or auto."
        )
    return device
