"""Checks that a job can resume a run, and merges their records."""

from collections.abc import Iterator, Mapping
from typing import Any

from offline_rl.errors import InputError
from offline_rl.runs.run_record import RunRecord
from offline_rl.secret_redaction import hide_in_document

_CHANGEABLE_KEYS = (
    "algorithm.at_once",
    "training.updates",
    "training.log_every",
    "training.checkpoint_every",
    "training.keep_checkpoints",
    "training.tensorboard",
    "training.cuda_graphs",
    "training.compile",
    "resources.engine",
    "resources.device",
    "resources.wait",
    "resources.restarts",
    "evaluation",
    "callbacks",
    "dataset",
)
"""The job keys that may differ when a run is resumed."""


def check_resumable(earlier: RunRecord, current: RunRecord, updates_done: int) -> None:
    if earlier.job["fingerprint"] != current.job["fingerprint"]:
        raise InputError(
            f"The run was trained on {earlier.job['dataset']} (fingerprint {earlier.job['fingerprint'][:12]}), not on "
            f"{current.job['dataset']} ({current.job['fingerprint'][:12]}). Name that version, or start a new run "
            "with init."
        )
    check_same_split(earlier, current.job["dataset"], current.episode_ids)
    if not updates_done and (earlier.status == "finished" or _had_checkpoints(earlier)):
        raise InputError(
            f"The run has had {earlier.updates:,} updates, but its checkpoints are gone, so it would start again over "
            "its policy. Start a new run, with init to begin from that policy."
        )
    changes = list(_changes(hide_in_document(earlier.job), current.job, ""))
    changes += _changes(_training_split(earlier), _training_split(current), "evaluation.holdout")
    # CPUs and GPUs store their RNG state in different forms.
    before, after = (record.software["device"].partition(":")[0] for record in (earlier, current))
    if before != after:
        changes.append(f"the device was {before}, and is now {after}")
    if changes:
        raise InputError(
            f"The job does not fit the run: {'; '.join(changes)}. Undo that, or start a new run with init."
        )
    planned = current.job["training"]["updates"]
    if planned < updates_done:
        raise InputError(f"The run has had {updates_done:,} updates already, more than training.updates ({planned:,}).")


def _had_checkpoints(record: RunRecord) -> bool:
    """In a run of `auto` the period is still `auto`, and only the candidates have checkpoints."""
    period = record.job["training"]["checkpoint_every"]
    return isinstance(period, int) and record.updates >= period


def _training_split(record: RunRecord) -> Any:
    """The holdout setting, or None if it names another dataset and so takes nothing from the training data."""
    holdout = record.job["evaluation"]["holdout"]
    return None if isinstance(holdout, str) else holdout


def check_same_split(record: RunRecord, reference: str, episode_ids: str | None) -> None:
    """Refuses the same content imported with other episode ids, since the ids determine the holdout."""
    is_split = isinstance(record.job["evaluation"]["holdout"], float | dict)
    if is_split and reference != record.job["dataset"] and episode_ids != record.episode_ids:
        raise InputError(
            f"{reference} has the content of {record.job['dataset']}, but its episodes may have other ids, so that "
            "others would be held out. Start a new run with init, or judge it by another dataset."
        )


def resumed_record(earlier: RunRecord, current: RunRecord) -> RunRecord:
    """The record of a resumed run. The best score is kept only if the evaluation settings are unchanged."""
    best = earlier.best if earlier.evaluation_digest == current.evaluation_digest else None
    warnings = list(dict.fromkeys(earlier.warnings + current.warnings))
    inherited = {
        "name": current.name or earlier.name,
        "started": earlier.started,
        "nonce": earlier.nonce,
        "seconds": (earlier.seconds or 0) + (current.seconds or 0),
        "updates": earlier.updates,
        "ancestors": earlier.ancestors or current.ancestors,
    }
    return current.model_copy(update=inherited | {"best": best, "warnings": warnings})


def _changes(before: Any, after: Any, key: str) -> Iterator[str]:
    if key in _CHANGEABLE_KEYS or before == after:
        return
    if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
        yield f"{key} was {before}, and is now {after}"
        return
    for name in {**before, **after}:
        yield from _changes(before.get(name), after.get(name), f"{key}.{name}" if key else name)
