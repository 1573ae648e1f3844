"""`offline-rl datasets ...`: importing and inspecting."""

from typing import Annotated, Any, cast

import typer

from offline_rl.cli import dataset_curation
from offline_rl.cli.options import DatasetArgument, EngineOption, Force, Name
from offline_rl.cli.output import JsonFlag, format_table, print_dataset, print_result, stdout_to_stderr
from offline_rl.errors import InputError
from offline_rl.formatting import number

app = typer.Typer(help="Import, inspect, curate and export datasets.", no_args_is_help=True)

_SOURCE_HELP = (
    "A file, folder, glob or zip of tables (CSV, Excel, Parquet, Arrow, JSON), HDF5 (D4RL, d3rlpy, robomimic, Isaac "
    "Lab), npz or RLlib recordings; a Minari, LeRobot, RLDS or zarr dataset; minari://ID, d4rl://ID or "
    "hf://datasets/OWNER/NAME."
)
_FORMAT_HELP = (
    "minari, d4rl, d3rlpy, npz, rllib, lerobot, robomimic, rlds, zarr, parquet, arrow, csv, xlsx, json or jsonl."
)
_COLUMN_HELP = (
    "Which columns or arrays play a role: episode, step, time, group, agent, obs, next_obs, action, reward, cost, "
    "outcome, terminated, truncated, done, start, success, action_prob, action_logp, action_mask, info or extra. "
    "COLUMNS is a name, a comma list or a glob; not:NAME inverts a flag. Repeatable."
)


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(help=_SOURCE_HELP)],
    name: Name,
    format: Annotated[str | None, _option("F", _FORMAT_HELP)] = None,
    env: Annotated[str | None, _option("ID", "The environment that the data came from.")] = None,
    action_space: Annotated[
        str | None, _option("discrete:N|box:LOW:HIGH", "By default the environment's or the data's.")
    ] = None,
    column: Annotated[list[str] | None, _option("ROLE=COLUMNS", _COLUMN_HELP)] = None,
    categorical: Annotated[
        list[str] | None, _option("COLUMNS", "Columns of categories that look like numbers.")
    ] = None,
    episode_every: Annotated[
        str | None, _option("PERIOD|row|file", "Cut a running log, as in 1d; or make each row or file an episode.")
    ] = None,
    episode_length: Annotated[int | None, _option("N", "Truncate an episode that has not ended after N rows.")] = None,
    reward_delay: Annotated[int | None, _option("N", "How many rows after its action a reward is logged.")] = None,
    max_gap: Annotated[str | None, _option("PERIOD", "Cut where rows are further apart, as in 30min.")] = None,
    missing: Annotated[str | None, _option("error|ffill:N|cut", "What a missing value does. By default error.")] = None,
    placeholders: Annotated[
        str | None, _option("error|missing|keep", "What a stray value such as -9999 does. By default error.")
    ] = None,
    time_format: Annotated[str | None, _option("FORMAT", "How times are written, as in '%d/%m/%Y %H:%M'.")] = None,
    timezone: Annotated[str | None, _option("ZONE", "Of local times and days, as in Europe/Berlin.")] = None,
    encoding: Annotated[str | None, _option("E", "Unless it is UTF-8, UTF-16 or Windows-1252.")] = None,
    no_header: Annotated[bool, typer.Option("--no-header", help="The columns are then 0, 1, 2, ...")] = False,
    sheet: Annotated[str | None, _option("NAME", "Which of a workbook's sheets. By default all.")] = None,
    decimal: Annotated[str | None, _option(".|,", "A CSV file's decimal mark, where that is ambiguous.")] = None,
    boundaries: Annotated[str | None, _option("any|last-terminal|timeouts", "Which flags end an episode.")] = None,
    time_limit: Annotated[int | None, _option("STEPS", "Store a terminal after this many steps as truncated.")] = None,
    clip_actions: Annotated[
        bool, typer.Option("--clip-actions", help="Store actions clipped to their bounds.")
    ] = False,
    actions_normalised: Annotated[bool | None, typer.Option(help="Whether RLlib had normalize_actions on.")] = None,
    split: Annotated[
        str | None, _option("NAME", "Of robot data; also a range of episodes, as in 'train[:100]'.")
    ] = None,
    image_size: Annotated[str | None, _option("H,W", "Resize every image of robot data.")] = None,
    no_video: Annotated[bool, typer.Option("--no-video", help="Leave out videos and images.")] = False,
    only_successes: Annotated[
        bool, typer.Option("--only-successes", help="Leave out episodes that are not marked as successes.")
    ] = False,
    success_reward: Annotated[
        float | None, _option("R", "Reward the last step of each success, and end it there.")
    ] = None,
    max_expansion: Annotated[int | None, _option("N", "How many times its size a compressed file may hold.")] = None,
    append: Annotated[
        bool, typer.Option("--append", help="Add new files to the newest version, with its options.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be stored, and store nothing.")] = False,
    engine: EngineOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Store recorded episodes under a name."""
    from offline_rl.registry.importing import import_dataset, preview_import

    columns: dict[str, list[str]] = {}
    for assignment in column or ():
        role, equals, patterns = assignment.partition("=")
        if not equals:
            raise InputError(f"Expected --column ROLE=COLUMNS, got {assignment!r}.")
        columns.setdefault(role.strip(), []).append(patterns)
    run_import = preview_import if dry_run else import_dataset
    with stdout_to_stderr():
        result = run_import(
            source,
            name=name,
            append=append,
            engine=cast(Any, engine),
            format=format,
            env=env,
            action_space=action_space,
            columns=columns,
            categorical=categorical,
            episode_every=episode_every,
            episode_length=episode_length,
            reward_delay=reward_delay,
            max_gap=max_gap,
            missing=missing,
            placeholders=placeholders,
            time_format=time_format,
            timezone=timezone,
            encoding=encoding,
            header=not no_header,
            sheet=sheet,
            decimal=decimal,
            boundaries=boundaries,
            time_limit=time_limit,
            clip_actions=clip_actions,
            actions_normalised=actions_normalised,
            split=split,
            image_size=image_size,
            video=not no_video,
            only_successes=only_successes,
            success_reward=success_reward,
            max_expansion=max_expansion,
        )
    print_dataset(result if isinstance(result, dict) else result.summary(), as_json)


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List every version of every dataset."""
    from offline_rl.registry.version_queries import list_datasets

    versions = list_datasets()
    rows = [
        (
            f"{version['name']}@{version['version']}",
            f"{version['episodes']:,}",
            f"{version['steps']:,}",
            number(version["mean_return"]),
            version["created"],
        )
        for version in versions
    ]
    if versions:
        text = format_table([("Dataset", "Episodes", "Steps", "Mean return", "Created"), *rows], right=(1, 2, 3))
    else:
        text = "No datasets yet. Add one with `offline-rl datasets import` or `record`."
    print_result(versions, as_json, text)


