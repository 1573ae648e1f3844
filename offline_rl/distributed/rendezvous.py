"""Keeps torch.distributed's rendezvous store on loopback when all learners are on one machine."""

import socket
import sys
from typing import Any

from torch.distributed import TCPStore  # type: ignore[attr-defined]

_LOOPBACK = "127.0.0.1"


def _loopback_store(*, host_name: str, port: int, is_master: bool, **options: Any) -> TCPStore:
    """torch listens on every interface, whatever the host's name is, unless it is given a socket."""
    if is_master and host_name == _LOOPBACK:
        options["master_listen_fd"] = socket.create_server((host_name, port)).detach()
    return TCPStore(host_name=host_name, port=port, is_master=is_master, **options)


def use_loopback_store() -> None:
    """Call it on every worker, before the process group is made."""
    sys.modules["torch.distributed.rendezvous"].TCPStore = _loopback_store  # type: ignore[attr-defined]
