"""The `train` command."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from offline_rl.cli.options import Allow
from offline_rl.cli.output import (
    JsonFlag,
    assessment_text,
    comparison_text,
    evaluation_rows,
    format_table,
    print_result,
    stdout_to_stderr,
    verdict_text,
)
from offline_rl.cli.torch_import import importing_torch
from offline_rl.errors import InputError, OfflineRLError
from offline_rl.formatting import number


def train(
    job: Annotated[
        str | None, typer.Argument(help="A YAML job file. Without one, every setting has its default.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(metavar="D", help="What to train on, in place of the job's.")] = None,
    name: Annotated[str | None, typer.Option(help="The run's name in the registry. By default its folder's.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="The run's folder or URI. By default a new one under runs/.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in training.seed=1. Repeatable."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, beside the job file, or of --name.")
    ] = False,
    allow: Allow = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a policy on a dataset, or every trial of a sweep."""
    with importing_torch():
        from offline_rl.jobs.train import train as run_train
    from offline_rl.config.job_file import job_from, load_job, parse_assignments
    from offline_rl.fs.paths import locate
    from offline_rl.runs.run import Run

    if job is None and dataset is None:
        raise InputError("Name a job file, or the data to train on with --dataset.")
    if resume and out is None and job is not None:
        job_folder = locate(job).parent
        if Run.is_at(job_folder):
            out = str(job_folder)
    overrides = parse_assignments(settings or ()) | ({} if dataset is None else {"dataset": dataset})
    with stdout_to_stderr():
        loaded_job = job_from({}, overrides) if job is None else load_job(job, overrides)
    if loaded_job.sweep is not None:
        return _train_sweep(loaded_job, name, out, allow or [], as_json)
    with stdout_to_stderr():
        try:
            run = run_train(loaded_job, name=name, out=out, resume=resume, allow=allow or ())
        except KeyboardInterrupt as interrupt:
            raise OfflineRLError(
                " ".join(getattr(interrupt, "__notes__", ["Stopped before training began."]))
            ) from None
    result = run.summary()
    speed = f"{number(result['updates_per_second'])} per second, {result['data_wait_fraction']:.1%} waiting for data"
    rows = [("Updates", f"{result['updates']:,} ({speed})")]
    if result["selection"]:
        rows.insert(0, ("Chosen", result["selection"]["winner"]))
    logged_return = run.record.dataset["mean_return"]
    logged_rows = [] if logged_return is None else [("In the data", number(logged_return))]
    if result["evaluation"]:
        rows += evaluation_rows(result["evaluation"]) + logged_rows
    elif not result["assessment"]:
        rows += [
            ("Mean return", "not evaluated: set evaluation.env, or evaluation.holdout to use the log"),
            *logged_rows,
        ]
    rows += [("Run", result["run"]), ("Report", result["report"])]
    estimates_text = f"{assessment_text(result['assessment'])}\n\n" if result["assessment"] else ""
    field_text = _field_text(result["selection"], result["updates"])
    return print_result(result, as_json, field_text + estimates_text + format_table(rows) + verdict_text(result))


def _field_text(selection: Mapping[str, Any] | None, updates: int) -> str:
    """Each candidate of `auto` at its last round, but the winner at the round that won, and why it won."""
    if selection is None or not selection["field"]:
        return ""
    rows = [("Candidate", "Updates", selection["measure"].capitalize(), "95% interval", "")]
    won = [entry for entry in selection["field"] if (entry["name"], entry["updates"]) == (selection["winner"], updates)]
    for entry in {entry["name"]: entry for entry in selection["field"] + won}.values():
        score = entry["score"] or dict.fromkeys(("value", "low", "high"))
        remarks = ["doubted"] if entry["doubts"] else []
        if entry["limits"] in ("unclear", "broken"):
            remarks.append(f"limits {entry['limits']}")
        interval = f"{number(score['low'])} to {number(score['high'])}"
        rows.append((entry["name"], f"{entry['updates']:,}", number(score["value"]), interval, ", ".join(remarks)))
    return f"{format_table(rows, right=(1, 2, 3))}\n{selection['reason']}\n\n"


def _train_sweep(job: Any, name: str | None, out: str | None, allow: list[str], as_json: bool) -> None:
    from offline_rl.jobs.sweep import sweep

    with stdout_to_stderr():
        try:
            result = sweep(job, name=name, out=out, allow=allow).summary()
        except KeyboardInterrupt:
            raise OfflineRLError("The sweep was stopped. To go on, repeat the command.") from None
    counts = f"{len(result['runs'])} finished, {len(result['skipped'])} of them earlier; {len(result['failed'])} failed"
    rows = [("Trials", counts), ("Sweep", result["sweep"]), ("Report", result["report"] or "none")]
    print_result(result, as_json, comparison_text(result["comparison"]) + format_table(rows))
    if result["failed"]:
        raise OfflineRLError("\n".join(f"The trial {trial} {reason}" for trial, reason in result["failed"].items()))
