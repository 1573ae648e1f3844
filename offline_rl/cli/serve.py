"""`offline-rl serve`. The service is a package of its own, which the library knows only by name."""

import importlib
from typing import Annotated

import typer


def serve(
    host: Annotated[str, typer.Option(help="Any address but loopback needs OFFLINE_RL_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any that is free.")] = 8000,
    roots: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-root",
            metavar="DIR",
            help="A folder or URI prefix to import from; d4rl://, minari:// or hf:// for their downloads. Repeatable.",
        ),
    ] = None,
    modules: Annotated[
        list[str] | None,
        typer.Option("--allow-module", metavar="MODULE[:NAME]", help="Code that requests may name. Repeatable."),
    ] = None,
    max_running: Annotated[int, typer.Option(min=1, help="How many jobs run at a time.")] = 2,
    max_queued: Annotated[int, typer.Option(min=1, help="How many more may wait.")] = 100,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest request that is no upload.")] = "1MB",
    max_upload: Annotated[str, typer.Option(metavar="SIZE", help="The largest upload.")] = "2GB",
    upload_room: Annotated[str, typer.Option(metavar="SIZE", help="For all uploads not yet imported.")] = "20GB",
    max_expansion: Annotated[
        int, typer.Option(min=200, help="The highest max_expansion that an import may set.")
    ] = 200,
) -> None:
    """Serve the REST API and its pages. They use the registry in the home folder."""
    importlib.import_module("offline_rl_api.server").serve(
        host=host,
        port=port,
        roots=roots or [],
        modules=modules or [],
        max_running=max_running,
        max_queued=max_queued,
        max_body=max_body,
        max_upload=max_upload,
        upload_room=upload_room,
        max_expansion=max_expansion,
    )
