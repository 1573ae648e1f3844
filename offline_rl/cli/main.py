"""The `offline-rl` command."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from offline_rl.cli import dataset_deletion, datasets, policies, runs, serve
from offline_rl.cli.compare import compare
from offline_rl.cli.evaluate_report_export import evaluate, export, report
from offline_rl.cli.options import Allow, Callbacks, EngineOption, EnvArgs, Force, MaxSteps, Name
from offline_rl.cli.output import (
    JsonFlag,
    format_table,
    print_dataset,
    print_result,
    stdout_to_stderr,
)
from offline_rl.cli.torch_import import importing_torch
from offline_rl.cli.train import train
from offline_rl.cures import with_flags
from offline_rl.errors import InputError, OfflineRLWarning, describe_error
from offline_rl.formatting import number

app = typer.Typer(
    help="Turn recorded decisions into a policy that people can trust.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
datasets.app.add_typer(dataset_deletion.app)
app.add_typer(datasets.app, name="datasets")
app.add_typer(runs.app, name="runs")
app.add_typer(policies.app, name="policies")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"offline-rl {version('offline-rl')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    # Last, so that a file in the current folder cannot shadow an installed package.
    sys.path.append(str(Path.cwd()))


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where report.html goes.")] = Path("offline-rl-demo"),
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare BC, MARWIL and CQL on a recording of CartPole."""
    print("Recording CartPole episodes of mixed quality, then training three algorithms through Ray.", file=sys.stderr)
    with importing_torch():
        from offline_rl.jobs.demo import demo as run_demo

    with stdout_to_stderr():
        dataset, trained, page = run_demo(out, force)
    dataset_summary = dataset.summary()
    results = {run.record.job["algorithm"]["name"]: run.summary() for run in trained}
    rows = [
        ("", "Mean return", "95% interval", "Updates"),
        (f"the data ({dataset.reference})", number(dataset_summary["mean_return"]), "", ""),
    ]
    for name, result in results.items():
        score = result["evaluation"]
        rows.append(
            (
                name,
                number(score["mean_return"]),
                f"{number(score['low'])} to {number(score['high'])}",
                f"{result['updates']:,}",
            )
        )
    text = f"\n{format_table(rows, right=(1, 2, 3))}\n\nReport: {page}"
    print_result({"dataset": dataset_summary, "runs": results, "report": str(page)}, as_json, text)


@app.command()
def record(
    env: Annotated[str, typer.Argument(help="A Gymnasium id, or MODULE:NAME of something that makes an environment.")],
    name: Name,
    episodes: Annotated[int, typer.Option(min=1, help="How many to play.")],
    policy: Annotated[str, typer.Option(metavar="random|RUN|MODULE:FUNCTION", help="Who plays.")] = "random",
    sample: Annotated[bool | None, typer.Option("--sample/--greedy", help="How a trained policy chooses.")] = None,
    env_args: EnvArgs = None,
    seed: Annotated[int, typer.Option(min=0, help="Episode i starts from SEED + i.")] = 0,
    envs: Annotated[int, typer.Option(min=1, help="How many copies of the environment run side by side.")] = 1,
    max_steps: MaxSteps = None,
    callbacks: Callbacks = None,
    engine: EngineOption = "auto",
    allow: Allow = None,
    as_json: JsonFlag = False,
) -> None:
    """Play episodes in an environment and store them as a dataset."""
    from offline_rl.config.job_file import parse_assignments
    from offline_rl.config.job_yaml import parse_yaml
    from offline_rl.jobs.record import record as run_record

    with stdout_to_stderr():
        dataset = run_record(
            env,
            name=name,
            episodes=episodes,
            policy=policy,
            env_args=parse_assignments(env_args or ()),
            seed=seed,
            sample=sample,
            envs=envs,
            max_steps=max_steps,
            callbacks=[parse_yaml(text, "--callback") for text in callbacks or ()],
            engine=cast(Any, engine),
            allow=allow or (),
        )
    print_dataset(dataset.summary(), as_json)


for command in (train, evaluate, compare, report, export, serve.serve):
    app.command()(command)


def main() -> None:
    default_format = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> str:
        if issubclass(category, OfflineRLWarning):
            return f"Warning: {with_flags(str(message))}\n"
        return default_format(message, category, *args, **kwargs)

    warnings.formatwarning = format_warning
    try:
        app()
    except Exception as error:
        if (message := describe_error(error)) is None:
            raise
        print(f"Error: {with_flags(message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | OSError) else 1)
