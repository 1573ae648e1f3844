"""How many CPUs this process may use. In a container that is its limit, and not the machine's count."""

import loky


def usable_cpus() -> int:
    return int(loky.cpu_count())


def limit_torch_threads() -> None:
    """torch starts a thread for each of the machine's cores, and a CPU limit then stalls them all."""
    import torch

    if torch.get_num_threads() > usable_cpus():
        torch.set_num_threads(usable_cpus())
