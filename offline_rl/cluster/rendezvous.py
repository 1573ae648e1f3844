"""Keeps the learners' meeting point off the network when they are all on one machine."""

import socket
import sys
from typing import Any

from ray.train.torch.config import TorchConfig, _TorchBackend
from torch.distributed import TCPStore  # type: ignore[attr-defined]

_LOOPBACK = "127.0.0.1"


def _store(*, host_name: str, port: int, is_master: bool, **options: Any) -> TCPStore:
    """torch listens on every interface, whatever the host's name is, unless it is given a socket."""
    if is_master and host_name == _LOOPBACK:
        options["master_listen_fd"] = socket.create_server((host_name, port)).detach()
    return TCPStore(host_name=host_name, port=port, is_master=is_master, **options)


def _use_store() -> None:
    sys.modules["torch.distributed.rendezvous"].TCPStore = _store  # type: ignore[attr-defined]


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_use_store)
        super().on_start(worker_group, backend_config)


class LoopbackTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend
