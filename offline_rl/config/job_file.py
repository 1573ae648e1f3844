"""Jobs as YAML files, and `KEY=VALUE` settings from the command line."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from offline_rl.code_references import add_import_path
from offline_rl.config.dotted_keys import assign
from offline_rl.config.job import Job
from offline_rl.config.job_yaml import parse_yaml
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath, locate


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses `KEY=VALUE` arguments, reading each value as YAML."""
    values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"Expected KEY=VALUE, got {assignment!r}.")
        values[key.strip()] = parse_yaml(text, f"The value of {key}")
    return values


def load_job(path: AnyPath | str, overrides: Mapping[str, Any] | None = None) -> Job:
    """Reads a job file, then sets the dotted keys in `overrides`. Modules beside the file become importable."""
    path = locate(path)
    try:
        document = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the job file {path}: {error.strerror}.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a job file. It needs at least `dataset: NAME`.")
    if isinstance(path, Path):
        add_import_path(path.parent)
    try:
        return job_from(document, overrides or {})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def job_from(document: Mapping[Any, Any], overrides: Mapping[str, Any]) -> Job:
    """A key without a value has its default. `overrides` has dotted keys."""
    settings = {str(key): value for key, value in document.items() if value is not None}
    if "algorithm" not in settings and any(key.startswith("algorithm.") for key in overrides):
        settings["algorithm"] = {"name": "auto"}
    for key, value in overrides.items():
        assign(settings, key, value)
    return Job(**settings)
