"""Keeps keys and passwords out of files, reports and messages."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "HIDDEN-CREDENTIAL"

_KEYS = "(?:api|access|account|secret|private|auth|license)[_-]?key"
_NAME = rf"(?:[\w-]*(?:{_KEYS}|token|secret|passw(?:or)?d|credentials?|signature)|sig|authorization)"
_URI = re.compile(r"://[^\s'\"]+")
_IN_QUERY = re.compile(rf"([?&]{_NAME}=)[^&]+", re.IGNORECASE)
_BEFORE_HOST = re.compile(r"(://[^/@:\s]*:)(?!\d+/|PASSWORD@)[^/\s]+@")


def hide_in_text(text: str) -> str:
    """The credentials of any URI in it."""
    return _URI.sub(lambda uri: _IN_QUERY.sub(rf"\1{HIDDEN}", _BEFORE_HOST.sub(rf"\1{HIDDEN}@", uri[0])), text)


def hide_arguments(value: Any, name: str = "") -> Any:
    """Text under a name such as `api_key`, at any depth, and the credentials of URIs."""
    if isinstance(value, Mapping):
        return {key: hide_arguments(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [hide_arguments(item, name) for item in value]
    if not isinstance(value, str) or not value:
        return value
    return HIDDEN if re.fullmatch(_NAME, name, re.IGNORECASE) else hide_in_text(value)


def hide_in_document(value: Any) -> Any:
    """For JSON that holds an environment's arguments under `env_args` or `args`, and URIs anywhere."""
    if isinstance(value, Mapping):
        return {
            key: hide_arguments(item) if key in ("env_args", "args") else hide_in_document(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [hide_in_document(item) for item in value]
    return hide_in_text(value) if isinstance(value, str) else value
