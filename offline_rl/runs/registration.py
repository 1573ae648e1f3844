"""Keeps the registry's rows in step with the folders of runs and sweeps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError, OfflineRLError, warn
from offline_rl.fs.paths import AnyPath, entries, locate
from offline_rl.progress import progress_saved_to
from offline_rl.registry.home import home_folder, location_of, storage_folder
from offline_rl.registry.run_queries import KILLED, SWEEP, RunEntry, registered_locations, run_with_id, save_runs
from offline_rl.runs.live import progress_file
from offline_rl.runs.lock import is_locked
from offline_rl.runs.run import RECORD_FILE, Run
from offline_rl.runs.sweep_record import SWEEP_FILE, SweepRecord

Described = tuple[AnyPath, dict[str, Any]]

_scanned: dict[tuple[Path, AnyPath], tuple[int, list[AnyPath]]] = {}
"""For each home and folder of runs, when the folder had last changed, and its entries that were no runs yet."""
_scan_lock = threading.Lock()


def holds_run_or_sweep(folder: AnyPath) -> bool:
    with suppress(PermissionError):
        return Run.is_at(folder) or SweepRecord.is_at(folder)
    return False


def _record_changed(folder: AnyPath) -> int | None:
    for name in (RECORD_FILE, SWEEP_FILE) if isinstance(folder, Path) else ():
        with suppress(OSError):
            return Path(str(folder), name).stat().st_mtime_ns
    return None


def trial_folders(sweep: AnyPath) -> list[AnyPath]:
    return [folder for folder in entries(sweep) if Run.is_at(folder)]


def register(folder: AnyPath) -> None:
    """Only warns on failure: the folder has everything, and work must not be lost for want of an index."""
    try:
        save_runs(_described(folder.resolve()))
    except (OfflineRLError, OSError) as error:
        warn(f"The list of runs was not updated. {error}")


@contextmanager
def listed_as_running(folder: AnyPath) -> Iterator[None]:
    """For a block that trains in the folder, and holds its lock. Others can then follow its progress."""
    register(folder)
    try:
        with progress_saved_to(progress_file(folder)):
            yield
    finally:
        register(folder)
        with suppress(OSError):
            progress_file(folder).unlink()


def register_stored_runs() -> None:
    """Registers the runs in the home folder and the storage that are not known, as those of an earlier release."""
    with _scan_lock:
        for parent in dict.fromkeys([(home_folder() / "runs").resolve(), (storage_folder() / "runs").resolve()]):
            if isinstance(parent, Path) and not parent.is_dir():
                continue
            # Object storage has no such time, and is listed once.
            changed = parent.stat().st_mtime_ns if isinstance(parent, Path) else 0
            last_changed, unknown = _scanned.get((home_folder(), parent), (None, []))
            if changed != last_changed:
                prefix = f"{location_of(parent)}/"
                known = {location.removeprefix(prefix) for location in registered_locations()}
                names = {entry.name for entry in (parent.iterdir() if isinstance(parent, Path) else entries(parent))}
                unknown = [parent / name for name in sorted(names - known)]
            found = [folder for folder in unknown if holds_run_or_sweep(folder)]
            if found:
                save_runs([described for folder in found for described in _described(folder.resolve())])
            # A folder that is still being copied may turn out to be a run.
            waiting = set(unknown) - set(found) if isinstance(parent, Path) else set()
            _scanned[home_folder(), parent] = changed, list(waiting)


def refreshed(entry: RunEntry) -> RunEntry | None:
    """The entry, after noticing that its process was killed, or that its folder has changed, gone or come back.

    None if another run has taken its folder.
    """
    if entry.scheduled or (entry.started is None and entry.status != "unreadable"):
        return entry
    folder = entry.path
    if is_locked(folder) if entry.status == "running" else _record_changed(folder) == entry.record_changed:
        return entry
    save_runs(_described(folder))
    return run_with_id(entry.id)


def _described(folder: AnyPath) -> list[Described]:
    """The row of a run, or those of a sweep and its trials."""
    try:
        if SweepRecord.is_at(folder):
            return list(_sweep_rows(folder))
        if Run.is_at(folder):
            return [(folder, _run_row(Run(folder)))]
    except (InputError, OSError) as error:
        return [(folder, {"status": "unreadable", "error": str(error), "record_changed": _record_changed(folder)})]
    return [(folder, {"status": "missing", "error": "Its folder is gone.", "record_changed": None})]


def _status(folder: AnyPath, recorded: str, error: str | None) -> dict[str, Any]:
    if recorded == "running" and not is_locked(folder):
        return {"status": "interrupted", "error": KILLED}
    return {"status": recorded, "error": error}


def _run_row(run: Run) -> dict[str, Any]:
    record, job, evaluation = run.record, run.record.job, run.evaluation
    datasets = [job["dataset"], job["evaluation"]["holdout"], *(earlier.dataset for earlier in record.ancestors or ())]
    inits = filter(None, [job["init"], *(module["init"] for module in job["modules"].values())])
    needs = [*(name for name in datasets if isinstance(name, str)), *(location_of(locate(init)) for init in inits)]
    training_seconds = record.updates / record.updates_per_second if record.updates_per_second else None
    return {
        "name": record.name,
        **_status(run.path, record.status, record.error),
        "dataset": job["dataset"],
        "algorithm": job["algorithm"]["name"],
        "needs": list(dict.fromkeys(needs)),
        "started": record.started,
        "identity": record.started + record.nonce,
        "record_changed": _record_changed(run.path),
        "seconds": training_seconds if record.seconds is None else record.seconds,
        "updates": record.updates,
        "mean_return": None if evaluation is None else evaluation.mean_return,
        **run.verdict_by(evaluation, run.assessment),
    }


def _sweep_rows(folder: AnyPath) -> Iterator[Described]:
    record = SweepRecord.read(folder)
    trials = [described for trial in trial_folders(folder) for described in _described(trial)]
    readable = [row for _, row in trials if "started" in row]
    first = min(readable, key=lambda row: row["started"], default={})
    row = {
        "name": record.name,
        **_status(folder, record.status, record.error),
        "dataset": record.dataset or first.get("dataset"),
        "algorithm": SWEEP,
        "started": record.started or first.get("started"),
        "identity": record.started,
        "record_changed": _record_changed(folder),
        "seconds": sum(row["seconds"] or 0 for row in readable) if record.seconds is None else record.seconds,
    }
    yield folder, row
    yield from trials
