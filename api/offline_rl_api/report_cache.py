"""Reports that no job wrote: a dataset's, and a comparison. They are drawn in another process, and kept for a day."""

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

_MOST_WAITING, _SECONDS_TO_DRAW = 8, 300
_REFUSED = 2
_places, _turn = threading.Semaphore(_MOST_WAITING), threading.Lock()


def dataset_report(dataset: orl.Dataset) -> Path:
    """The folder that holds report.html and report.json."""
    return _drawn(["dataset", dataset.reference], str(dataset.path).encode())


def comparison(folders: Sequence[Any]) -> Path:
    # A run's own report is rewritten whenever anything is added to the run.
    state = b"".join(hashlib.sha256((folder / "report.json").read_bytes()).digest() for folder in folders)
    return _drawn(["runs", *map(str, folders)], state)


def _drawn(arguments: list[str], state: bytes) -> Path:
    folder = service_folder("reports", hashlib.sha256(repr(arguments).encode() + state).hexdigest()[:32])
    if folder.exists():
        folder.touch()
        return folder
    if not _places.acquire(blocking=False):
        raise Busy(f"{_MOST_WAITING} reports are waiting to be drawn. Try again soon.")
    try:
        with _turn:
            if not folder.exists():
                _draw(arguments, folder)
    finally:
        _places.release()
    return folder


def _draw(arguments: list[str], folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    command = [sys.executable, "-Pm", __name__, str(partial / "report.html"), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_DRAW)
        if done.returncode == _REFUSED:
            raise orl.InputError(done.stdout.strip())
        if done.returncode:
            raise RuntimeError(f"A report could not be drawn:\n{done.stderr}")
        partial.rename(folder)
    except subprocess.TimeoutExpired:
        raise orl.OfflineRLError(f"The report was not drawn within {_SECONDS_TO_DRAW} seconds.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _main(out: str, kind: str, *places: str) -> int:
    try:
        orl.report_dataset(places[0], out=out) if kind == "dataset" else orl.report(*places, out=out)
    except orl.InputError as error:
        print(error)
        return _REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
