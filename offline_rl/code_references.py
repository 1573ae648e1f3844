"""Resolves `module:name` references to users' code, and builds objects from JSON specs."""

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

from offline_rl.allow_lists import check_code, is_within
from offline_rl.cures import cure
from offline_rl.errors import InputError, suggestion
from offline_rl.extras import install_advice
from offline_rl.secret_redaction import HIDDEN
from offline_rl.settings_base import explain

Arguments = ParamSpec("Arguments")
Spec = dict[str, Any]
"""`{"type": NAME, **arguments}`: all that is needed to rebuild an object."""

# Lets a class that was defined inside a function or a notebook be found again in the same process.
_known_objects: dict[str, Any] = {}


class PermissionNeeded(InputError):
    """A stored file names code that the user has not allowed."""


def reference_to(target: Any) -> str:
    # Prefer a known reference: a class that was pickled in another process has lost part of its qualified name.
    known_references = (reference for reference, known_object in _known_objects.items() if known_object is target)
    reference = next(known_references, f"{target.__module__}:{target.__qualname__}")
    _known_objects[reference] = target
    return reference


def referenced_objects(document: Any) -> dict[str, Any]:
    """The objects that a JSON value refers to and that another process might not be able to import, by reference."""
    if isinstance(document, Mapping | list):
        children = document.values() if isinstance(document, Mapping) else document
        return {reference: target for child in children for reference, target in referenced_objects(child).items()}
    if isinstance(document, str) and (document in _known_objects or document.startswith("__main__:")):
        with suppress(InputError):
            return {document: resolve(document)}
    return {}


def register_objects(objects: Mapping[str, Any]) -> None:
    """Registers objects from another process, so that their references resolve in this one too."""
    _known_objects.update(objects)


def is_known(reference: str) -> bool:
    return reference in _known_objects


def add_import_path(folder: Path) -> None:
    """Makes the modules in a folder importable, without letting them shadow installed ones."""
    if (entry := str(folder.resolve())) not in sys.path:
        sys.path.append(entry)


def import_module(name: str) -> Any:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is not a module name. Write it as in an import statement, with no path or .py.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        advice = install_advice(error) or "Install it, or run from its folder, or add that to PYTHONPATH."
        raise InputError(f"Cannot import {name!r}: {error}. {advice}") from None


def resolve(reference: str) -> Any:
    """The object that `module:name` names. Call `require_permission` first if it came from a dataset or policy."""
    check_code(reference)
    if reference in _known_objects:
        return _known_objects[reference]
    module, _, name = reference.partition(":")
    target = import_module(module)
    for part in name.split("."):
        if not hasattr(target, part):
            public_names = [attribute for attribute in dir(target) if not attribute.startswith("_")]
            raise InputError(f"Module {module!r} has no {name!r}. {suggestion(part, public_names)}")
        target = getattr(target, part)
    check_code(reference, target)
    return target


def require_permission(reference: str, allow: Collection[str], named_by: str) -> None:
    """Refuses a reference from a stored file, unless the user allowed its module or a parent package."""
    module, colon, _ = reference.partition(":")
    allowed = [allow] if isinstance(allow, str) else allow
    if colon and not is_within(module, allowed):
        raise PermissionNeeded(
            f"{named_by} names the code {reference!r}, and importing it would run it. "
            f"If you trust it, pass {cure(allow=[module])}."
        )


def find_class(name: Any, base: type, built_in: Mapping[str, type], kind: str) -> Any:
    """The subclass of `base` that a built-in name or a `module:Class` stands for."""
    if not isinstance(name, str) or ":" not in name:
        if isinstance(name, str) and name in built_in:
            return built_in[name]
        hint = f"{suggestion(str(name), built_in)} " if built_in else ""
        raise InputError(f"Unknown {kind} {name!r}. {hint}Name one of your own as module:Class.")
    resolved = resolve(name)
    if not (isinstance(resolved, type) and issubclass(resolved, base)):
        raise InputError(f"{name!r} is not a subclass of offline_rl.{base.__name__}, as every {kind} must be.")
    return resolved


class Configured:
    """An object that records its constructor's arguments, so that it can be saved as JSON and rebuilt."""

    _constructor_arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance.__dict__["_constructor_arguments"] = (args, kwargs)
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
        args, kwargs = self._constructor_arguments
        bound = self._signature().bind(*args, **kwargs)
        bound.apply_defaults()
        values: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_kwargs = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            values.update(value if is_kwargs else {name: value})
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
        # By name, so that an error names its argument.
        arguments = signature.bind(*args, **kwargs).arguments
        instance = arguments.pop("self")
        try:
            cast(Any, validated)(instance, **arguments)
        except ValidationError as error:
            raise InputError(f"{instance.type_name()}: {explain(error)}") from None

    return construct


def create(spec: Any, base: type[Configured], built_in: Mapping[str, type], kind: str) -> Any:
    """Builds an object from its spec, or from its bare name."""
    if isinstance(spec, str):
        spec = {"type": spec}
    if not isinstance(spec, Mapping) or "type" not in spec:
        raise InputError(f"Expected a {kind}, its name or {{type: NAME, ...}}, got {spec!r}.")
    arguments = {key: value for key, value in spec.items() if key != "type"}
    if hidden := [key for key, value in arguments.items() if HIDDEN in repr(value)]:
        raise InputError(f"{spec['type']}: {hidden[0]} is a credential, and was not stored. Give it again in the job.")
    object_class = find_class(spec["type"], base, built_in, kind)
    signature = object_class._signature()
    takes_kwargs = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    unknown_keys = arguments.keys() - signature.parameters.keys()
    if unknown_keys and not takes_kwargs:
        key = next(iter(unknown_keys))
        raise InputError(f"{spec['type']}: unknown key {key!r}. {suggestion(str(key), signature.parameters)}")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"{spec['type']}: {error}.") from None
    try:
        return object_class(**arguments)
    except ValidationError as error:
        raise InputError(f"{spec['type']}: {explain(error)}") from None
