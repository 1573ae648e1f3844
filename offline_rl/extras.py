"""Imports the packages that only an extra installs."""

import importlib
from types import ModuleType

from offline_rl.errors import InputError


def require_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports `module`, or says how to install it. `purpose` starts the sentence, as in "Decoding video"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {extra} extra ({error}). Install it with: pip install 'offline-rl[{extra}]'"
        ) from None
