"""Whether a job can go on with what a run has done."""

from collections.abc import Iterator, Mapping
from typing import Any

from offline_rl.credentials import hide_in_document
from offline_rl.errors import InputError
from offline_rl.runs.run_record import RunRecord

MAY_CHANGE = (
    *("training.updates", "training.log_every", "training.checkpoint_every", "training.keep_checkpoints"),
    *("training.tensorboard", "training.cuda_graphs", "training.compile"),
    *("resources.engine", "resources.device", "resources.wait", "resources.restarts", "evaluation", "callbacks"),
    "dataset",
)


def check_resumable(earlier: RunRecord, now: RunRecord, updates_done: int) -> None:
    if earlier.job["fingerprint"] != now.job["fingerprint"]:
        raise InputError(
            f"The run was trained on {earlier.job['dataset']} (fingerprint {earlier.job['fingerprint'][:12]}), not on "
            f"{now.job['dataset']} ({now.job['fingerprint'][:12]}). Name that version, or start a new run with init."
        )
    check_same_split(earlier, now.job["dataset"], now.episode_ids)
    periodic = earlier.updates >= earlier.job["training"]["checkpoint_every"]
    if not updates_done and (earlier.status == "finished" or periodic):
        raise InputError(
            f"The run has had {earlier.updates:,} updates, but its checkpoints are gone, so it would start again over "
            "its policy. Start a new run, with init to begin from that policy."
        )
    changes = list(_changes(hide_in_document(earlier.job), now.job, ""))
    # A holdout that is another dataset takes nothing from the training data.
    held = [None if isinstance(own := each.job["evaluation"]["holdout"], str) else own for each in (earlier, now)]
    changes += _changes(held[0], held[1], "evaluation.holdout")
    # The two kinds of device keep their random state in different forms.
    before, after = (record.software["device"].partition(":")[0] for record in (earlier, now))
    if changes := changes + [f"the device was {before}, and is now {after}"] * (before != after):
        raise InputError(
            f"The job does not fit the run: {'; '.join(changes)}. Undo that, or start a new run with init."
        )
    if (wanted := now.job["training"]["updates"]) < updates_done:
        raise InputError(f"The run has had {updates_done:,} updates already, more than training.updates ({wanted:,}).")


def check_same_split(record: RunRecord, reference: str, episode_ids: str | None) -> None:
    """The same content may have been imported with other ids, and the holdout goes by those."""
    is_split = isinstance(record.job["evaluation"]["holdout"], float | dict)
    if is_split and reference != record.job["dataset"] and episode_ids != record.episode_ids:
        raise InputError(
            f"{reference} has the content of {record.job['dataset']}, but its episodes may have other ids, so that "
            "others would be held out. Start a new run with init, or judge it by another dataset."
        )


def carried_on(earlier: RunRecord, now: RunRecord) -> RunRecord:
    """The best weights stay the best only while they are judged in the same way."""
    best = earlier.best if earlier.judging == now.judging else None
    warnings = list(dict.fromkeys(earlier.warnings + now.warnings))
    kept = {"started": earlier.started, "updates": earlier.updates, "ancestors": earlier.ancestors or now.ancestors}
    return now.model_copy(update=kept | {"best": best, "warnings": warnings})


def _changes(before: Any, after: Any, key: str) -> Iterator[str]:
    if key in MAY_CHANGE or before == after:
        return
    if not (isinstance(before, Mapping) and isinstance(after, Mapping)):
        yield f"{key} was {before}, and is now {after}"
        return
    for name in {**before, **after}:
        yield from _changes(before.get(name), after.get(name), f"{key}.{name}" if key else name)
