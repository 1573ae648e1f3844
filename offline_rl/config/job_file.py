"""Jobs as YAML files, and `KEY=VALUE` settings from the command line."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from offline_rl.code_references import add_import_path
from offline_rl.config.dotted_keys import assign
from offline_rl.config.job import Job
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath, locate


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does, and refuses a key given twice instead of keeping the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]*\d[eE][-+]?\d+$"), "-+.0123456789")
# A date stays text: settings and arguments are JSON values.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{source}{line}: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source} is not YAML in UTF-8: {error}") from None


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


def dump_job(document: Mapping[str, Any]) -> str:
    return yaml.dump(
        dict(document), Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110
    )
