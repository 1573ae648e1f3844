"""`offline-rl runs ...`: the registry's runs, whoever started them."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, cast

import typer

from offline_rl.cli.options import RunArgument
from offline_rl.cli.output import JsonFlag, estimate_text, format_table, print_result, stdout_to_stderr
from offline_rl.formatting import duration

app = typer.Typer(help="List, show and delete runs, and log them to MLflow.", no_args_is_help=True)


def _table(runs: Sequence[Mapping[str, Any]]) -> str:
    rows = [("Id", "Name", "Status", "Dataset", "Algorithm", "Verdict", "Gain", "Duration", "Created")]
    for run in runs:
        verdict = run["verdict"] or {"decision": "", "gain": None}
        gain = estimate_text(verdict["gain"]) if verdict["gain"] else ""
        described = (run["id"], run["name"], run["status"], run["dataset"] or "", run["algorithm"] or "")
        rows.append((*described, verdict["decision"], gain, duration(run["seconds"]), run["created"]))
    return format_table(rows, right=(6, 7))


@app.command("list")
def list_(
    dataset: Annotated[str | None, typer.Option(help="NAME for all of its versions, or NAME@VERSION.")] = None,
    search: Annotated[str, typer.Option(metavar="TEXT", help="A part of the name, id, dataset or algorithm.")] = "",
    status: Annotated[str | None, typer.Option(help="Such as running, finished or failed.")] = None,
    sort: Annotated[str, typer.Option(help="Such as name, gain or seconds.")] = "created",
    ascending: Annotated[bool, typer.Option("--ascending", help="Lowest or oldest first.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="The most to list.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List runs, sweeps and trials, newest first."""
    from offline_rl.runs.catalogue import list_runs

    runs = list_runs(
        dataset=dataset,
        search=search,
        status=cast(Any, status),
        sort=cast(Any, sort),
        descending=not ascending,
        limit=limit,
    )
    print_result(runs, as_json, _table(runs) if runs else "There are no such runs.")


@app.command()
def show(run: RunArgument, as_json: JsonFlag = False) -> None:
    """Show a run's status and verdict, and what was made from it."""
    from offline_rl.runs.catalogue import describe_run

    details = describe_run(run)
    rows = [
        ("Run", f"{details['name']} ({details['id']})"),
        ("Status", f"{details['status']}. {details['error']}" if details["error"] else details["status"]),
        ("Dataset", details["dataset"]),
        ("Algorithm", details["algorithm"]),
        ("Updates", details["updates"] and f"{details['updates']:,}"),
        ("Created", details["created"]),
        ("Duration", duration(details["seconds"])),
        ("Promoted as", ", ".join(details["promoted_as"])),
        ("Continued by", ", ".join(details["continued_by"])),
        ("Folder", details["path"]),
    ]
    trials = _table(details["trials"]) if details["trials"] else None
    parts = [format_table(row for row in rows if row[1]), trials, details["verdict_text"]]
    print_result(details, as_json, "\n\n".join(filter(None, parts)))


@app.command()
def delete(run: RunArgument, as_json: JsonFlag = False) -> None:
    """Delete a run, or a sweep with its trials. Promoted policies, and files of your own in its folder, stay."""
    from offline_rl.runs.deletion import delete_run

    deleted = delete_run(run)
    print_result({"deleted": deleted}, as_json, f"Deleted {', '.join(deleted)}.")


@app.command()
def mlflow(
    run: RunArgument,
    experiment: Annotated[str | None, typer.Option(help="By default the dataset's name.")] = None,
    tracking_uri: Annotated[str | None, typer.Option(metavar="URI", help="By default MLFLOW_TRACKING_URI.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Log a run's settings, curves, verdict, report and policy to MLflow."""
    from offline_rl.runs.mlflow_logging import log_to_mlflow

    with stdout_to_stderr():
        run_id = log_to_mlflow(run, experiment=experiment, tracking_uri=tracking_uri)
    print_result({"mlflow_run": run_id}, as_json, f"Logged as the MLflow run {run_id}.")
