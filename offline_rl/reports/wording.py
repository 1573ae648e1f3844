"""Words stored text for a page, which shows no path of the machine and no command-line flag."""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

from markupsafe import Markup

from offline_rl.cures import Cure, split_at_cures

CureWording = Callable[[Cure], Markup]

# A URI without a host, such as file:///data/log.csv, is a path too.
_PATH = re.compile(r"(?:\b\w+://|(?<![\w/.:%~*<)\]-]))(?:/+[^\s/'\"`()]+){2,}/?")
_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z]+)*)")
_CODE = re.compile(r"`([^`]+)`")


def in_python(cure: Cure) -> Markup:
    return Markup("<code>{}</code>").format(str(cure).strip("`"))


def message_html(text: str, word: CureWording) -> Markup:
    parts = split_at_cures(_shorten_paths_in(text))
    return Markup().join(word(part) if isinstance(part, Cure) else _prose_html(part) for part in parts)


def short_paths(value: Any) -> Any:
    """A JSON value in which every absolute path is cut down to its last part."""
    if isinstance(value, Mapping):
        return {key: short_paths(child) for key, child in value.items()}
    if isinstance(value, list):
        return [short_paths(child) for child in value]
    if not isinstance(value, str):
        return value
    return (PurePosixPath(value).name or value) if value.startswith("/") else _shorten_paths_in(value)


def _shorten_paths_in(text: str) -> str:
    return _PATH.sub(lambda path: PurePosixPath(path[0]).name, text)


def _prose_html(text: str) -> Markup:
    # Earlier releases stored their advice as flags.
    text = _FLAG.sub(lambda flag: f"`{flag[1].replace('-', '_')}`", text)
    pieces = enumerate(_CODE.split(text))
    return Markup().join(Markup("<code>{}</code>").format(piece) if index % 2 else piece for index, piece in pieces)
