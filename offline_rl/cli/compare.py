"""`offline-rl compare`: whether one policy is better than another, with an exit status for scripts."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, cast

import typer

from offline_rl.cli.options import POLICY_HELP, Allow, Behaviour, FQEUpdates, LimitOptions, MaxSeconds
from offline_rl.cli.output import (
    JsonFlag,
    estimate_text,
    format_table,
    limit_text,
    measure_text,
    print_result,
    stdout_to_stderr,
    verdict_text,
)
from offline_rl.cli.torch_import import importing_torch
from offline_rl.errors import InputError

_NOT_MET_STATUS = 3


def compare(
    new: Annotated[str, typer.Argument(help=POLICY_HELP)],
    old: Annotated[str, typer.Argument(help="The policy to beat, named likewise.")],
    dataset: Annotated[str, typer.Option(help="The logged episodes by which both are judged.")],
    require: Annotated[
        str | None, typer.Option(metavar="better|not-worse", help="Exit with status 3 unless this is shown.")
    ] = None,
    limits: LimitOptions = None,
    behaviour: Behaviour = None,
    fqe_updates: FQEUpdates = None,
    max_seconds: MaxSeconds = None,
    allow: Allow = None,
    as_json: JsonFlag = False,
) -> None:
    """Judge whether NEW is better than OLD, by logged episodes."""
    if require not in (None, "better", "not-worse"):
        raise InputError(f"--require is better or not-worse, unlike {require!r}.")
    with importing_torch():
        from offline_rl.jobs.compare import compare as run_compare
    from offline_rl.config.job_file import parse_assignments

    with stdout_to_stderr():
        comparison = run_compare(
            new,
            old,
            dataset,
            behaviour=cast(Any, behaviour),
            fqe_updates=fqe_updates,
            max_seconds=max_seconds,
            limits=parse_assignments(limits or ()),
            allow=allow or (),
        )
    met = None if require is None else comparison.meets(cast(Any, require))
    result = comparison.model_dump(mode="json") | {"require": require, "met": met}
    print_result(result, as_json, _comparison_text(result) + verdict_text(result))
    if met is False:
        print(f"The requirement {require} is not met.", file=sys.stderr)
        raise typer.Exit(_NOT_MET_STATUS)


def _comparison_text(comparison: Mapping[str, Any]) -> str:
    new, old = comparison["new"], comparison["old"]
    lines = [f"From {new['episodes']:,} episodes of {new['dataset']}:"]
    if new["left_out"]:
        lines.append(f"{new['left_out']:,} more were left out, since one of the policies was trained on them.")
    if comparison["verdict"] is None:
        return "\n".join([*lines, "The data has no rewards, so there is nothing to compare them by."])
    gains = [estimate_text(side["verdict"]["gain"]) for side in (new, old, comparison)]
    rows = [(measure_text(new).capitalize(), "New", "Old", "New minus old", ""), ("gain over the log", *gains, "")]
    for name, difference in comparison["outcomes"].items():
        outcomes = [side["outcomes"][name] for side in (new, old)]
        levels = [estimate_text(None if outcome["doubts"] else outcome["policy"]) for outcome in outcomes]
        limit = limit_text(outcomes[0])
        rows.append((name, *levels, estimate_text(difference), limit and f"limit {limit}"))
    return "\n".join([*lines, "", format_table(rows, right=(1, 2, 3))])
