"""The commands that act on one policy or run: evaluate, report and export."""

from typing import Annotated, Any, cast

import typer

from offline_rl.cli.options import (
    POLICY_HELP,
    Allow,
    Behaviour,
    Callbacks,
    EnvArgs,
    Force,
    FQEUpdates,
    LimitOptions,
    MaxSeconds,
    MaxSteps,
)
from offline_rl.cli.output import (
    JsonFlag,
    assessment_text,
    evaluation_rows,
    format_table,
    print_result,
    stdout_to_stderr,
    verdict_text,
)
from offline_rl.cli.torch_import import importing_torch

Best = Annotated[bool, typer.Option("--best", help="Take the run's best weights, not its final ones.")]


def evaluate(
    run: Annotated[str, typer.Argument(metavar="POLICY", help=POLICY_HELP)],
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
    behaviour: Behaviour = None,
    fqe_updates: FQEUpdates = None,
    max_seconds: MaxSeconds = None,
    limits: LimitOptions = None,
    best: Best = False,
    allow: Allow = None,
    as_json: JsonFlag = False,
) -> None:
    """Judge a policy by rollouts or by logs. For a run, the result is added to its report."""
    with importing_torch():
        from offline_rl.jobs.estimate import estimate
        from offline_rl.jobs.evaluate import evaluate as run_evaluate
    from offline_rl.config.job_file import parse_assignments
    from offline_rl.config.job_yaml import parse_yaml
    from offline_rl.jobs.policy_source import run_named_by
    from offline_rl.runs.verdicts import as_fields

    trained_run = run_named_by(run)
    rollout_flags = (env, env_args, episodes, seed, max_steps, runners, callbacks)
    estimate_flags = (dataset, discount, behaviour, fqe_updates, max_seconds, limits)
    run_rollouts = animate or any(flag is not None for flag in rollout_flags)
    run_estimates = any(flag is not None for flag in estimate_flags)
    if not run_rollouts and not run_estimates:
        run_rollouts = True
        if trained_run is not None and trained_run.record.job["evaluation"]["holdout"] is not None:
            run_rollouts, run_estimates = bool(trained_run.evaluations()), True
    result: dict[str, Any] = {"policy": run, "run": None if trained_run is None else str(trained_run.path)}
    texts = []
    assessment = evaluation = None
    with stdout_to_stderr():
        if run_estimates:
            assessment = estimate(
                trained_run or run,
                dataset,
                discount=discount,
                behaviour=cast(Any, behaviour),
                fqe_updates=fqe_updates,
                max_seconds=max_seconds,
                limits=parse_assignments(limits or ()),
                best=best,
                allow=allow or (),
            )
            assessment_json = assessment.model_dump(mode="json")
            result |= {"estimates": assessment_json["estimates"], "assessment": assessment_json}
            texts.append(assessment_text(assessment_json))
        if run_rollouts:
            evaluation = run_evaluate(
                trained_run or run,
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
            evaluation_json = evaluation.model_dump(mode="json")
            result |= {"evaluation": evaluation_json}
            texts.insert(0, format_table(evaluation_rows(evaluation_json)))
    if trained_run is not None and (evaluation is not None or not limits):
        result |= trained_run.verdict_after(evaluation, assessment, best)
    elif assessment is not None:
        result |= as_fields(assessment.verdict, assessment.terms)
    else:
        result |= {"verdict": None, "verdict_text": None}
    print_result(result, as_json, "\n\n".join(texts) + verdict_text(result))


def report(
    runs: Annotated[list[str], typer.Argument(help="One run, or several to compare.")],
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
    run: Annotated[str, typer.Argument(help="A run's folder, a policy's, or a promoted NAME or NAME@VERSION.")],
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="Where the model goes.")],
    module: Annotated[str | None, typer.Option(metavar="NAME", help="Which one, if the policy has several.")] = None,
    best: Best = False,
    allow: Allow = None,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a policy as ONNX, with its connectors inside."""
    from offline_rl.policy.onnx_export import export_policy
    from offline_rl.runs.catalogue import open_run

    with stdout_to_stderr():
        source = open_run(run).policy_folder(best) if best else run
        exported = export_policy(source, out, module=module, allow=allow or (), force=force)
    rows = [("Model", str(exported.path))]
    for title, tensors in (("Input", exported.inputs), ("Output", exported.outputs)):
        rows += [(title, f"{name}: {description}") for name, description in tensors.items()]
    result = {"path": str(exported.path), "inputs": exported.inputs, "outputs": exported.outputs}
    print_result(result, as_json, format_table(rows))
