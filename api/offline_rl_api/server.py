"""Runs the service."""

import gc
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

import uvicorn
from filelock import FileLock, Timeout

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api import uploads
from offline_rl_api.jobs.registered_runs import register_stored_jobs
from offline_rl_api.service_folders import service_folder
from offline_rl_api.settings import ServiceSettings

_GRACEFUL_SHUTDOWN_SECONDS = 10


def serve(**flags: Any) -> None:
    settings = ServiceSettings.from_flags(**flags)
    hosting.restrict(roots=settings.roots, modules=settings.modules)
    service_folder().mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(service_folder("server.lock")).acquire(blocking=False)
    except Timeout:
        raise orl.InputError(f"Another server is using {hosting.home_folder()}. A home folder takes one.") from None
    with lock, _listen(settings) as listener:
        # Query both schemas, so that an unusable database fails now and not at the first request.
        orl.list_datasets(limit=1)
        register_stored_jobs()
        uploads.remove_partial()
        # A run's summary needs it, and an import is slow while other requests compete for the interpreter.
        import scipy.special  # noqa: F401

        from offline_rl_api.app import create_app

        config = uvicorn.Config(
            create_app(settings),
            ws="none",
            log_level="warning",
            server_header=False,
            timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
        )
        # Otherwise each full collection walks all of torch's objects, and every request waits for it.
        gc.freeze()
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        print(
            f"Serving {hosting.home_folder()} at http://{host}:{listener.getsockname()[1]}", file=sys.stderr, flush=True
        )
        # uvicorn raises the signal again once it has shut down.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(settings: ServiceSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise orl.InputError(f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
