"""Declares what is public in Python, and writes python.md from that: python docs/python_reference.py"""

import inspect
import re
from pathlib import Path

import offline_rl as orl
from offline_rl import hosting
from offline_rl.settings_base import Settings

PAGE = Path(__file__).with_name("python.md")
_PIECE = "look_back reads fit build forward"

# By heading: each name, with its public members.
PUBLIC = {
    "Datasets": {
        **dict.fromkeys(["import_dataset", "record", "create_dataset", "open_dataset", "list_datasets"], ""),
        **dict.fromkeys(["check_dataset", "verify_dataset", "report_dataset", "filter_dataset", "split_dataset"], ""),
        **dict.fromkeys(["merge_datasets", "export_dataset", "delete_dataset", "preview_import"], ""),
        "Dataset": "name version path reference fingerprint spaces summary index returns episodes rows files "
        "to_pandas to_ray",
        "DatasetWriter": "add close discard dataset",
        "RecordEpisodes": "dataset",
        "Episode": "total_reward",
        "MultiAgentEpisode": "total_reward",
        "AgentSpaces": "",
        "Decision": "",
    },
    "Training": {
        "Job": "trials",
        **dict.fromkeys(["load_job", "train", "sweep"], ""),
        **dict.fromkeys(["Auto", "BC", "MARWIL", "CQL", "IQL", "TD3BC", "ReBRAC", "RewardModel"], ""),
        "Run": "path is_at summary verdict_by metrics evaluation evaluations assessment assessments",
        "Sweep": "path runs skipped failed summary",
        "OfflineData": "batches connectors",
        "Sequences": "",
    },
    "Judging and deploying": {
        **dict.fromkeys(["evaluate", "estimate", "compare", "report", "load_policy", "export_policy"], ""),
        "Policy": "act act_batch act_detailed updates provenance",
        "DetailedActions": "actions probabilities outside states",
        **dict.fromkeys(["promote", "rollback", "find_policy", "list_policies"], ""),
        "PromotedPolicy": "name version path provenance rolled_back summary",
        "Evaluation": "mean_return low high episodes returns mean_length updates env modules tags metrics",
        "Assessment": "verdict estimates outcomes logged modules dataset episodes left_out discount updates",
        "Comparison": "verdict verdict_text outcomes new old meets",
        "Verdict": "decision against measure gain reasons",
        "OutcomeEstimate": "logged policy change doubts limit status",
        "Estimate": "value low high gain doubts effective_sample_size policy",
        "EnvRunner": "evaluate",
        "Callback": " ".join(name for name in vars(orl.Callback) if name.startswith("on_")),
        "Context": "updates last_evaluation env env_index episode metrics checkpoint log",
    },
    "Connectors": {
        "Connectors": "env_to_module module_to_env learner",
        "Pipeline": "append prepend insert_before insert_after remove",
        **dict.fromkeys(["FrameStacking", "PreviousActionsAndRewards", "InfoToObservation", "MeanStdFilter"], ""),
        **dict.fromkeys(
            ["FlattenObservations", "RewardScaling", "RewardClipping", "OutcomePenalty", "Returns", "NStep"], ""
        ),
        **dict.fromkeys(["ChooseAction", "UnsquashActions", "ClipActions"], ""),
        "InputPiece": _PIECE,
        "TargetPiece": f"{_PIECE} look_ahead",
        "ActionPiece": "fit build forward inverse",
        "Setup": "observation_space action_space agents discount",
        "Window": "view change agents",
    },
    "Your own algorithm": {
        "Algorithm": "needs for_actions build",
        "Objective": "policy losses target_of set_learning_rate phase",
        "Networks": "actions policy deterministic_policy value critics",
        "Step": "update normal uniform mean log",
        "RewardScale": "target value",
        "Loss": "",
        "History": "values mask at",
        "frozen": "",
    },
    "Errors": dict.fromkeys(
        ["OfflineRLError", "InputError", "NotFound", "NotAllowed", "InUse", "TrainingDiverged", "OfflineRLWarning"], ""
    ),
    "For servers: `from offline_rl import hosting`": dict.fromkeys(hosting.__all__, "") | {"Tables": "reading writing"},
}
GIVEN_OUT = {
    "Dataset",
    "Sweep",
    "Policy",
    "Evaluation",
    "Assessment",
    "Verdict",
    "Estimate",
    "Context",
    "Setup",
    "Window",
}
GIVEN_OUT |= {"Networks", "Step", "History", "DetailedActions", "PromotedPolicy", "Comparison", "OutcomeEstimate"}
"""The library makes these, so their constructors are not public."""
_INTERNAL_ARGUMENTS = {"self", "args", "kwargs"}


def named(name):
    return getattr(hosting if name in hosting.__all__ else orl, name)


def parameters(public):
    """None for what users do not call."""
    if (
        not callable(public)
        or public.__name__ in GIVEN_OUT
        or (inspect.isclass(public) and issubclass(public, Exception))
    ):
        return None
    return [
        parameter
        for parameter in inspect.signature(public).parameters.values()
        if parameter.name not in _INTERNAL_ARGUMENTS
    ]


def _call(name, public):
    if (arguments := parameters(public)) is None:
        return f"`{name}`"
    if inspect.isclass(public) and issubclass(public, Settings):
        return f"`{name}(**settings)`"
    plain = [parameter.replace(annotation=parameter.empty) for parameter in arguments]
    return f"`{name}{inspect.Signature(plain)}`".replace("<factory>", "...")


def _row(name, members):
    public = named(name)
    summary = " ".join(re.split(r"(?<=[^A-Z]\.)\s", public.__doc__)[0].split()).replace("|", r"\|")
    listed = ", ".join(_call(member, getattr(public, member, None)) for member in members.split())
    return f"| {_call(name, public)} | {summary}{f' Has {listed}.' if listed else ''} |"


def page():
    lines = [PAGE.read_text().partition("\n## ")[0].strip()]
    for heading, names in PUBLIC.items():
        lines += ["", f"## {heading}", "", "| Name | What it is |", "|---|---|"]
        lines += [_row(name, members) for name, members in names.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
