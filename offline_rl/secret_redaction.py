"""Keeps keys and passwords out of files, reports and messages."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "HIDDEN-CREDENTIAL"

_KEY_NAME = "(?:api|access|account|secret|private|auth|license)[_-]?key"
_SECRET_NAME = rf"(?:[\w-]*(?:{_KEY_NAME}|token|secret|passw(?:or)?d|credentials?|signature)|sig|authorization)"
_URI = re.compile(r"://[^\s'\"]+")
_QUERY_SECRET = re.compile(rf"([?&]{_SECRET_NAME}=)[^&]+", re.IGNORECASE)
_URI_PASSWORD = re.compile(r"(://[^/@:\s]*:)(?!\d+/|PASSWORD@)[^/\s]+@")


def hide_in_text(text: str) -> str:
    """Redacts the credentials of every URI in the text."""
    return _URI.sub(_hide_in_uri, text)


def _hide_in_uri(uri: re.Match[str]) -> str:
    without_password = _URI_PASSWORD.sub(rf"\1{HIDDEN}@", uri[0])
    return _QUERY_SECRET.sub(rf"\1{HIDDEN}", without_password)


def hide_arguments(value: Any, name: str = "") -> Any:
    """Redacts strings under a key such as `api_key`, at any depth, and the credentials of URIs."""
    if isinstance(value, Mapping):
        return {key: hide_arguments(child, str(key)) for key, child in value.items()}
    if isinstance(value, list):
        return [hide_arguments(child, name) for child in value]
    if not isinstance(value, str) or not value:
        return value
    return HIDDEN if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) else hide_in_text(value)


def hide_in_document(value: Any) -> Any:
    """Redacts a JSON document: secrets among the arguments of environments and callbacks, and URIs anywhere."""
    if isinstance(value, Mapping):
        return {
            key: hide_arguments(child) if key in ("env_args", "args", "callbacks") else hide_in_document(child)
            for key, child in value.items()
        }
    if isinstance(value, list):
        return [hide_in_document(child) for child in value]
    return hide_in_text(value) if isinstance(value, str) else value
