"""Keeps the server's own paths out of what clients read."""

import re
from typing import Any

from offline_rl import hosting

# A path in single quotes may be a user's text, such as the name of an array.
_ABSOLUTE_PATH = re.compile(r"(?<![\w:/.%'*)\]-])/(?!v1/)(?:[^\s/'\"`]+/)+([^\s/'\"`]+)")


def without_paths(text: str) -> str:
    """Shortens each path to its last part. Those under an allowed root stay, since clients name them themselves."""
    if "/" not in text:
        return text
    for folder in map(str, dict.fromkeys([hosting.storage_folder(), hosting.home_folder()])):
        # These may hold spaces, or be a URI.
        inside = rf"{re.escape(folder)}/(?:service/\w+/[0-9a-f]{{32}}/|runs/|datasets/|policies/)?"
        text = re.sub(inside, "", text).replace(f" in {folder}", "").replace(folder, "the server's folder")
    roots = tuple(f"{root}/" for root in hosting.allowed_roots())
    return _ABSOLUTE_PATH.sub(lambda path: path[0] if text.startswith(roots, path.start()) else path[1], text)


def messages_without_paths(document: Any, is_message: bool = False) -> Any:
    """The same for every error and warning in a JSON document."""
    if isinstance(document, dict):
        return {key: messages_without_paths(value, key in ("error", "warnings")) for key, value in document.items()}
    if isinstance(document, list) and document and isinstance(document[0], str | dict):
        return [messages_without_paths(value, is_message) for value in document]
    return without_paths(document) if is_message and isinstance(document, str) else document
