"""`offline-rl policies ...`: promoting policies under a name, and rolling that back."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from offline_rl.cli.options import RunArgument
from offline_rl.cli.output import JsonFlag, format_table, print_result, stdout_to_stderr

app = typer.Typer(help="Promote policies under a name, list them and roll them back.", no_args_is_help=True)


def _decision(summary: Mapping[str, Any]) -> str:
    return "none" if summary["verdict"] is None else str(summary["verdict"]["decision"])


def _description(summary: Mapping[str, Any]) -> str:
    rows = [
        ("Policy", f"{summary['name']}@{summary['version']}{' (rolled back)' if summary['rolled_back'] else ''}"),
        ("Promoted", summary["promoted"]),
        ("Run", f"{summary.get('run_name') or summary['run']}, after {summary['updates']:,} updates"),
        ("Dataset", f"{summary['dataset']} (fingerprint {summary['fingerprint'][:12]})"),
        ("Verdict", summary["verdict_text"] or "none"),
        ("Folder", summary["path"]),
    ]
    return format_table(rows)


@app.command()
def promote(
    run: RunArgument,
    name: Annotated[str, typer.Option(help="The policy's name. An existing one gets a new version.")],
    force: Annotated[
        bool, typer.Option("--force", help="Also if it is worse, breaks a limit or is unfinished.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a run's policy the one that NAME means."""
    from offline_rl.jobs.promote import promote as run_promote

    with stdout_to_stderr():
        summary = run_promote(run, name=name, force=force).summary()
    print_result(summary, as_json, _description(summary))


@app.command("list")
def list_(
    name: Annotated[str | None, typer.Argument(help="List every version of this one.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the current version of every promoted policy."""
    from offline_rl.registry.promoted_policies import list_policies

    summaries = [policy.summary() for policy in list_policies(name)]
    rows = [("Policy", "Verdict", "Dataset", "Promoted", "")]
    for summary in summaries:
        reference, status = f"{summary['name']}@{summary['version']}", "rolled back" if summary["rolled_back"] else ""
        rows.append((reference, _decision(summary), summary["dataset"], summary["promoted"], status))
    print_result(summaries, as_json, format_table(rows) if summaries else "No policy has been promoted yet.")


@app.command()
def show(name: Annotated[str, typer.Argument(help="NAME or NAME@VERSION.")], as_json: JsonFlag = False) -> None:
    """Show where a promoted policy came from, and its verdict."""
    from offline_rl.registry.promoted_policies import find_policy

    summary = find_policy(name).summary()
    print_result(summary, as_json, _description(summary))


@app.command()
def rollback(name: Annotated[str, typer.Argument(help="The policy's name.")], as_json: JsonFlag = False) -> None:
    """Undo the last promotion, so that NAME means the version before."""
    from offline_rl.registry.promoted_policies import rollback as run_rollback

    summary = run_rollback(name).summary()
    print_result(summary, as_json, _description(summary))
