"""What commands print: one JSON document, or text for people."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

from offline_rl.cures import with_flags
from offline_rl.formatting import listing, number, sentence

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what users' code and environments print out of standard output, which holds only the result."""
    with redirect_stdout(sys.stderr):
        yield


def print_result(document: Any, as_json: bool, text: str) -> None:
    print(json.dumps(document, indent=1) if as_json else with_flags(text))


def format_table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Aligns columns, to the right for the indices in `right`. No cell is cut or wrapped, so paths can be copied."""
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [
            cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def score_text(score: Mapping[str, Any]) -> str:
    interval = f"95% interval {number(score['low'])} to {number(score['high'])}"
    return f"{number(score['mean_return'])} ({interval}, {score['episodes']} episodes)"


def evaluation_rows(evaluation: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("Mean return", f"{score_text(evaluation)} in {evaluation['env']}")]
    if len(evaluation["modules"]) > 1:
        rows += [(f"  {name}", score_text(score)) for name, score in evaluation["modules"].items()]
    return rows + [
        (f"  {tag} = {score['value']}", score_text(score))
        for tag, scores in evaluation["tags"].items()
        for score in scores
    ]


def _interval_text(interval: Mapping[str, Any]) -> str:
    return f"{number(interval['low'])} to {number(interval['high'])}"


def estimate_text(interval: Mapping[str, Any] | None) -> str:
    return "unknown" if interval is None else f"{number(interval['value'])} ({_interval_text(interval)})"


def measure_text(assessment: Mapping[str, Any]) -> str:
    return "per episode" if assessment["terms"]["measure"] == "return" else "per step"


def limit_text(outcome: Mapping[str, Any]) -> str:
    limit = outcome["limit"]
    return "" if limit is None else f"{limit if limit == 'log' else number(limit)}: {outcome['status']}"


def _outcomes_text(assessment: Mapping[str, Any]) -> str:
    rows: list[Sequence[str]] = [(f"Outcome {measure_text(assessment)}", "Log", "Policy", "Change", "Limit")]
    doubts = []
    for name, outcome in assessment["outcomes"].items():
        rows.append(
            (name, *(estimate_text(outcome[key]) for key in ("logged", "policy", "change")), limit_text(outcome))
        )
        doubts += [f"Do not trust: {name}. {doubt}" for doubt in outcome["doubts"]]
    return "\n".join([format_table(rows, right=(1, 2, 3)), *doubts])


def assessment_text(assessment: Mapping[str, Any]) -> str:
    held_out = "held-out " if assessment["held_out"] else ""
    lines = [f"From {assessment['episodes']:,} {held_out}episodes of {assessment['dataset']}:"]
    if assessment["left_out"]:
        lines.append(f"{assessment['left_out']:,} more were left out, since the policy was trained on them.")
    for name, fit in assessment["modules"].items():
        prefix = f"{name}: " if len(assessment["modules"]) > 1 else ""
        loss = "" if fit["loss"] is None else f"loss {number(fit['loss'])}, "
        lines.append(
            f"{prefix}{loss}agrees with the log at "
            f"{fit['agreement']:.1%} of the steps, outside its range at {fit['outside_range']:.1%}"
        )
    rows = [(f"Discount {assessment['discount']:g}", "Value", "95% interval", "Effective episodes", "Policy")]
    if logged := assessment["logged"]:
        rows.append(("logged", number(logged["value"]), _interval_text(logged), "", ""))
    remarks: dict[tuple[str, str], list[str]] = {}
    for name, estimate in assessment["estimates"].items():
        if "unavailable" in estimate:
            remarks.setdefault(("Unavailable", estimate["unavailable"]), []).append(name)
            continue
        rows.append(
            (
                name,
                number(estimate["value"]),
                _interval_text(estimate),
                number(estimate["effective_sample_size"]),
                estimate["policy"],
            )
        )
        for doubt in estimate["doubts"]:
            remarks.setdefault(("Do not trust", doubt), []).append(name)
    if logged:
        lines += ["", format_table(rows, right=(1, 2, 3))]
    if assessment["behaviour"] == "fitted":
        lines.append("The logged actions' probabilities come from a fitted behaviour model.")
    lines += [f"{kind}: {', '.join(names)}. {reason}" for (kind, reason), names in remarks.items()]
    if assessment["outcomes"]:
        lines += ["", _outcomes_text(assessment)]
    return "\n".join(lines)


def verdict_text(result: Mapping[str, Any]) -> str:
    """The verdict's sentence, which includes its first reason, after any other reasons. Commands print it last."""
    if result["verdict"] is None:
        return ""
    return "\n\n" + "\n".join([*result["verdict"]["reasons"][1:], result["verdict_text"]])


