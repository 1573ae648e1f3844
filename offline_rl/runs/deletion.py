"""Deletes a run or a sweep: its row, and the files that training wrote."""

from contextlib import suppress

from offline_rl.errors import InUse, warn
from offline_rl.fs.atomic import remove_leftovers
from offline_rl.fs.paths import AnyPath, entries, remove_tree
from offline_rl.registry.dependents import dependents_of_run
from offline_rl.registry.run_queries import RunEntry, forget_run, run_with_id, select_runs
from offline_rl.runs.catalogue import RunReference, find_entry
from offline_rl.runs.lock import LOCK_FILE, is_locked, locked
from offline_rl.runs.registration import holds_run_or_sweep
from offline_rl.runs.run import CANDIDATES_FOLDER, CHECKPOINTS_FOLDER, RECORD_FILE, RUN_FILES
from offline_rl.runs.sweep_record import SWEEP_FILE
from offline_rl.runs.tensorboard import TENSORBOARD_FOLDER

_POLICY_FILES = ("policy.json", "weights.safetensors")


def delete_run(run: RunReference) -> list[str]:
    """Deletes a run, or a sweep with its trials, and returns their ids. Files of your own in its folder stay.

    Policies that were promoted from it are copies, and go on working.
    """
    return delete_entry(find_entry(run))


def delete_entry(entry: RunEntry) -> list[str]:
    sweep = None if entry.sweep is None else run_with_id(entry.sweep)
    doomed = [*select_runs(sweep=entry.id), entry]
    for run in doomed if sweep is None else [*doomed, sweep]:
        if run.status == "queued" or is_locked(run.path):
            raise InUse(f"The run {run.name} has not ended. Stop it, or wait until it does.")
    later_runs = dependents_of_run(entry).runs
    for run in doomed:
        if holds_run_or_sweep(run.path):
            _remove_files(run.path)
        forget_run(run.id)
    for later in later_runs:
        warn(f"The run {later.name} started from {entry.name}. Its policy still works, but it may not resume.")
    return [run.id for run in doomed]


def _remove_files(folder: AnyPath) -> None:
    with locked(folder):
        remove_leftovers(folder)
        for name in (CHECKPOINTS_FOLDER, CANDIDATES_FOLDER, TENSORBOARD_FOLDER):
            remove_tree(folder / name)
        for policy in (folder / "policy", folder / "best"):
            for name in _POLICY_FILES:
                (policy / name).unlink(missing_ok=True)
            with suppress(OSError):
                policy.rmdir()
        # The record goes last, so that a deletion that is cut off can be repeated.
        for name in (*RUN_FILES, RECORD_FILE, SWEEP_FILE):
            (folder / name).unlink(missing_ok=True)
    (folder / LOCK_FILE).unlink(missing_ok=True)
    if entries(folder):
        warn(f"{folder} stays, with the files in it that training did not write.")
    with suppress(OSError):
        folder.rmdir()
