"""The interface, as one line per promise. To add new lines to interface.txt: python tests/released/interface.py"""

import inspect
import runpy
import typing
from pathlib import Path

import typer.main
from pydantic import BaseModel

from offline_rl.algorithms.catalogue import ALGORITHMS
from offline_rl.cli.main import app
from offline_rl.connectors.piece import BUILT_IN
from offline_rl_api.app import create_app
from offline_rl_api.settings import ServiceSettings

PINNED = Path(__file__).with_name("interface.txt")
REFERENCE = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "python_reference.py"))


def _arguments(name, own):
    """The line of those that are required changes if one is added."""
    if (taken := REFERENCE["parameters"](own)) is None:
        return
    required = [each.name for each in taken if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"{name} requires ({', '.join(required)})"
    for place, each in enumerate(taken):
        yield f"{name} takes {each.name}" + f" at {place}" * (each.kind == each.POSITIONAL_OR_KEYWORD)


def _python():
    for names in REFERENCE["PUBLIC"].values():
        for name, members in names.items():
            own = REFERENCE["named"](name)
            name = "hosting." * (name in REFERENCE["hosting"].__all__) + name
            yield name
            if inspect.isclass(own) and issubclass(own, Exception):
                yield from (f"{name} is a {base.__name__}" for base in own.__mro__[1:-2])
            yield from _arguments(name, own)
            for member in members.split():
                yield f"{name}.{member}"
                yield from _arguments(f"{name}.{member}", getattr(own, member, None))


def _within(annotation):
    yield annotation
    for part in typing.get_args(annotation):
        yield from _within(part)


def _job_keys(settings, prefix=""):
    for name, field in settings.model_fields.items():
        yield prefix + name
        for part in _within(field.annotation):
            if typing.get_origin(part) is typing.Literal:
                yield from (f"{prefix}{name}: {value}" for value in typing.get_args(part))
            elif inspect.isclass(part) and issubclass(part, BaseModel):
                yield from _job_keys(part, f"{prefix}{name}.")


def _commands(command, name="offline-rl"):
    yield f"{name} requires ({', '.join(own.opts[0] for own in command.params if own.required)})"
    yield from (f"{name} {flag}" for own in command.params for flag in own.opts + own.secondary_opts if flag[0] == "-")
    for word, own in getattr(command, "commands", {}).items():
        yield from _commands(own, f"{name} {word}")


def _routes():
    document = create_app(ServiceSettings.model_construct(token=None, host="localhost")).openapi()

    def fields(schema, prefix=""):
        if (name := schema.get("$ref", "").rpartition("/")[2]) and name != "JobFile":
            schema = document["components"]["schemas"][name]
        for name, own in schema.get("properties", {}).items():
            yield prefix + name
            yield from fields(own, f"{prefix}{name}.")
        for own in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
            yield from fields(own, prefix)

    def body(message):
        return fields(message.get("content", {}).get("application/json", {}).get("schema", {}))

    for path, methods in document["paths"].items():
        for method, own in methods.items():
            route, status = f"{method.upper()} {path}", min(own["responses"])
            yield f"{route} answers {status}"
            yield from (f"{route} takes {each['name']}" for each in own.get("parameters", ()) if each["in"] != "path")
            yield from (f"{route} takes {name}" for name in body(own.get("requestBody", {})))
            yield from (f"{route} gives {name}" for name in body(own["responses"][status]))


def current():
    parts = {
        "python": _python(),
        "job": _job_keys(REFERENCE["named"]("Job")),
        "algorithm": ALGORITHMS,
        "piece": BUILT_IN,
        "command": _commands(typer.main.get_command(app)),
        "route": _routes(),
    }
    return {f"{kind} {line}" for kind, lines in parts.items() for line in lines}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | current())))
