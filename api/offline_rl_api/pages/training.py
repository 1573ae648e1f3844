"""The form that starts a run."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import yaml
from fastapi import APIRouter, Request
from pydantic_core import to_jsonable_python
from starlette.responses import Response

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.app_state import service_of
from offline_rl_api.jobs.name_resolution import open_registered
from offline_rl_api.jobs.registered_runs import find_run
from offline_rl_api.pages.form_input import FormProblem, FormValues, idempotency_key
from offline_rl_api.pages.rendering import redirect, render_page

router = APIRouter()
_DEFAULT_HOLDOUT = "0.2"
_MIN_EPISODES_FOR_HOLDOUT = 10
_FIELD_SECTIONS = {"seed": "training", "updates": "training", "holdout": "evaluation"}
_LIMIT = "limit-"


@dataclass(frozen=True)
class TrainingForm:
    dataset: str
    values: Mapping[str, str]
    algorithms: Mapping[str, str]
    """What each is for."""
    outcomes: list[str]
    problem: FormProblem | None

    @property
    def marked(self) -> set[str]:
        fields = set() if self.problem is None else self.problem.fields
        return fields | {"settings"} if fields and fields.isdisjoint([*_FIELD_SECTIONS, "name"]) else fields


def training_form(
    dataset: orl.Dataset, values: Mapping[str, str] | None = None, problem: FormProblem | None = None
) -> TrainingForm:
    if values is None:
        has_enough = dataset.manifest.statistics.episodes >= _MIN_EPISODES_FOR_HOLDOUT
        values = {"seed": "0", "holdout": _DEFAULT_HOLDOUT if has_enough else ""}
    values = {"algorithm": "auto", **values}
    algorithms = hosting.suitable_algorithms(dataset)
    algorithms.setdefault(values["algorithm"], "The one that this job named.")
    return TrainingForm(dataset.reference, values, algorithms, list(dataset.outcomes), problem)


@router.post("/runs")
def train(request: Request, values: FormValues) -> Response:
    key = idempotency_key(values)
    dataset = open_registered(values.get("dataset", ""))
    try:
        return redirect(f"/runs/{service_of(request).queue.train(_job_from(values), key).id}")
    except orl.OfflineRLError as error:
        problem = FormProblem.of(error)
        return render_page(request, "train.html", problem.status, form=training_form(dataset, values, problem))


@router.get("/runs/{id}/edit")
def edit(request: Request, id: str) -> Response:
    """The form, filled in with the job of an earlier run."""
    run = find_run(id)
    job = run.own_job()
    problem = FormProblem(job.outcome["error"]) if "error" in job.outcome else None
    dataset = open_registered(job.work["arguments"]["dataset"])
    values = _values_from(job.request)
    if values["name"]:
        # A name that two runs share finds neither.
        stem = re.sub(r"-\d+$", "", values["name"])[:90]
        taken = {entry.name for entry in hosting.run_entries(search=stem)}
        values["name"] = next(name for number in count(2) if (name := f"{stem}-{number}") not in taken)
    return render_page(request, "train.html", form=training_form(dataset, values, problem))


def _job_from(values: Mapping[str, str]) -> dict[str, Any]:
    """The settings that were given as YAML, with the other fields over them."""
    job = _parse_settings(values.get("settings", ""))
    job["dataset"] = values["dataset"]
    if "name" in values:
        job["name"] = values["name"]
    algorithm = values.get("algorithm", "auto")
    job["algorithm"] = _section(job, "algorithm") | {"name": algorithm} if "algorithm" in job else algorithm
    for field, section in _FIELD_SECTIONS.items():
        if field in values and (field, values[field]) != ("holdout", "0"):
            _section(job, section)[field] = _as_number(values[field])
    for field in values:
        if field.startswith(_LIMIT):
            _section(job, "limits")[field.removeprefix(_LIMIT)] = "log"
    return job


def _values_from(request: Mapping[str, Any]) -> dict[str, str]:
    """The inverse of `_job_from`."""
    job = {key: copy.deepcopy(value) for key, value in request.items() if key != "dataset" and value is not None}
    algorithm = job.get("algorithm", "auto")
    values = {"algorithm": job.pop("algorithm", "auto") if isinstance(algorithm, str) else algorithm.pop("name")}
    values["name"] = job.pop("name", "")
    for field, section in _FIELD_SECTIONS.items():
        if isinstance(job.get(section, {}).get(field), str | int | float):
            values[field] = str(job[section].pop(field))
    for outcome, limit in list(job.get("limits", {}).items()):
        if limit == "log":
            values[_LIMIT + outcome] = job["limits"].pop(outcome)
    rest = {key: value for key, value in job.items() if value != {}}
    return values | {"settings": hosting.dump_job(rest) if rest else ""}


def _section(job: dict[str, Any], name: str) -> dict[str, Any]:
    section = job.setdefault(name, {})
    if not isinstance(section, dict):
        raise orl.InputError(f"settings: under {name}, give keys with values. The other fields set the rest.")
    return section


def _as_number(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _parse_settings(text: str) -> dict[str, Any]:
    try:
        settings = hosting.parse_yaml(text, "The YAML") or {}
        # A few aliases can stand for billions of values.
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise orl.InputError("Write each value out, without aliases.")
        if not isinstance(settings, dict):
            raise orl.InputError("Give keys with values, as in a job file.")
        return dict(to_jsonable_python(settings))
    except (ValueError, RecursionError) as error:
        raise orl.InputError(f"settings: {error}") from None
