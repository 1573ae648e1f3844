"""Users' own code, named as `module:name` with JSON arguments beside it."""

import importlib
import inspect
import json
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, Self, cast

from pydantic import ValidationError, validate_call

from offline_rl.errors import InputError, suggestion
from offline_rl.restrictions import check_code, is_within
from offline_rl.settings import explain

Arguments = ParamSpec("Arguments")
Spec = dict[str, Any]
"""`{"type": NAME, **arguments}`: all that is needed to make an object again."""

# Lets a class that was defined inside a function or a notebook be found again in the same process.
_named_here: dict[str, Any] = {}


class PermissionNeeded(InputError):
    """A stored file names code that the user has not allowed."""


def reference_to(target: Any) -> str:
    # A class that was sent from another process has lost part of its name.
    known = (reference for reference, own in _named_here.items() if own is target)
    reference = next(known, f"{target.__module__}:{target.__qualname__}")
    _named_here[reference] = target
    return reference


def named_in(document: Any) -> dict[str, Any]:
    """What the references anywhere in a JSON value stand for, if another process might not find it by itself."""
    if isinstance(document, Mapping | list):
        parts = document.values() if isinstance(document, Mapping) else document
        return {reference: target for part in parts for reference, target in named_in(part).items()}
    if isinstance(document, str) and (document in _named_here or document.startswith("__main__:")):
        with suppress(InputError):
            return {document: resolve(document)}
    return {}


def remember(named: Mapping[str, Any]) -> None:
    """Makes objects from another process resolve here as they did there."""
    _named_here.update(named)


def is_known(reference: str) -> bool:
    return reference in _named_here


def search_folder(folder: Path) -> None:
    """Makes the modules in a folder importable, without letting them shadow installed ones."""
    if (entry := str(folder.resolve())) not in sys.path:
        sys.path.append(entry)


def import_module(name: str) -> Any:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is not a module name. Write it as in an import statement, with no path or .py.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Cannot import {name!r}: {error}. Install it, or run from its folder, or add that to PYTHONPATH."
        ) from None


def resolve(reference: str) -> Any:
    """The object that `module:name` names. Call `require_permission` first if it came from a dataset or policy."""
    check_code(reference)
    if reference in _named_here:
        return _named_here[reference]
    module, _, name = reference.partition(":")
    target = import_module(module)
    for part in name.split("."):
        if not hasattr(target, part):
            public = [known for known in dir(target) if not known.startswith("_")]
            raise InputError(f"Module {module!r} has no {name!r}. {suggestion(part, public)}")
        target = getattr(target, part)
    check_code(reference, target)
    return target


def require_permission(reference: str, allow: Collection[str], named_by: str) -> None:
    """Refuses a module that a stored file names unless the user allowed it, or a package that holds it."""
    module, colon, _ = reference.partition(":")
    allowed = [allow] if isinstance(allow, str) else allow
    if colon and not is_within(module, allowed):
        raise PermissionNeeded(
            f"{named_by} names the code {reference!r}, and importing it would run it. "
            f"If you trust it, pass --allow-module {module} (in Python: allow=[{module!r}])."
        )


def find_class(name: Any, base: type, built_in: Mapping[str, type], kind: str) -> Any:
    """The subclass of `base` that a built-in name or a `module:Class` stands for."""
    if not isinstance(name, str) or ":" not in name:
        if isinstance(name, str) and name in built_in:
            return built_in[name]
        hint = f"{suggestion(str(name), built_in)} " if built_in else ""
        raise InputError(f"Unknown {kind} {name!r}. {hint}Name one of your own as module:Class.")
    found = resolve(name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{name!r} is not a subclass of offline_rl.{base.__name__}, as every {kind} must be.")
    return found


class Configured:
    """An object that remembers its constructor's arguments, so that it can be saved as JSON and made again."""

    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance.__dict__["_given"] = (args, kwargs)
        return instance

    @classmethod
    def type_name(cls) -> str:
        return reference_to(cls)

    @classmethod
    def _signature(cls) -> inspect.Signature:
        """The constructor's parameters. A class with no constructor of its own takes none."""
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        inherited = tuple(parameter.kind for parameter in parameters) == variadic
        return inspect.Signature([] if inherited else parameters)

    def arguments(self) -> dict[str, Any]:
        bound = self._signature().bind(*self._given[0], **self._given[1])
        bound.apply_defaults()
        values: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            collects = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            values.update(value if collects else {name: value})
        return values

    def spec(self) -> Spec:
        try:
            arguments = json.loads(json.dumps(self.arguments()))
        except TypeError as error:
            raise InputError(
                f"The arguments of {type(self).__name__} must be JSON values, to be saved: {error}."
            ) from None
        return {"type": self.type_name(), **arguments}


def checked(constructor: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Checks the arguments of a Configured's constructor against their annotations."""
    signature, validated = inspect.signature(constructor), validate_call(constructor)

    @wraps(constructor)
    def construct(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        named = signature.bind(*args, **kwargs).arguments
        try:
            cast(Any, validated)(**named)
        except ValidationError as error:
            raise InputError(f"{named['self'].type_name()}: {explain(error)}") from None

    return construct


def create(spec: Any, base: type[Configured], built_in: Mapping[str, type], kind: str) -> Any:
    """Makes an object from its spec, or from its bare name."""
    if isinstance(spec, str):
        spec = {"type": spec}
    if not isinstance(spec, Mapping) or "type" not in spec:
        raise InputError(f"Expected a {kind}, its name or {{type: NAME, ...}}, got {spec!r}.")
    arguments = {key: value for key, value in spec.items() if key != "type"}
    found = find_class(spec["type"], base, built_in, kind)
    signature = found._signature()
    if not any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        for key in arguments.keys() - signature.parameters.keys():
            raise InputError(f"{spec['type']}: unknown key {key!r}. {suggestion(str(key), signature.parameters)}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"{spec['type']}: {error}.") from None
    try:
        return found(**arguments)
    except ValidationError as error:
        raise InputError(f"{spec['type']}: {explain(error)}") from None
