"""Dataset reports and run comparisons, rendered on demand in a subprocess and cached for a day."""

import hashlib
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import offline_rl as orl
from offline_rl_api.exceptions import Busy
from offline_rl_api.service_folders import service_folder

_MAX_WAITING = 8
_RENDER_TIMEOUT_SECONDS = 300
_INPUT_ERROR_STATUS = 2
_waiting_slots = threading.Semaphore(_MAX_WAITING)
_render_lock = threading.Lock()


def dataset_report(dataset: orl.Dataset) -> Path:
    """The folder that holds report.html and report.json."""
    return _cached_report(["dataset", dataset.reference], str(dataset.path).encode())


def comparison(folders: Sequence[Any]) -> Path:
    # A run's own report is rewritten whenever anything is added to the run.
    cache_key = b"".join(hashlib.sha256((folder / "report.json").read_bytes()).digest() for folder in folders)
    return _cached_report(["runs", *map(str, folders)], cache_key)


def _cached_report(arguments: list[str], cache_key: bytes) -> Path:
    folder = service_folder("reports", hashlib.sha256(repr(arguments).encode() + cache_key).hexdigest()[:32])
    if folder.exists():
        folder.touch()
        return folder
    if not _waiting_slots.acquire(blocking=False):
        raise Busy(f"{_MAX_WAITING} reports are waiting to be drawn. Try again soon.")
    try:
        with _render_lock:
            if not folder.exists():
                _render(arguments, folder)
    finally:
        _waiting_slots.release()
    return folder


def _render(arguments: list[str], folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    command = [sys.executable, "-Pm", __name__, str(partial / "report.html"), *arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_RENDER_TIMEOUT_SECONDS)
        if process.returncode == _INPUT_ERROR_STATUS:
            raise orl.InputError(process.stdout.strip())
        if process.returncode:
            raise RuntimeError(f"A report could not be drawn:\n{process.stderr}")
        partial.rename(folder)
    except subprocess.TimeoutExpired:
        raise orl.OfflineRLError(f"The report was not drawn within {_RENDER_TIMEOUT_SECONDS} seconds.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _main(out: str, kind: str, *sources: str) -> int:
    try:
        if kind == "dataset":
            orl.report_dataset(sources[0], out=out)
        else:
            orl.report(*sources, out=out)
    except orl.InputError as error:
        print(error)
        return _INPUT_ERROR_STATUS
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
