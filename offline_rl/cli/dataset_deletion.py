"""`offline-rl datasets ...`: deleting and pruning."""

from typing import Annotated

import typer

from offline_rl.cli.output import JsonFlag, print_result

app = typer.Typer()


@app.command()
def delete(
    dataset: Annotated[str, typer.Argument(help="NAME@VERSION, or NAME if it has only one.")],
    all_versions: Annotated[bool, typer.Option("--all", help="Delete every version of NAME.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete a version. Its source files, and versions that were made from it, stay whole."""
    from offline_rl.runs.dataset_deletion import delete_dataset

    deleted = delete_dataset(dataset, all_versions=all_versions)
    print_result({"deleted": deleted}, as_json, f"Deleted {', '.join(deleted)}.")


@app.command()
def prune(
    name: Annotated[str, typer.Argument(help="The dataset's name.")],
    keep: Annotated[int, typer.Option(min=1, help="How many of the newest versions stay.")] = 1,
    force: Annotated[bool, typer.Option("--force", help="Also delete versions that runs or policies need.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would go, and delete nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete a dataset's old versions.

    Those that a run or a promoted policy needs are kept.
    """
    from offline_rl.runs.dataset_deletion import prune_dataset

    pruned = prune_dataset(name, keep=keep, force=force, dry_run=dry_run)
    lines = [f"{'Would delete' if dry_run else 'Deleted'} {', '.join(pruned.deleted) or 'nothing'}."]
    lines += [f"Kept {version}, for {needed_by}." for version, needed_by in pruned.spared.items()]
    print_result(pruned._asdict(), as_json, "\n".join(lines))
