"""Connects to Ray for as long as it is needed: the caller's own, the one in RAY_ADDRESS, or an embedded one."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from offline_rl.errors import InputError

NODE = "ray.io/node-id"
"""The label by which a task or an actor chooses its node."""

_SECONDS_TO_ANSWER = 15
_OBJECT_STORE_BYTES = 512 * 2**20
_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or the processes that read would be started again for every window.
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}

_lock = threading.RLock()
_users = 0
_ours = False


@contextmanager
def ray_session() -> Iterator[None]:
    """Sessions nest. A Ray that was started here stops when the last one ends."""
    global _users, _ours
    import ray

    with _lock:
        if not ray.is_initialized():
            with _keeping_signal_handler():
                _start()
            _ours = True
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0 and _ours:
                _ours = False
                ray.shutdown()


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def keep_ray_running() -> None:
    """Hands Ray over to the caller, who may use it for as long as they like. It stops with the process."""
    global _ours
    with _lock, ray_session():
        _ours = False


def session_for(engine: str) -> AbstractContextManager[None]:
    return ray_session() if engine == "ray" else nullcontext()


@contextmanager
def _without_native_logs() -> Iterator[None]:
    """Ray's C++ side writes to the standard error's descriptor before any log level applies. Failures still raise."""
    original = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextmanager
def private_start() -> Iterator[None]:
    """A Ray node that starts in this block listens on loopback and contacts nobody."""
    # Even with the dashboard and usage statistics off, Ray's API server asks the cloud providers' metadata addresses
    # where it runs, and no option leaves that server out.
    with (
        mock.patch.dict(os.environ, _EMBEDDED_ENVIRONMENT),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
        # A signal to this process's group must leave Ray standing until the checkpoint is saved.
        mock.patch("ray._private.services.ConsolePopen", partial(subprocess.Popen, start_new_session=True)),
        _without_native_logs(),
    ):
        yield


@contextmanager
def _keeping_signal_handler() -> Iterator[None]:
    """Ray's own answer to SIGTERM ends Ray first, under those who still need it to clean up."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _knock(address: str) -> None:
    """Ray itself keeps trying an address at which nothing listens for many minutes."""
    from ray._private.services import resolve_ip_for_localhost

    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS={address} is for Ray's client or job server, through which Ray Data does not work. "
            "Run on a node of the cluster, or by `ray job submit`, with RAY_ADDRESS=auto or HOST:PORT."
        )
    host, _, port = address.rpartition(":")
    if host and port.isdecimal() and int(port) < 2**16:
        socket.create_connection((resolve_ip_for_localhost(host.strip("[]")), int(port)), _SECONDS_TO_ANSWER).close()
    elif address != "auto":
        raise InputError(f"RAY_ADDRESS={address} is neither HOST:PORT nor auto.")


def _start() -> None:
    import ray
    import ray.data

    for name in ("ray", "ray.data"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Ray Data would otherwise gather usage figures, and poll for a Prometheus server.
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")
    if address := cluster_address():
        try:
            _knock(address)
            ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
        except OSError as error:
            raise InputError(f"No Ray cluster answers at RAY_ADDRESS={address}: {error}") from None
        return
    with private_start():
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            object_store_memory=_OBJECT_STORE_BYTES,
        )
