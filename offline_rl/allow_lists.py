"""Path and import allow-lists for a server process. They are enforced when a file is opened or a module is imported."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from offline_rl.errors import NotAllowed

# An environment variable, so that the restrictions also apply to threads, child processes and a sweep's trials.
_ENVIRONMENT_VARIABLE = "OFFLINE_RL_RESTRICTIONS"
_PLAIN_WORD = re.compile(r"(\w[\w .+-]*)?")


@dataclass(frozen=True)
class Restrictions:
    roots: list[str]
    modules: list[str]

    @classmethod
    def in_force(cls) -> "Restrictions | None":
        text = os.environ.get(_ENVIRONMENT_VARIABLE)
        return cls(**json.loads(text)) if text else None


def is_within(module: str, packages: Iterable[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def restrict(*, roots: Iterable[str] = (), modules: Iterable[str] = ()) -> None:
    """From now on, this process and those that it starts import sources only from `roots`, and code from `modules`.

    A root is a folder, a URI prefix, `d4rl://` or `minari://`. A module is `package.module`, or just `module:name`.
    """
    resolved_roots = [
        root if "://" in root else os.path.realpath(os.path.expanduser(root))  # noqa: PTH111
        for root in map(str, roots)
    ]
    os.environ[_ENVIRONMENT_VARIABLE] = json.dumps({"roots": resolved_roots, "modules": list(modules)})


def check_code(reference: str, resolved: object = None) -> None:
    """Enforces the import allow-list.

    Call it before the import, and again with the `resolved` object: an allowed module also exposes whatever it imported
    itself.
    """
    module, colon, name = reference.partition(":")
    restrictions = Restrictions.in_force()
    if restrictions is None or not colon or reference in restrictions.modules:
        return
    defined_in_allowed_module = resolved is None or (
        callable(resolved) and is_within(str(getattr(resolved, "__module__", "")), restrictions.modules)
    )
    if not (is_within(module, restrictions.modules) and defined_in_allowed_module) or "." in name or "__" in reference:
        raise NotAllowed(f"The code {reference!r} is not on the allow-list that this server was started with.")


def check_environment(name: str | None, arguments: Mapping[str, Any]) -> None:
    """Allows only plain words as string arguments, since some environments take a path or another environment."""
    check_code(name or "")
    if Restrictions.in_force() is not None:
        for text in _strings_in(arguments):
            if not _PLAIN_WORD.fullmatch(text):
                raise NotAllowed(f"On this server an environment's argument must be a plain word, unlike {text!r}.")


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        children = value.values() if isinstance(value, Mapping) else value
        for child in children:
            yield from _strings_in(child)
