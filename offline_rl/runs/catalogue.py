"""Lists and finds the registry's runs."""

from typing import Any, get_args

from offline_rl.errors import InputError, suggestion
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.registry.datasets import Reference
from offline_rl.registry.dependents import dependents_of_run
from offline_rl.registry.run_queries import RunEntry, RunOrder, RunStatus, no_such_run, run_at, run_called, select_runs
from offline_rl.runs.registration import holds_run_or_sweep, refreshed, register, register_stored_runs
from offline_rl.runs.run import Run

RunReference = Run | AnyPath | str


def run_entries(**query: Any) -> list[RunEntry]:
    """`select_runs`, with the rows brought up to date."""
    register_stored_runs()
    if query.get("statuses") is not None:
        for entry in select_runs(statuses=["running"]):
            refreshed(entry)
    entries = [refreshed(entry) for entry in select_runs(**query)]
    return select_runs(**query) if None in entries else [entry for entry in entries if entry is not None]


def list_runs(
    *,
    dataset: Reference | None = None,
    search: str = "",
    status: RunStatus | None = None,
    sort: RunOrder = "created",
    descending: bool = True,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """Every run, sweep and trial, wherever its folder is, newest first.

    `dataset` is `NAME` for all of its versions, or `NAME@3`. `search` is a part of the name, id, dataset or algorithm.
    """
    if status is not None and status not in get_args(RunStatus):
        raise InputError(f"No run has the status {status!r}. {suggestion(status, get_args(RunStatus))}")
    entries = run_entries(
        dataset=None if dataset is None else str(getattr(dataset, "reference", dataset)),
        search=search,
        statuses=None if status is None else [status],
        order=sort,
        descending=descending,
        limit=limit,
    )
    return [entry.summary() for entry in entries]


def entry_called(reference: str) -> RunEntry | None:
    """By id or name."""
    register_stored_runs()
    entry = run_called(reference)
    return None if entry is None else refreshed(entry)


def open_run(run: RunReference) -> Run:
    """Opens a run by its folder, or by its name or id in the registry."""
    if isinstance(run, Run):
        return run
    if isinstance(run, str) and not Run.is_at(run):
        if (entry := entry_called(run)) is not None:
            return Run(entry.path)
        if not locate(run).exists():
            raise no_such_run(run)
    return Run(run)


def find_entry(run: RunReference) -> RunEntry:
    """By folder, id or name. A folder that is not in the registry yet is added."""
    folder = locate(run.path if isinstance(run, Run) else run).resolve()
    if holds_run_or_sweep(folder):
        register(folder)
        entry = run_at(folder)
    else:
        entry = entry_called(str(run)) or run_at(folder)
    if entry is None or (current := refreshed(entry)) is None:
        raise no_such_run(str(run))
    return current


def describe_run(run: RunReference) -> dict[str, Any]:
    """A run's line in `list_runs`, with its `Run.summary()`, a sweep's `trials`, and what was made from it."""
    entry = find_entry(run)
    dependents = dependents_of_run(entry)
    return {
        **(Run(entry.path).summary() if entry.is_readable else {}),
        **entry.summary(),
        "trials": [trial.summary() for trial in run_entries(sweep=entry.id, descending=False)],
        "promoted_as": [policy.reference for policy in dependents.policies],
        "continued_by": [later.id for later in dependents.runs],
    }
