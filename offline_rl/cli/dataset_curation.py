"""`offline-rl datasets ...`: making versions from others, and exporting."""

from typing import Annotated, Any, cast

import typer

from offline_rl.cli.options import DatasetArgument, EngineOption, Name
from offline_rl.cli.output import JsonFlag, format_table, print_dataset, print_result, stdout_to_stderr
from offline_rl.formatting import number

app = typer.Typer()

Ids = Annotated[list[str] | None, typer.Option(metavar="ID,ID", help="Episodes' ids. Repeatable.")]
Time = Annotated[
    str | None,
    typer.Option(
        metavar="TIME", help="Of the episode's start, as in 2024-05-31T14:30; by default in the dataset's time zone."
    ),
]


def _split_at_commas(arguments: list[str] | None) -> list[str] | None:
    if not arguments:
        return None
    return [name.strip() for text in arguments for name in text.split(",")]


@app.command("filter")
def filter_(
    dataset: DatasetArgument,
    name: Annotated[str | None, typer.Option(help="By default the result is the dataset's next version.")] = None,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    ids: Ids = None,
    exclude_ids: Ids = None,
    since: Time = None,
    until: Time = None,
    success: Annotated[
        bool | None, typer.Option(help="Keep those that are marked as successes, or the others.")
    ] = None,
    unique: Annotated[bool, typer.Option("--unique", help="Leave out exact repeats.")] = False,
    top: Annotated[
        float | None, typer.Option(metavar="FRACTION", help="Keep the best of what is left, by return.")
    ] = None,
    engine: EngineOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Keep the episodes that meet every condition."""
    from offline_rl.registry.curation import filter_dataset

    filtered = filter_dataset(
        dataset,
        name=name,
        min_return=min_return,
        max_return=max_return,
        min_length=min_length,
        max_length=max_length,
        ids=_split_at_commas(ids),
        exclude_ids=_split_at_commas(exclude_ids),
        since=since,
        until=until,
        success=success,
        unique=unique,
        top=top,
        engine=cast(Any, engine),
    )
    print_dataset(filtered.summary(), as_json)


@app.command()
def split(
    dataset: DatasetArgument,
    fraction: Annotated[float | None, typer.Option(help="The share of the episodes that the second part gets.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Decides which. By default 0.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="The second part gets those that start then or later.")
    ] = None,
    names: Annotated[list[str] | None, typer.Option(metavar="A,B", help="By default NAME-train,NAME-test.")] = None,
    engine: EngineOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Split a dataset in two by episode, at random or at a time."""
    from offline_rl.registry.curation import split_dataset

    parts = split_dataset(
        dataset, fraction=fraction, seed=seed, at=at, names=_split_at_commas(names), engine=cast(Any, engine)
    )
    summaries = [part.summary() for part in parts]
    rows = [
        (f"{summary['name']}@{summary['version']}", f"{summary['episodes']:,}", number(summary["mean_return"]))
        for summary in summaries
    ]
    print_result(summaries, as_json, format_table([("Dataset", "Episodes", "Mean return"), *rows], right=(1, 2)))


@app.command()
def merge(
    datasets: Annotated[list[str], typer.Argument(help="Two or more.")],
    name: Name,
    engine: EngineOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Join the episodes of several datasets."""
    from offline_rl.registry.curation import merge_datasets

    print_dataset(merge_datasets(*datasets, name=name, engine=cast(Any, engine)).summary(), as_json)


@app.command()
def export(
    dataset: DatasetArgument,
    out: Annotated[str, typer.Option(metavar="FILE.hdf5|FOLDER|minari://ID", help="It must not exist yet.")],
    format: Annotated[
        str | None, typer.Option(metavar="minari|d4rl|lerobot", help="By default d4rl for HDF5, else minari.")
    ] = None,
    fps: Annotated[int | None, typer.Option(help="LeRobot's frame rate. By default the source's, or 30.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a dataset as Minari's, D4RL's or LeRobot's."""
    from offline_rl.registry.exporting import export_dataset

    with stdout_to_stderr():
        path = export_dataset(dataset, out, format=cast(Any, format), fps=fps)
    print_result({"path": str(path)}, as_json, f"Exported to {path}")
