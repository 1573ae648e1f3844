"""What commands print: one JSON document, or text for people."""

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

from offline_rl.formatting import listing, number, sentence

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


@contextmanager
def working() -> Iterator[None]:
    """Whatever users' code and environments print goes to standard error, so that the result stands alone."""
    with redirect_stdout(sys.stderr):
        yield


def print_result(document: Any, as_json: bool, text: str) -> None:
    print(json.dumps(document, indent=1) if as_json else text)


def table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Aligned columns. No cell is ever cut or wrapped, so that paths can be copied."""
    cells = list(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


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


def _span(interval: Mapping[str, Any]) -> str:
    return f"{number(interval['low'])} to {number(interval['high'])}"


def assessment_text(assessment: Mapping[str, Any]) -> str:
    held = "held-out " * assessment["held_out"]
    lines = [f"From {assessment['episodes']:,} {held}episodes of {assessment['dataset']}:"]
    if assessment["left_out"]:
        lines.append(f"{assessment['left_out']:,} more were left out, since the policy was trained on them.")
    for name, fit in assessment["modules"].items():
        lines.append(
            f"{f'{name}: ' * (len(assessment['modules']) > 1)}loss {number(fit['loss'])}, agrees with the log at "
            f"{fit['agreement']:.1%} of the steps, outside its range at {fit['outside_range']:.1%}"
        )
    rows = [(f"Discount {assessment['discount']:g}", "Value", "95% interval", "Effective episodes", "Policy")]
    if logged := assessment["logged"]:
        rows.append(("logged", number(logged["value"]), _span(logged), "", ""))
    remarks: dict[tuple[str, str], list[str]] = {}
    for name, own in assessment["estimates"].items():
        if "unavailable" in own:
            remarks.setdefault(("Unavailable", own["unavailable"]), []).append(name)
            continue
        rows.append((name, number(own["value"]), _span(own), number(own["effective_sample_size"]), own["policy"]))
        for doubt in own["doubts"]:
            remarks.setdefault(("Do not trust", doubt), []).append(name)
    lines += ["", table(rows, right=(1, 2, 3))] if logged else []
    if assessment["behaviour"] == "fitted":
        lines.append("The logged actions' probabilities come from a fitted behaviour model.")
    return "\n".join(lines + [f"{kind}: {', '.join(names)}. {why}" for (kind, why), names in remarks.items()])


def verdict_text(result: Mapping[str, Any]) -> str:
    """What a command prints last. The sentence has the first reason, and any others come before it."""
    if result["verdict"] is None:
        return ""
    return "\n\n" + "\n".join([*result["verdict"]["reasons"][1:], result["verdict_text"]])


def comparison_text(comparison: Mapping[str, Any] | None) -> str:
    if comparison is None or comparison["measure"] is None:
        return ""
    rows = [("", sentence(comparison["title"]), "95% interval", "Seeds", "")]
    for group in comparison["groups"]:
        if score := group["score"]:
            doubt = "do not trust it" * group["doubted"]
            rows.append((group["label"], number(score["value"]), _span(score), str(len(group["seeds"])), doubt))
    if logged := comparison["logged"]:
        rows.append(("the logged policy", number(logged["value"]), _span(logged), "", ""))
    lines = [table(rows, right=(1, 2, 3))]
    if not comparison["same_conditions"]:
        lines.append("They were judged under different conditions, so these scores may not compare.")
    elif comparison["one_seed"]:
        lines.append("With one seed, this ranks policies and not algorithms.")
    return "\n".join(lines) + "\n\n"


def print_dataset(summary: Mapping[str, Any], as_json: bool) -> None:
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
    for agent, own in summary["agents"].items():
        whose = f" of {agent}" * (len(summary["agents"]) > 1)
        rows += [(f"Observations{whose}", own["observation_space"]), (f"Actions{whose}", own["action_space"])]
    for role, columns in (summary.get("roles") or next(iter(summary["agents"].values()))["columns"]).items():
        rows.append((f"Columns of {role}", listing(columns)))
    rows += [("Made from", parent["dataset"]) for parent in summary["origin"].get("parents", ())]
    if summary["environment"]:
        rows.append(("Environment", summary["environment"]["id"]))
    rows += [("Fingerprint", summary["fingerprint"]), ("Path", summary["path"] or "none: nothing was stored")]
    text = table(rows)
    if first := summary.get("rows"):
        cells = [tuple(textwrap.shorten(str(value), 40) for value in row.values()) for row in first]
        text += "\n\n" + table([tuple(first[0]), *cells])
    print_result(summary, as_json, text)
    for warning in summary["warnings"]:
        print(f"Warning: {warning}", file=sys.stderr)
