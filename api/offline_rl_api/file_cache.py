"""Dataset reports, run comparisons and ONNX models, made on demand in a subprocess and cached for a day."""

import hashlib
import shutil
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.exceptions import Busy
from offline_rl_api.service_folders import service_folder

_MAX_WAITING = 8
_TIMEOUT_SECONDS = 300
_INPUT_ERROR_STATUS = 2
_ERROR_MARK = "\0"
"""Sets the message apart from whatever else was printed."""
_ONNX_FILE = "policy.onnx"
_waiting_slots = threading.Semaphore(_MAX_WAITING)
_making_lock = threading.Lock()


def dataset_report(dataset: orl.Dataset) -> Path:
    """The folder that holds report.html and report.json."""
    return _cached_folder(["dataset", dataset.reference], str(dataset.path).encode())


def comparison(folders: Sequence[Any]) -> Path:
    # A run's own report is rewritten whenever anything is added to the run.
    cache_key = b"".join(hashlib.sha256((folder / "report.json").read_bytes()).digest() for folder in folders)
    return _cached_folder(["runs", *map(str, folders)], cache_key)


def onnx_model(policy: Any, module: str | None, modules: Sequence[str]) -> Path:
    cache_key = b"".join(hashlib.sha256((policy / name).read_bytes()).digest() for name in hosting.POLICY_FILES)
    allow = [allowed.partition(":")[0] for allowed in modules]
    return _cached_folder(["onnx", str(policy), module or "", *allow], cache_key) / _ONNX_FILE


def _cached_folder(arguments: list[str], cache_key: bytes) -> Path:
    folder = service_folder("reports", hashlib.sha256(repr(arguments).encode() + cache_key).hexdigest()[:32])
    if folder.exists():
        folder.touch()
        return folder
    if not _waiting_slots.acquire(blocking=False):
        raise Busy(f"{_MAX_WAITING} reports or models are waiting to be made. Try again soon.")
    try:
        with _making_lock:
            if not folder.exists():
                _make(arguments, folder)
    finally:
        _waiting_slots.release()
    return folder


def _make(arguments: list[str], folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    command = [sys.executable, "-Pm", __name__, str(partial), *arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        if process.returncode == _INPUT_ERROR_STATUS:
            raise orl.InputError(process.stdout.rpartition(_ERROR_MARK)[2].strip())
        if process.returncode:
            raise RuntimeError(f"A report or model could not be made:\n{process.stderr}")
        partial.rename(folder)
    except subprocess.TimeoutExpired:
        raise orl.OfflineRLError(f"It was not made within {_TIMEOUT_SECONDS} seconds.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _main(folder: str, kind: str, *arguments: str) -> int:
    sys.path.append(str(Path.cwd()))
    Path(folder).mkdir(parents=True, exist_ok=True)
    try:
        if kind == "dataset":
            orl.report_dataset(arguments[0], out=Path(folder, "report.html"))
        elif kind == "onnx":
            policy, module, *allow = arguments
            orl.export_policy(policy, Path(folder, _ONNX_FILE), module=module or None, allow=allow)
        else:
            orl.report(*arguments, out=Path(folder, "report.html"))
    except orl.InputError as error:
        print(f"{_ERROR_MARK}{error}")
        return _INPUT_ERROR_STATUS
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
