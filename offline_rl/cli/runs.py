"""The commands that judge a run, and take its policy out."""

from typing import Annotated, Any, cast

import typer

from offline_rl.cli.options import Allow, Callbacks, EnvArgs, Force, MaxSteps
from offline_rl.cli.output import JsonFlag, assessment_text, evaluation_rows, print_result, table, verdict_text, working
from offline_rl.cli.torch_import import importing_torch

RunArgument = Annotated[str, typer.Argument(help="A run's folder.")]
Best = Annotated[bool, typer.Option("--best", help="Take the run's best weights, not its final ones.")]


def evaluate(
    run: RunArgument,
    env: Annotated[str | None, typer.Option(metavar="ID", help="By default the run's, or its dataset's.")] = None,
    env_args: EnvArgs = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="By default as in the run's job.")] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Episode i starts from SEED + i. By default as in the job.")
    ] = None,
    max_steps: MaxSteps = None,
    runners: Annotated[int | None, typer.Option(min=0, help="Ray actors that play. By default as in the job.")] = None,
    callbacks: Callbacks = None,
    animate: Annotated[bool, typer.Option("--animate", help="Put the first episode in the report.")] = False,
    dataset: Annotated[str | None, typer.Option(help="Logged episodes from which to estimate its value.")] = None,
    discount: Annotated[float | None, typer.Option(help="Of the estimates. By default as in the job.")] = None,
    behaviour: Annotated[
        str | None, typer.Option(metavar="logged|fitted", help="Where the logged actions' probabilities come from.")
    ] = None,
    fqe_updates: Annotated[int | None, typer.Option(min=1, help="For fitting Q.")] = None,
    max_seconds: Annotated[float | None, typer.Option(help="For the estimates. By default as in the job.")] = None,
    best: Best = False,
    allow: Allow = None,
    as_json: JsonFlag = False,
) -> None:
    """Judge a policy by rollouts or by logs. The result is added to its run's report."""
    with importing_torch():
        from offline_rl.jobs.estimate import estimate
        from offline_rl.jobs.evaluate import evaluate as run_evaluate
    from offline_rl.config.job_file import parse_assignments, parse_yaml
    from offline_rl.runs.run import Run

    opened, texts = Run(run), []
    stored = opened.record.job["evaluation"]
    result: dict[str, Any] = {"run": str(opened.path)}
    plays = animate or any(own is not None for own in (env, env_args, episodes, seed, max_steps, runners, callbacks))
    estimates = any(given is not None for given in (dataset, discount, behaviour, fqe_updates, max_seconds))
    if not plays and not estimates:
        plays, estimates = stored["holdout"] is None or bool(opened.evaluations()), stored["holdout"] is not None
    assessed = evaluated = None
    with working():
        if estimates:
            assessed = estimate(
                opened,
                dataset,
                discount=discount,
                behaviour=cast(Any, behaviour),
                fqe_updates=fqe_updates,
                max_seconds=max_seconds,
                best=best,
                allow=allow or (),
            )
            assessment = assessed.model_dump(mode="json")
            result |= {"estimates": assessment["estimates"], "assessment": assessment}
            texts.append(assessment_text(assessment))
        if plays:
            evaluated = run_evaluate(
                opened,
                env=env,
                env_args=parse_assignments(env_args or ()),
                episodes=episodes,
                seed=seed,
                max_steps=max_steps,
                runners=runners,
                callbacks=[parse_yaml(text, "--callback") for text in callbacks or ()],
                animate=animate,
                best=best,
                allow=allow or (),
            )
            evaluation = evaluated.model_dump(mode="json")
            result |= {"evaluation": evaluation}
            texts.insert(0, table(evaluation_rows(evaluation)))
    result |= opened.verdict_by(evaluated, assessed)
    print_result(result, as_json, "\n\n".join(texts) + verdict_text(result))


def report(
    runs: Annotated[list[str], typer.Argument(help="One run's folder, or several to compare.")],
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default report.html in the run's folder, or here.")
    ] = None,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Write an HTML report on one run or several. The same numbers go beside it as JSON."""
    from offline_rl.reports.run_report import report as write_report

    page = write_report(*runs, out=out, force=force)
    print_result({"report": str(page), "json": str(page.with_suffix(".json"))}, as_json, f"Report: {page}")


def export(
    run: RunArgument,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="Where the model goes.")],
    module: Annotated[str | None, typer.Option(metavar="NAME", help="Which one, if the policy has several.")] = None,
    best: Best = False,
    allow: Allow = None,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a policy as ONNX, with its connectors inside."""
    from offline_rl.policy.onnx_export import export_policy
    from offline_rl.runs.run import Run

    with working():
        written = export_policy(
            Run(run).policy_folder(best) if best else run, out, module=module, allow=allow or (), force=force
        )
    rows = [("Model", str(written.path))]
    for title, described in (("Input", written.inputs), ("Output", written.outputs)):
        rows += [(title, f"{name}: {kind}") for name, kind in described.items()]
    result = {"path": str(written.path), "inputs": written.inputs, "outputs": written.outputs}
    print_result(result, as_json, table(rows))
