"""Deletes a run or a sweep: its row, and the files that training wrote."""

from contextlib import suppress

from offline_rl.errors import InputError, InUse, warn
from offline_rl.fs.atomic import remove_leftovers
from offline_rl.fs.paths import AnyPath, entries, remove_tree
from offline_rl.registry.dependents import dependents_of_run
from offline_rl.registry.run_queries import RunEntry, forget_run, run_with_id
from offline_rl.runs.catalogue import RunReference, find_entry, run_entries
from offline_rl.runs.lock import LOCK_FILE, is_locked, locked
from offline_rl.runs.registration import holds_run_or_sweep
from offline_rl.runs.run import CANDIDATES_FOLDER, CHECKPOINTS_FOLDER, POLICY_FILES, RECORD_FILE, RUN_FILES
from offline_rl.runs.sweep_record import SWEEP_FILE
from offline_rl.runs.tensorboard import TENSORBOARD_FOLDER


def delete_run(run: RunReference) -> list[str]:
    """Deletes a run, or a sweep with its trials, and returns their ids. Files of your own in its folder stay.

    Policies that were promoted from it are copies, and go on working.
    """
    return delete_entry(find_entry(run))


def delete_entry(entry: RunEntry) -> list[str]:
    sweep = None if entry.sweep is None else run_with_id(entry.sweep)
    doomed = [*run_entries(sweep=entry.id), entry]
    for run in doomed if sweep is None else [*doomed, sweep]:
        if run.scheduled or is_locked(run.path):
            raise InUse(f"The run {run.name} has not ended. Stop it, or wait until it does.")
    for run in doomed:
        if run.status == "unreadable":
            raise InputError(f"{run.error} So its files may not be a run's. Remove its folder yourself, and try again.")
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
        remove_leftovers(folder / CHECKPOINTS_FOLDER)
        checkpoints = [path for path in entries(folder / CHECKPOINTS_FOLDER) if path.name.isdecimal()]
        for tree in (*checkpoints, folder / CANDIDATES_FOLDER, folder / TENSORBOARD_FOLDER):
            remove_tree(tree)
        for policy in (folder / "policy", folder / "best"):
            for name in POLICY_FILES:
                (policy / name).unlink(missing_ok=True)
        for name in (CHECKPOINTS_FOLDER, "policy", "best"):
            with suppress(OSError):
                (folder / name).rmdir()
        # The record goes last, so that a deletion that is cut off can be repeated.
        for name in (*RUN_FILES, RECORD_FILE, SWEEP_FILE):
            (folder / name).unlink(missing_ok=True)
    (folder / LOCK_FILE).unlink(missing_ok=True)
    if entries(folder):
        warn(f"{folder} stays, with the files in it that training did not write.")
    with suppress(OSError):
        folder.rmdir()
