"""Keeps two processes from training in one folder."""

import hashlib
import json
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from offline_rl.errors import InputError, OfflineRLError, StorageError, warn
from offline_rl.fs.paths import AnyPath
from offline_rl.fs.remote import RemotePath
from offline_rl.registry.home import home_folder

LOCK_FILE = ".lock"
_RENEW_SECONDS, _LEASE_SECONDS = 10, 60
_PROBE_SECONDS = 0.5
"""`is_locked` takes the lock for a moment, which must not keep a run from starting."""
_probing = threading.Lock()


def _lock_file(folder: AnyPath) -> Path:
    if isinstance(folder, Path):
        return folder / LOCK_FILE
    return home_folder() / "locks" / hashlib.sha256(str(folder).encode()).hexdigest()[:32]


def _machine(lock_file: Path) -> str:
    return hashlib.sha256(f"{socket.gethostname()}:{lock_file}".encode()).hexdigest()[:32]


def _lease_holder(lease: RemotePath) -> dict[str, str] | None:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads(lease.read_bytes()))
    return None


def is_locked(folder: AnyPath) -> bool:
    """Whether a living process is training in the folder."""
    path = _lock_file(folder)
    # Threads that ask at once would otherwise take each other for that process.
    with _probing:
        try:
            if path.exists():
                FileLock(path).acquire(blocking=False).lock.release()
        except Timeout:
            return True
        except OSError:
            return False
    holder = None if isinstance(folder, Path) else _lease_holder(folder / LOCK_FILE)
    return holder is not None and holder["machine"] != _machine(path) and float(holder["until"]) > time.time()


@contextmanager
def locked(folder: AnyPath) -> Iterator[Callable[[], None]]:
    """Creates the folder and locks it. Yields a function that raises if another process has taken the lock over."""
    path = _lock_file(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path).acquire(timeout=_PROBE_SECONDS)
    except Timeout:
        raise InputError(f"Another process is training in {folder}.") from None
    except OSError as error:
        raise InputError(f"Cannot make the run's folder {folder}: {error.strerror}.") from None
    with lock:
        if isinstance(folder, Path):
            yield lambda: None
        else:
            with _Lease(folder / LOCK_FILE, _machine(path)) as lease:
                yield lease.check


class _Lease:
    """Object storage has no locks, so the holder keeps renewing a lease file. `machine` names its local file lock."""

    def __init__(self, path: RemotePath, machine: str) -> None:
        self._path = path
        self._token = uuid.uuid4().hex
        self._machine = machine
        self._released = threading.Event()
        self._lost = False
        self._expires_at = 0.0
        self._renewer = threading.Thread(target=self._keep_renewing, name="offline-rl-lease", daemon=True)

    def __enter__(self) -> "_Lease":
        holder = _lease_holder(self._path)
        # A lease from this machine is stale: a live process's file lock would have kept us out.
        if holder and holder["machine"] != self._machine:
            self._outwait(holder)
        self._renew()
        self._renewer.start()
        return self

    def _outwait(self, holder: dict[str, str]) -> None:
        """A job that is retried on a new machine finds its own lease. Only a living holder renews one."""
        # The holder's clock may be ahead of ours.
        expires_at = min(float(holder["until"]), time.time() + _LEASE_SECONDS)
        if expires_at > time.time():
            warn(f"Another machine has the lease on {self._path.parent}. Waiting to see whether it is still alive.")
        while time.time() < expires_at:
            time.sleep(_RENEW_SECONDS / 10)
            if (current := _lease_holder(self._path)) is None:
                return
            if current != holder:
                raise InputError(f"Another machine is training in {self._path.parent}.")

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(StorageError):
            if self._is_ours():
                self._path.unlink(missing_ok=True)

    def check(self) -> None:
        # After the machine was suspended, the lease may have expired before the renewing thread has noticed.
        if not self._lost and time.time() > self._expires_at - _RENEW_SECONDS:
            self._lost = not self._is_ours()
        if self._lost:
            raise RunTakenOver(f"Another machine has taken over {self._path.parent}, so training here has stopped.")

    def _is_ours(self) -> bool:
        holder = _lease_holder(self._path)
        return holder is not None and holder["token"] == self._token

    def _renew(self) -> None:
        until = time.time() + _LEASE_SECONDS
        self._path.write_bytes(json.dumps({"machine": self._machine, "token": self._token, "until": until}).encode())
        self._expires_at = until

    def _keep_renewing(self) -> None:
        while not self._lost and not self._released.wait(_RENEW_SECONDS):
            with suppress(OfflineRLError):
                self._lost = not self._is_ours()
                if not self._lost:
                    self._renew()


class RunTakenOver(OfflineRLError):
    """Another process now holds the folder, and nothing more may be written to it."""
