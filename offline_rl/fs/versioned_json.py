"""Reads JSON files that carry a format version."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.settings_base import explain


@contextmanager
def versioned_json(path: AnyPath, newest: int) -> Iterator[dict[str, Any]]:
    """Yields the parsed document. Errors from bad content, in the block too, become an InputError naming the file."""
    try:
        document = json.loads(path.read_bytes())
        if (version := document["format_version"]) > newest:
            raise InputError(f"{path} has format version {version}; this release reads {newest}. Upgrade offline-rl.")
        yield document
    except InputError:
        raise
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {explain(error)}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or unreadable: {error!r}") from None
