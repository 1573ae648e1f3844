"""`offline-rl datasets ...`"""

from typing import Annotated, Any, cast

import typer

from offline_rl.cli.options import EngineOption, Name
from offline_rl.cli.output import JsonFlag, print_dataset, print_result, table, working
from offline_rl.formatting import number

app = typer.Typer(help="Import and inspect datasets.", no_args_is_help=True)


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(help="An HDF5 file in the layout of D4RL or d3rlpy 1.x.")],
    name: Name,
    format: Annotated[str | None, typer.Option(metavar="d4rl|d3rlpy", help="By default told from the content.")] = None,
    env: Annotated[str | None, typer.Option(metavar="ID", help="The environment that the data came from.")] = None,
    action_space: Annotated[
        str | None, typer.Option(metavar="discrete:N|box:LOW:HIGH", help="By default the environment's, or the data's.")
    ] = None,
    engine: EngineOption = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Store recorded episodes under a name."""
    from offline_rl.registry.datasets import import_dataset

    with working():
        dataset = import_dataset(
            source, name=name, format=format, env=env, action_space=action_space, engine=cast(Any, engine)
        )
    print_dataset(dataset.summary(), as_json)


@app.command("list")
def list_(as_json: JsonFlag = False) -> None:
    """List every version of every dataset."""
    from offline_rl.registry.catalogue import list_datasets

    found = list_datasets()
    rows = [
        (
            f"{own['name']}@{own['version']}",
            f"{own['episodes']:,}",
            f"{own['steps']:,}",
            number(own["mean_return"]),
            own["created"],
        )
        for own in found
    ]
    text = table([("Dataset", "Episodes", "Steps", "Mean return", "Created"), *rows], right=(1, 2, 3))
    print_result(
        found, as_json, text if found else "No datasets yet. Add one with `offline-rl datasets import` or `record`."
    )


@app.command()
def show(
    dataset: Annotated[str, typer.Argument(help="NAME, NAME@VERSION or a version's folder.")], as_json: JsonFlag = False
) -> None:
    """Show a dataset's counts, spaces and warnings."""
    from offline_rl.registry.datasets import open_dataset

    print_dataset(open_dataset(dataset).summary(), as_json)