def comparison_text(comparison: Mapping[str, Any] | None) -> str:
    if comparison is None or comparison["measure"] is None:
        return ""
    rows = [("", sentence(comparison["title"]), "95% interval", "Seeds", "")]
    for group in comparison["groups"]:
        if score := group["score"]:
            doubt = "do not trust it" if group["doubted"] else ""
            rows.append(
                (group["label"], number(score["value"]), _interval_text(score), str(len(group["seeds"])), doubt)
            )
    if logged := comparison["logged"]:
        rows.append(("the logged policy", number(logged["value"]), _interval_text(logged), "", ""))
    lines = [format_table(rows, right=(1, 2, 3))]
    if not comparison["same_conditions"]:
        lines.append("They were judged under different conditions, so these scores may not compare.")
    elif comparison["one_seed"]:
        lines.append("With one seed, this ranks policies and not algorithms.")
    return "\n".join(lines) + "\n\n"


def print_dataset(summary: Mapping[str, Any], as_json: bool) -> None:
    from offline_rl.storage.manifest import recorded_roles

    returns = summary["returns"]
    rows = [
        ("Dataset", f"{summary['name']}@{summary['version']}" if summary["name"] else "not registered"),
        ("Episodes", f"{summary['episodes']:,}"),
        ("Steps", f"{summary['steps']:,}"),
        (
            "Mean return",
            f"{returns['mean']:,.4f} (from {number(returns['min'])} to {number(returns['max'])})"
            if returns
            else "no rewards",
        ),
        ("Ends", ", ".join(f"{count:,} {end}" for end, count in summary["ends"].items() if count)),
    ]
    if left_out := summary["steps_without_successor"]:
        rows.append(
            ("No successor", f"{left_out:,} last steps have no next observation; bootstrapped targets omit them")
        )
    for agent, spaces in summary["agents"].items():
        suffix = f" of {agent}" if len(summary["agents"]) > 1 else ""
        rows += [(f"Observations{suffix}", spaces["observation_space"]), (f"Actions{suffix}", spaces["action_space"])]
    roles = (
        summary.get("roles") or recorded_roles(summary["origin"]) or next(iter(summary["agents"].values()))["columns"]
    )
    if summary["outcomes"]:
        roles = roles | {"outcome": list(summary["outcomes"])}
    for role, columns in roles.items():
        rows.append((f"Columns of {role}", listing(columns)))
    rows += [("Made from", parent["dataset"]) for parent in summary["origin"].get("parents", ())]
    if summary["environment"]:
        rows.append(("Environment", summary["environment"]["id"]))
    rows += [("Fingerprint", summary["fingerprint"]), ("Path", summary["path"] or "none: nothing was stored")]
    text = format_table(rows)
    if preview_rows := summary.get("rows"):
        cells = [tuple(textwrap.shorten(str(value), 40) for value in row.values()) for row in preview_rows]
        text += "\n\n" + format_table([tuple(preview_rows[0]), *cells])
    print_result(summary, as_json, text)
    for warning in summary["warnings"]:
        print(f"Warning: {with_flags(warning)}", file=sys.stderr)
