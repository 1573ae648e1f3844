"""The `promote` verb."""

import json
from datetime import UTC, datetime
from typing import Any

from offline_rl.cures import cure
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError, warn
from offline_rl.fs.atomic import write_folder
from offline_rl.fs.paths import AnyPath
from offline_rl.fs.versioned_json import versioned_json
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.policy.out_of_range_check import Ranges
from offline_rl.policy.saving import DESCRIPTION, FORMAT_VERSION, WEIGHTS
from offline_rl.policy.tensor_files import decode_tensors
from offline_rl.registry.datasets import open_pinned
from offline_rl.registry.promoted_policies import PromotedPolicy, add_policy_version
from offline_rl.registry.version_queries import check_name
from offline_rl.runs.catalogue import find_entry, open_run
from offline_rl.runs.dataset_observation_ranges import ranges_in
from offline_rl.runs.lineage import training_sets
from offline_rl.runs.run import Run
from offline_rl.runs.writer import checkpoint_folder


def promote(run: Run | AnyPath | str, *, name: str, force: bool = False) -> PromotedPolicy:
    """Copies a run's policy to the next version of `name`, which the name then means.

    Without `force`, it refuses a run that has not finished, and a policy that is `worse` or breaks a limit.
    """
    check_name(name, "policy")
    # Read again, since a Run object is a view of the folder as it was.
    run = Run(open_run(run).path)
    anyway = f"Pass {cure(force=True)} to promote it anyway."
    if run.record.status != "finished" and not force:
        raise InputError(f"The run {run.name} has not finished: it is {run.record.status}. {anyway}")
    source = run.policy_folder()
    with versioned_json(source / DESCRIPTION, FORMAT_VERSION) as description:
        updates = description["updates"]
        files = {WEIGHTS: (source / WEIGHTS).read_bytes()}
    decode_tensors(files[WEIGHTS], str(source / WEIGHTS), "Restore it from a copy or a checkpoint.")
    verdict = run.verdict_by(run.evaluation, run.assessment)
    outcomes = run.assessment.outcomes.values() if run.assessment else ()
    is_worse = verdict["verdict"] is not None and verdict["verdict"]["decision"] == "worse"
    if (is_worse or any(outcome.status == "broken" for outcome in outcomes)) and not force:
        raise InputError(f"{verdict['verdict_text']} {anyway}")
    # With the critics, a run that starts from this policy goes on as it would from the run.
    checkpoint = checkpoint_folder(run.path, updates)
    if TrainingState.is_in(checkpoint):
        files |= TrainingState.load(checkpoint).files()
    description["observation_ranges"] = _observation_ranges(run, description["modules"])

    def write_files(folder: AnyPath, provenance: dict[str, Any]) -> None:
        write_folder(folder, {**files, DESCRIPTION: json.dumps(description | {"provenance": provenance}, indent=1)})

    entry = find_entry(run)
    provenance = {
        "promoted": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": str(run.path),
        "run_id": entry.id,
        "run_name": entry.name,
        "updates": updates,
        "dataset": run.record.job["dataset"],
        "fingerprint": run.record.job["fingerprint"],
        **verdict,
        "limits": run.record.job.get("limits", {}),
        "training_sets": [training_set.model_dump(mode="json") for training_set in training_sets(run.record)],
    }
    return add_policy_version(name, provenance, write_files)


def _observation_ranges(run: Run, modules: list[dict[str, Any]]) -> dict[str, Ranges]:
    """By trained module, over the run's whole dataset."""
    job = run.record.job
    try:
        dataset = open_pinned(job["dataset"], job["fingerprint"])
    except InputError:
        dataset = None
    if dataset is None or dataset.fingerprint != job["fingerprint"]:
        warn(f"{job['dataset']} is gone, so the policy cannot flag rows that are outside its range.")
        return {}
    ranges = {}
    for module in modules:
        if run.record.modules[module["name"]]["frozen"]:
            continue
        ranges[module["name"]] = ranges_in(dataset, module["agents"], AgentSpaces.from_json(module["spaces"]))
    return ranges
