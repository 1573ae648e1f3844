"""Where a tool's arrays mean something other than their names would in a table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.sources.arrays.d3rlpy2 import joined_episodes
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.space_inference import Declared
from offline_rl.sources.tables.roles import FLAG_ROLES, aliases

_D4RL = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "reward": "rewards"}
_LOG_PROBABILITIES = "infos/action_log_probs"
_ABOUT_THE_FILE = ("version", "discrete_action", "metadata", "episode_returns")
_OGBENCH, _OGBENCH_INFOS = {"observations", "actions", "terminals"}, {"qpos", "qvel", "button_states", "valids"}


@dataclass(frozen=True)
class Steps:
    arrays: Mapping[str, Any]
    """NumPy arrays or HDF5 datasets, by name."""
    options: ImportOptions
    declared: Declared = field(default_factory=Declared)
    final_rows: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows of the observations that are no step, but an episode's final observation."""
    format: str = "d4rl"
    warnings: tuple[str, ...] = ()

    def with_roles(self, **roles: str) -> "Steps":
        """The user's own choice of a role, or of an array, comes first. An empty name means that no array has it."""
        given = self.options.columns
        named = {name for names in given.values() for name in names}
        columns = {role: [name] if name else [] for role, name in roles.items() if name not in named}
        return replace(self, options=self.options.model_copy(update={"columns": columns | given}))


def interpreted(steps: Steps, name: str) -> Steps:
    arrays, options = steps.arrays, steps.options
    if options.format != "d4rl" and "num_episodes" in arrays and "actions_0" in arrays:
        steps = replace(steps, arrays=joined_episodes(arrays, name), declared=Declared(tuples=True), format="d3rlpy")
    steps = _with_main_roles(steps)
    if options.columns.keys().isdisjoint(FLAG_ROLES):
        if options.format == "d3rlpy" != steps.format or (options.format != "d4rl" and "episode_terminals" in arrays):
            steps = _d3rlpy1(steps, name)
        elif "indices" in arrays and arrays.keys() & {"terminal", "terminals"}:
            steps = _imitation(steps, name)
        elif arrays.keys() >= {"step_per_trajectory", "done", "terminal"}:
            steps = _scope_rl(steps)
        elif options.format != "d4rl" and _OGBENCH <= arrays.keys() <= _OGBENCH | _OGBENCH_INFOS:
            steps = _ogbench(steps)
    if "discrete_action" in arrays:
        steps = replace(steps, declared=replace(steps.declared, choices=bool(arrays["discrete_action"][()])))
    logps = arrays.get(_LOG_PROBABILITIES)
    is_usable = logps is not None and logps.shape and logps.shape[1:] in ((), (1,)) and logps.dtype.kind in "iuf"
    if is_usable and not options.columns.get("action_prob") and np.isfinite(arrays[_LOG_PROBABILITIES][()]).all():
        steps = steps.with_roles(action_logp=_LOG_PROBABILITIES)
    kept = {key: array for key, array in steps.arrays.items() if key.partition("/")[0] not in _ABOUT_THE_FILE}
    return replace(steps, arrays=kept)


def _with_main_roles(steps: Steps) -> Steps:
    """An array with a whole usual name, D4RL's first, is not passed over for `obs_mean` or `next_obs_mask`."""
    names, roles = {key.partition("/")[0] for key in steps.arrays}, {}
    for role, preferred in _D4RL.items():
        if found := [name for name in (preferred, *aliases(role)) if name in names]:
            roles[role] = found[0]
    if steps.options.columns.get("cost"):
        roles.pop("reward", None)
    if "obs" in steps.options.columns:
        return steps.with_roles(**roles)
    return steps.with_roles(**({"next_obs": ""} if "obs" in roles else {}) | roles)


def _d3rlpy1(steps: Steps, name: str) -> Steps:
    """It marks every end in a flag of its own, and sets `terminals` on rows that end nothing."""
    if "episode_terminals" not in steps.arrays:
        raise InputError(f"{name} has no 'episode_terminals' array, which the d3rlpy layout needs.")
    if steps.options.boundaries != "any":
        raise InputError("--boundaries does not apply to d3rlpy's files. Leave it out.")
    options = steps.options.model_copy(update={"boundaries": "timeouts"})
    return replace(steps, options=options, format="d3rlpy").with_roles(truncated="episode_terminals")


def _imitation(steps: Steps, name: str) -> Steps:
    """It keeps T + 1 observations and one terminal flag per episode, and where to split the steps."""
    arrays = dict(steps.arrays)
    count, observations = (
        len(arrays.get([*steps.options.columns.get(role, ()), ""][0], ())) for role in ("action", "obs")
    )
    if count == observations:
        return steps
    terminated = arrays.pop("terminal" if "terminal" in arrays else "terminals")[()].ravel()
    stops = np.append(arrays.pop("indices")[()].ravel(), count).astype(np.int64)
    if observations != count + len(stops) or len(terminated) != len(stops) or (np.diff(stops, prepend=0) < 1).any():
        raise InputError(f"{name}: 'indices' does not split {count:,} actions and {observations:,} observations.")
    terminals, timeouts = np.zeros((2, count), bool)
    terminals[stops - 1], timeouts[stops - 1] = terminated, True
    return replace(steps, arrays=arrays | {"terminals": terminals, "timeouts": timeouts})


def _scope_rl(steps: Steps) -> Steps:
    """Its `terminal` is the step limit, and its `pscore` has a factor for each element of a continuous action."""
    arrays = dict(steps.arrays)
    kind, choices, length = (
        np.asarray(arrays.pop(key)[()]).tolist() if key in arrays else None
        for key in ("action_type", "n_actions", "step_per_trajectory")
    )
    if isinstance(length, int) and length > 0:
        arrays["terminal"] = (limits := np.array(arrays["terminal"]))
        limits[length - 1 :: length] = 1
    declared = Declared(action=Discrete(choices)) if isinstance(choices, int) and choices > 0 else Declared()
    if kind in ("continuous", b"continuous"):
        declared = Declared(choices=False)
        if "pscore" in arrays and len(arrays["pscore"].shape) == 2:
            arrays["pscore"] = np.prod(arrays["pscore"], axis=1)
    return replace(steps, arrays=arrays, declared=declared).with_roles(terminated="", truncated="terminal")


def _ogbench(steps: Steps) -> Steps:
    """It has no rewards, and flags the final observation of episodes that all run to one length."""
    arrays = dict(steps.arrays)
    flags = arrays.pop("valids")[()] == 0 if "valids" in arrays else arrays["terminals"][()] == 1
    ends = np.flatnonzero(flags := flags.ravel())
    lengths = np.diff(ends, prepend=-1)
    if not (len(ends) and flags[-1] and lengths.min() > 1 and len(flags) == len(arrays["observations"])):
        return steps
    if steps.arrays.keys() == _OGBENCH and not (
        steps.format == "npz" and len(ends) > 1 and (lengths == lengths[0]).all()
    ):
        return steps
    warning = (
        "The arrays are laid out as OGBench's, so a row with 'terminals' set is the final observation of a truncated "
        "episode. If it is a step, pass --column terminated=terminals."
    )
    steps = replace(steps, arrays=arrays, final_rows=ends, warnings=(warning,))
    return steps.with_roles(terminated="", truncated="terminals")
