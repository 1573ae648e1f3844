"""Connects to Ray when a verb first needs it: the caller's Ray, the one in RAY_ADDRESS, or an embedded one."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from offline_rl.errors import InputError
from offline_rl.private_apis import ray_private

NODE_LABEL = "ray.io/node-id"
"""The label by which a task or an actor chooses its node."""

_CONNECT_TIMEOUT_SECONDS = 15
_OBJECT_STORE_BYTES = 512 * 2**20
_EMBEDDED_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Otherwise Ray would start new reader processes for every window of streamed data.
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
}

_lock = threading.RLock()
_open_sessions = 0
_started_here = False


@contextmanager
def ray_session() -> Iterator[None]:
    """Each verb opens one. It starts nothing, but an embedded Ray stays up until the last open session ends."""
    global _open_sessions
    with _lock:
        _open_sessions += 1
    try:
        yield
    finally:
        with _lock:
            try:
                release_ray()
            finally:
                _open_sessions -= 1


def ensure_ray() -> None:
    """Starts or joins Ray, unless that is done. An embedded Ray dies with the thread that started it."""
    global _started_here
    import ray

    with _lock:
        if not ray.is_initialized():
            with _keeping_signal_handler():
                _start()
            _started_here = True


def release_ray() -> None:
    """Stops Ray if it was started here and no session other than the caller's is open."""
    global _started_here
    with _lock:
        if _started_here and _open_sessions <= 1:
            import ray

            _started_here = False
            ray.shutdown()


def keep_ray_running() -> None:
    """Hands Ray over to the user's program. It then stops with the process."""
    global _started_here
    with _lock:
        ensure_ray()
        _started_here = False


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


@contextmanager
def _temporary_environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets the variables for the block. Afterwards it also undoes any that Ray has set."""
    original_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


@contextmanager
def _without_native_logs() -> Iterator[None]:
    """Ray's C++ side writes to the standard error's descriptor before any log level applies. Failures still raise."""
    original = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as devnull:
            os.dup2(devnull.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextmanager
def private_start() -> Iterator[None]:
    """A Ray node that starts in this block listens on loopback only, and makes no outside connections."""
    # The loopback interface is always the first, whatever the system calls it.
    variables = _EMBEDDED_ENVIRONMENT | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with _temporary_environment(variables), ray_private.isolated_node(), _without_native_logs():
        yield


@contextmanager
def _keeping_signal_handler() -> Iterator[None]:
    """Restores our SIGTERM handler. Ray's would shut Ray down while cleanup code still needs it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _check_reachable(address: str) -> None:
    """Fails fast, where Ray itself would retry a dead address for many minutes."""
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS={address} is for Ray's client or job server, through which Ray Data does not work. "
            "Run on a node of the cluster, or by `ray job submit`, with RAY_ADDRESS=auto or HOST:PORT."
        )
    host, _, port = address.rpartition(":")
    if host and port.isdecimal() and int(port) < 2**16:
        socket.create_connection(
            (ray_private.resolve_host(host.strip("[]")), int(port)), _CONNECT_TIMEOUT_SECONDS
        ).close()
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
            _check_reachable(address)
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