@app.command()
def show(dataset: DatasetArgument, as_json: JsonFlag = False) -> None:
    """Show a dataset's counts, spaces and warnings."""
    from offline_rl.registry.datasets import open_dataset

    print_dataset(open_dataset(dataset).summary(), as_json)


@app.command()
def check(dataset: DatasetArgument, engine: EngineOption = "auto", as_json: JsonFlag = False) -> None:
    """Look for signs of bad data. These are missed resets, time limits stored as terminals, duplicates,
    constant columns and odd actions.
    """
    from offline_rl.registry.datasets import check_dataset

    warnings = check_dataset(dataset, engine=cast(Any, engine))
    text = "\n".join(f"Warning: {warning}" for warning in warnings) or "The checks found nothing."
    print_result({"dataset": dataset, "warnings": warnings}, as_json, text)


@app.command()
def report(
    dataset: DatasetArgument,
    out: Annotated[str | None, _option("FILE", "By default NAME-report.html, here.")] = None,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Draw a dataset on one HTML page. It shows returns, lengths, ends and coverage."""
    from offline_rl.reports.dataset_report import report_dataset

    page = report_dataset(dataset, out=out, force=force)
    print_result({"report": str(page), "json": str(page.with_suffix(".json"))}, as_json, f"Report: {page}")


@app.command()
def verify(dataset: DatasetArgument, as_json: JsonFlag = False) -> None:
    """Compare a dataset's files with their checksums."""
    from offline_rl.registry.datasets import verify_dataset

    files = verify_dataset(dataset)
    print_result({"dataset": dataset, "files": files}, as_json, f"All {files:,} files match their checksums.")


app.add_typer(dataset_curation.app)
