"""The options that cure an error or a warning, as data, and their wording for Python and for the command.

A message names a cure as Python would pass it, between backticks. So the cure outlives whatever happens to the text:
another message quotes it, a worker sends it back, or a manifest stores it.
"""

import ast
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

# What a message quotes is the user's text, and is skipped.
_IN_TEXT = re.compile(r"""(?<![\w`])(?:'[^'\n]*'|"[^"\n]*")(?!\w)|`([a-z_]+=[^`]+)`""")
_NEEDS_NO_QUOTES = re.compile(r"[\w:=,./@+-]*[\w=]", re.ASCII)
_FLAG_NAMES = {"columns": "column", "allow": "allow-module", "env_args": "env-arg", "all_versions": "all"}
_BLANK_ENTRIES = {"columns": "COLUMNS", "env_args": "VALUE"}


@dataclass(frozen=True)
class Cure:
    """Options to pass together."""

    options: dict[str, Any]
    """Each one's suggested value, or `...` where only the user can know it."""

    def __str__(self) -> str:
        arguments = ", ".join(f"{name}={_literal(value)}" for name, value in self.options.items())
        return f"`{arguments}`"

    @property
    def is_complete(self) -> bool:
        """Whether it can be applied as it stands."""
        values = self.options.values()
        return all(... not in (value.values() if isinstance(value, dict) else [value]) for value in values)

    def as_flags(self) -> str:
        return " ".join(flag for name, value in self.options.items() for flag in _flags(name, value))

    def as_json(self) -> dict[str, Any]:
        """The options, with null for a value that is not known."""
        return {
            name: {key: _or_none(entry) for key, entry in value.items()} if isinstance(value, dict) else _or_none(value)
            for name, value in self.options.items()
        }


def cure(**options: Any) -> Cure:
    return Cure(options)


def column_cure(**roles: Any) -> Cure:
    """Gives columns their roles. An empty list leaves a role without any."""
    return cure(columns=roles)


def split_at_cures(text: str) -> list[str | Cure]:
    """A message's prose and its cures, in order."""
    parts: list[str | Cure] = []
    start = 0
    for match in _IN_TEXT.finditer(text):
        if match[1] and (found := _parse(match[1])) is not None:
            parts += [text[start : match.start()], found]
            start = match.end()
    return [*parts, text[start:]]


def cures_in(text: str) -> list[Cure]:
    return [part for part in split_at_cures(text) if isinstance(part, Cure)]


def with_flags(text: str) -> str:
    """The message as the command words it."""
    return "".join(part.as_flags() if isinstance(part, Cure) else part for part in split_at_cures(text))


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(entry)}" for key, entry in value.items()) + "}"
    return "..." if value is ... else repr(value).replace("`", r"\x60")


def _or_none(value: Any) -> Any:
    return None if value is ... else value


def _parse(arguments: str) -> Cure | None:
    try:
        call = ast.parse(f"cure({arguments})", mode="eval").body
        if not isinstance(call, ast.Call):
            return None
        found = Cure({str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords})
        json.dumps(found.as_json(), allow_nan=False, ensure_ascii=False).encode()
        return found
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return None


def _flags(name: str, value: Any) -> Iterator[str]:
    flag = _FLAG_NAMES.get(name, name.replace("_", "-"))
    if value is ... or isinstance(value, bool):
        yield f"--no-{flag}" if value is False else f"--{flag}"
    elif isinstance(value, dict):
        for key, entry in value.items():
            text = _BLANK_ENTRIES.get(name, "VALUE") if entry is ... else _comma_list(entry)
            yield f"--{flag} {_quoted(f'{key}={text}')}"
    else:
        yield f"--{flag} {_quoted(_comma_list(value))}"


def _comma_list(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _quoted(text: str) -> str:
    """Quotes more than a shell needs, so that the sentence's full stop is not taken for part of the value."""
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    return shlex.quote(text) if "'" in text else f"'{text}'"
