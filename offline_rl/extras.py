"""Imports the packages that only an extra installs."""

import importlib
import shlex
import sys
from types import ModuleType

from offline_rl.errors import InputError

_ENVIRONMENT_EXTRAS = {"mujoco": "mujoco", "pettingzoo": "pettingzoo", "mpe2": "pettingzoo"}


def require_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports `module`, or says how to install it. `purpose` starts the sentence, as in "Decoding video"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs the {extra} extra ({error}). {_how_to_install(extra)}") from None


def install_advice(error: BaseException) -> str | None:
    """For an error that an environment's import raised, if one of our extras has what it lacks."""
    extra = _ENVIRONMENT_EXTRAS.get(error.name or "") if isinstance(error, ImportError) else None
    return None if extra is None else f"It needs the {extra} extra. {_how_to_install(extra)}"


def _how_to_install(extra: str) -> str:
    """It names this interpreter, since any other pip would look for offline-rl on PyPI, where it is not."""
    return f"Install it with: {shlex.quote(sys.executable)} -m pip install 'offline-rl[{extra}]'"
