"""Keeps the server's own paths, and the command's flags, out of what clients read."""

import re
from typing import Any

from offline_rl import hosting

# A path in single quotes may be a user's text, such as the name of an array.
_ABSOLUTE_PATH = re.compile(r"(?<![\w:/.%'*)\]-])/(?!v1/)(?:[^\s/'\"`]+/)+([^\s/'\"`]+)")
_FLAG = re.compile(r"(?<=[ (])--([a-z]+(?:-[a-z]+)*)")


def for_clients(text: str) -> str:
    """Shortens each path to its last part. Those under an allowed root stay, since clients name them themselves."""
    # The first release stored its advice as flags.
    text = _FLAG.sub(lambda flag: flag[1].replace("-", "_"), text)
    if "/" not in text:
        return text
    for folder in map(str, dict.fromkeys([hosting.storage_folder(), hosting.home_folder()])):
        # These may hold spaces, or be a URI.
        whole = rf"(?<![\w/.-]){re.escape(folder)}"
        text = re.sub(rf"{whole}/(?:service/\w+/[0-9a-f]{{32}}/|runs/|datasets/|policies/)?", "", text)
        text = re.sub(rf"{whole}(?![\w-])", "the server's folder", text)
    roots = tuple(f"{root}/" for root in hosting.allowed_roots())
    return _ABSOLUTE_PATH.sub(lambda path: path[0] if text.startswith(roots, path.start()) else path[1], text)


def messages_for_clients(document: Any, is_message: bool = False) -> Any:
    """The same for every error and warning in a JSON document."""
    if isinstance(document, dict):
        return {key: messages_for_clients(value, key in ("error", "warnings")) for key, value in document.items()}
    if isinstance(document, list) and document and isinstance(document[0], str | dict):
        return [messages_for_clients(value, is_message) for value in document]
    return for_clients(document) if is_message and isinstance(document, str) else document
