"""What a process that serves other people may read and import. It is checked wherever either is done."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from offline_rl.errors import NotAllowed

# In the environment, so that threads, child processes and a sweep's trials are bound by it too.
_VARIABLE = "OFFLINE_RL_RESTRICTIONS"
_PLAIN_WORD = re.compile(r"(\w[\w .+-]*)?")


@dataclass(frozen=True)
class Restrictions:
    roots: list[str]
    modules: list[str]

    @classmethod
    def in_force(cls) -> "Restrictions | None":
        return cls(**json.loads(text)) if (text := os.environ.get(_VARIABLE)) else None


def is_within(module: str, packages: Iterable[str]) -> bool:
    return any(module == own or module.startswith(f"{own}.") for own in packages)


def restrict(*, roots: Iterable[str] = (), modules: Iterable[str] = ()) -> None:
    """From now on, this process and those that it starts import sources only from `roots`, and code from `modules`.

    A root is a folder, a URI prefix, `d4rl://` or `minari://`. A module is `package.module`, or just `module:name`.
    """
    places = [own if "://" in own else os.path.realpath(os.path.expanduser(own)) for own in map(str, roots)]  # noqa: PTH111
    os.environ[_VARIABLE] = json.dumps({"roots": places, "modules": list(modules)})


def check_code(reference: str, found: object = None) -> None:
    """Call it before the import, and again with what was `found`: a module also holds whatever it imported itself."""
    module, colon, name = reference.partition(":")
    if (limits := Restrictions.in_force()) is None or not colon or reference in limits.modules:
        return
    is_own = found is None or (callable(found) and is_within(str(getattr(found, "__module__", "")), limits.modules))
    if not (is_within(module, limits.modules) and is_own) or "." in name or "__" in reference:
        raise NotAllowed(f"The code {reference!r} is not on this server's allow-list (serve --allow-module).")


def check_environment(name: str | None, arguments: Mapping[str, Any]) -> None:
    """Some environments take an argument that names a file, or another environment."""
    check_code(name or "")
    if Restrictions.in_force() is not None:
        for text in _texts(arguments):
            if not _PLAIN_WORD.fullmatch(text):
                raise NotAllowed(f"On this server an environment's argument must be a plain word, unlike {text!r}.")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(part)
