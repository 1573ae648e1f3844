"""The `offline-rl` command."""

import errno
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from offline_rl.cli import datasets
from offline_rl.cli.options import Allow, Callbacks, EngineOption, EnvArgs, MaxSteps, Name
from offline_rl.cli.output import JsonFlag, evaluation_rows, print_dataset, print_result, table, working
from offline_rl.errors import InputError, OfflineRLError, OfflineRLWarning
from offline_rl.formatting import number

app = typer.Typer(
    help="Turn recorded decisions into a policy that people can trust.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(datasets.app, name="datasets")


@app.callback()
def _make_own_modules_importable() -> None:
    # Last, so that a file in the current folder cannot shadow an installed package.
    sys.path.append(str(Path.cwd()))


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where report.html goes.")] = Path("offline-rl-demo"),
    as_json: JsonFlag = False,
) -> None:
    """Record CartPole, train BC, MARWIL and CQL on it, and compare them."""
    print("Recording CartPole episodes of mixed quality, then training three algorithms through Ray.", file=sys.stderr)
    from offline_rl.jobs.demo import demo as run_demo

    with working():
        dataset, runs, page = run_demo(out)
    data, results = dataset.summary(), {run.record.job["algorithm"]["name"]: run.summary() for run in runs}
    rows = [
        ("", "Mean return", "95% interval", "Updates"),
        (f"the data ({dataset.reference})", number(data["mean_return"]), "", ""),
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
    text = f"\n{table(rows, right=(1, 2, 3))}\n\nReport: {page}"
    print_result({"dataset": data, "runs": results, "report": str(page)}, as_json, text)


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
    from offline_rl.jobs.record import record as run_record
    from offline_rl.runs.job_file import parse_assignments, parse_yaml

    with working():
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


@app.command()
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
    """Train a policy on a dataset."""
    from offline_rl.jobs.train import train as run_train
    from offline_rl.runs.job_file import load_job, parse_assignments
    from offline_rl.runs.run import Run
    from offline_rl.storage.paths import locate

    if resume and out is None and Run.is_at(beside := locate(job).parent):
        out = str(beside)
    with working():
        try:
            run = run_train(load_job(job, parse_assignments(settings or ())), out=out, resume=resume, allow=allow or ())
        except KeyboardInterrupt as stop:
            raise OfflineRLError(" ".join(getattr(stop, "__notes__", ["Stopped before training began."]))) from None
    result = run.summary()
    speed = f"{number(result['updates_per_second'])} per second, {result['data_wait_fraction']:.1%} waiting for data"
    rows = [("Updates", f"{result['updates']:,} ({speed})")]
    rows += evaluation_rows(result["evaluation"]) if result["evaluation"] else [("Mean return", "not evaluated")]
    rows += [
        ("In the data", number(run.record.dataset["mean_return"])),
        ("Run", result["run"]),
        ("Report", result["report"]),
    ]
    print_result(result, as_json, table(rows))


@app.command()
def evaluate(
    run: Annotated[str, typer.Argument(help="A run's folder.")],
    env: Annotated[str | None, typer.Option(metavar="ID", help="By default the run's, or its dataset's.")] = None,
    env_args: EnvArgs = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="By default as in the run's job.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Episode i starts from SEED + i. By default as in the job.")
    ] = None,
    max_steps: MaxSteps = None,
    runners: Annotated[int | None, typer.Option(min=0, help="Ray actors that play. By default as in the job.")] = None,
    callbacks: Callbacks = None,
    allow: Allow = None,
    as_json: JsonFlag = False,
) -> None:
    """Try a run's policy in an environment, and add the result to its report."""
    from offline_rl.jobs.evaluate import evaluate as run_evaluate
    from offline_rl.runs.job_file import parse_assignments, parse_yaml
    from offline_rl.storage.paths import locate

    with working():
        evaluation = run_evaluate(
            run,
            env=env,
            env_args=parse_assignments(env_args or ()),
            episodes=episodes,
            seed=seed,
            max_steps=max_steps,
            runners=runners,
            callbacks=[parse_yaml(text, "--callback") for text in callbacks or ()],
            allow=allow or (),
        ).model_dump(mode="json")
    print_result(
        {"run": str(locate(run).resolve()), "evaluation": evaluation}, as_json, table(evaluation_rows(evaluation))
    )


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(help="One run's folder, or several to show side by side.")],
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default report.html in the run's folder, or here.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a self-contained HTML report, with the same numbers as JSON beside it."""
    from offline_rl.reports.report import report as write_report

    page = write_report(*runs, out=out)
    print_result({"report": str(page), "json": str(page.with_suffix(".json"))}, as_json, f"Report: {page}")


def main() -> None:
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *where, **more: (
        f"Warning: {message}\n" if issubclass(category, OfflineRLWarning) else usual(message, category, *where, **more)
    )
    try:
        app()
    except OfflineRLError as error:
        print(f"Error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        print(f"Error: {error.strerror}. Free some room, then try again.", file=sys.stderr)
        sys.exit(1)
