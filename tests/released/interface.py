"""The interface, as one line per promise. To add new lines to interface.txt: python tests/released/interface.py"""

import inspect
import runpy
import typing
from pathlib import Path

import typer.main
from pydantic import BaseModel

from offline_rl.algorithms.catalogue import NAMES
from offline_rl.cli.main import app
from offline_rl.connectors.piece import BUILT_IN
from offline_rl_api.app import create_app
from offline_rl_api.settings import ServiceSettings

PINNED = Path(__file__).with_name("interface.txt")
REFERENCE = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "python_reference.py"))


def _arguments(name, function):
    """The line of those that are required changes if one is added."""
    if (parameters := REFERENCE["parameters"](function)) is None:
        return
    required = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and "VAR" not in parameter.kind.name
    ]
    yield f"{name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at {position}"
        else:
            yield f"{name} takes {parameter.name}"


def _python():
    for names in REFERENCE["PUBLIC"].values():
        for name, members in names.items():
            public = REFERENCE["named"](name)
            if name in REFERENCE["hosting"].__all__:
                name = f"hosting.{name}"
            yield name
            if inspect.isclass(public) and issubclass(public, Exception):
                yield from (f"{name} is a {base.__name__}" for base in public.__mro__[1:-2])
            yield from _arguments(name, public)
            for member in members.split():
                yield f"{name}.{member}"
                yield from _arguments(f"{name}.{member}", getattr(public, member, None))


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
    yield f"{name} requires ({', '.join(option.opts[0] for option in command.params if option.required)})"
    yield from (
        f"{name} {flag}" for option in command.params for flag in option.opts + option.secondary_opts if flag[0] == "-"
    )
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{name} {word}")


def _routes():
    document = create_app(ServiceSettings.model_construct(token=None, host="localhost", modules=[])).openapi()

    def fields(schema, prefix=""):
        if (name := schema.get("$ref", "").rpartition("/")[2]) and name != "JobFile":
            schema = document["components"]["schemas"][name]
        for name, inner in schema.get("properties", {}).items():
            yield prefix + name
            yield from fields(inner, f"{prefix}{name}.")
        for inner in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
            yield from fields(inner, prefix)

    def body(message):
        return fields(message.get("content", {}).get("application/json", {}).get("schema", {}))

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route, status = f"{method.upper()} {path}", min(operation["responses"])
            yield f"{route} answers {status}"
            yield from (
                f"{route} takes {parameter['name']}"
                for parameter in operation.get("parameters", ())
                if parameter["in"] != "path"
            )
            yield from (f"{route} takes {name}" for name in body(operation.get("requestBody", {})))
            yield from (f"{route} gives {name}" for name in body(operation["responses"][status]))


def current():
    parts = {
        "python": _python(),
        "job": _job_keys(REFERENCE["named"]("Job")),
        "algorithm": NAMES,
        "piece": BUILT_IN,
        "command": _commands(typer.main.get_command(app)),
        "route": _routes(),
    }
    return {f"{kind} {line}" for kind, lines in parts.items() for line in lines}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | current())))
