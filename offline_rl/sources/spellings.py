"""The usual names of arrays of steps, and their end flags, in D4RL's terms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import first_row
from offline_rl.errors import InputError

SPELLINGS = {
    "observations": ("observation", "obs", "states", "state"),
    "next_observations": ("next_observation", "next_obs", "next_states", "next_state"),
    "actions": ("action", "acts", "act"),
    "rewards": ("reward", "rews", "rew"),
    "terminals": ("terminal", "terminated", "terminateds", "terminations"),
    "timeouts": ("timeout", "truncated", "truncateds", "truncations"),
    "dones": ("done",),
    "episode_starts": ("episode_start", "is_first"),
}
FLAGS = ("terminals", "timeouts", "dones", "episode_starts", "episode_terminals")


def with_usual_names(arrays: Mapping[str, Any]) -> dict[str, Any]:
    renamed = dict(arrays)
    for key, spellings in SPELLINGS.items():
        if key not in renamed and (found := next((own for own in spellings if own in renamed), None)):
            renamed[key] = renamed.pop(found)
    return renamed


def read_flags(arrays: Mapping[str, Any], key: str, name: str) -> Array:
    if key not in arrays:
        return np.zeros(len(arrays["observations"]), bool)
    values: Array = arrays[key][()].ravel()
    if (row := first_row((values != 0) & (values != 1))) is not None:
        raise InputError(f"{name}: {key!r} is {values[row]} at row {row}; a flag must be 0 or 1.")
    return values.astype(bool)


def end_flags(arrays: Mapping[str, Any], name: str) -> tuple[Array, Array]:
    """Terminals and timeouts. An end that does not say why is a terminal, unless another flag says otherwise."""
    terminals, timeouts, ends = (read_flags(arrays, key, name) for key in ("terminals", "timeouts", "dones"))
    if "episode_starts" in arrays:
        ends |= np.append(read_flags(arrays, "episode_starts", name)[1:], True)
    return (terminals, timeouts | (ends & ~terminals)) if "terminals" in arrays else (ends & ~timeouts, timeouts)
