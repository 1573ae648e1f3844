"""The `train` command."""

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
from offline_rl.errors import OfflineRLError
from offline_rl.formatting import number


def train(
    job: Annotated[str, typer.Argument(help="A YAML job file.")],
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="The run's folder or URI. By default a new one under runs/.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in training.seed=1. Repeatable."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, or beside the job file.")
    ] = False,
    allow: Allow = None,
    as_json: JsonFlag = False,
) -> None:
    """Train a policy on a dataset, or every trial of a sweep."""
    with importing_torch():
        from offline_rl.jobs.train import train as run_train
    from offline_rl.config.job_file import load_job, parse_assignments
    from offline_rl.fs.paths import locate
    from offline_rl.runs.run import Run

    if resume and out is None:
        job_folder = locate(job).parent
        if Run.is_at(job_folder):
            out = str(job_folder)
    with stdout_to_stderr():
        loaded_job = load_job(job, parse_assignments(settings or ()))
    if loaded_job.sweep is not None:
        return _train_sweep(loaded_job, out, allow or [], as_json)
    with stdout_to_stderr():
        try:
            run = run_train(loaded_job, out=out, resume=resume, allow=allow or ())
        except KeyboardInterrupt as interrupt:
            raise OfflineRLError(
                " ".join(getattr(interrupt, "__notes__", ["Stopped before training began."]))
            ) from None
    result = run.summary()
    speed = f"{number(result['updates_per_second'])} per second, {result['data_wait_fraction']:.1%} waiting for data"
    rows = [("Updates", f"{result['updates']:,} ({speed})")]
    logged_rows = [("In the data", number(run.record.dataset["mean_return"]))]
    if result["evaluation"]:
        rows += evaluation_rows(result["evaluation"]) + logged_rows
    elif not result["assessment"]:
        rows += [
            ("Mean return", "not evaluated: set evaluation.env, or evaluation.holdout to use the log"),
            *logged_rows,
        ]
    rows += [("Run", result["run"]), ("Report", result["report"])]
    estimates_text = f"{assessment_text(result['assessment'])}\n\n" if result["assessment"] else ""
    return print_result(result, as_json, estimates_text + format_table(rows) + verdict_text(result))


def _train_sweep(job: Any, out: str | None, allow: list[str], as_json: bool) -> None:
    from offline_rl.jobs.sweep import sweep

    with stdout_to_stderr():
        try:
            result = sweep(job, out=out, allow=allow).summary()
        except KeyboardInterrupt:
            raise OfflineRLError("The sweep was stopped. To go on, repeat the command.") from None
    counts = f"{len(result['runs'])} finished, {len(result['skipped'])} of them earlier; {len(result['failed'])} failed"
    rows = [("Trials", counts), ("Sweep", result["sweep"]), ("Report", result["report"] or "none")]
    print_result(result, as_json, comparison_text(result["comparison"]) + format_table(rows))
    if result["failed"]:
        raise OfflineRLError("\n".join(f"The trial {name} {reason}" for name, reason in result["failed"].items()))
