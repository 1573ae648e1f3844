"""Per-tool conventions (d3rlpy, imitation, SCOPE-RL, OGBench) that differ from how a table's columns are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.sources.arrays.d3rlpy2 import joined_episodes
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.space_inference import DeclaredSpaces
from offline_rl.sources.tables.roles import FLAG_ROLES, aliases

_D4RL_KEYS = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "reward": "rewards"}
_LOG_PROBABILITIES = "infos/action_log_probs"
_METADATA_KEYS = ("version", "discrete_action", "metadata", "episode_returns")
_OGBENCH_KEYS = {"observations", "actions", "terminals"}
_OGBENCH_INFOS = {"qpos", "qvel", "button_states", "valids"}


@dataclass(frozen=True)
class StepArrays:
    """Named arrays of steps, with the options and declared spaces to read them by."""

    arrays: Mapping[str, Any]
    """NumPy arrays or HDF5 datasets, by name."""
    options: ImportOptions
    declared: DeclaredSpaces = field(default_factory=DeclaredSpaces)
    final_rows: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The observation rows that hold an episode's final observation, and so are not steps."""
    format: str = "d4rl"
    warnings: tuple[str, ...] = ()

    def with_roles(self, **roles: str) -> "StepArrays":
        """Adds default roles; the user's choice of a role or an array wins. An empty name means no array has it."""
        user_columns = self.options.columns
        user_arrays = {name for role, names in user_columns.items() if role != "outcome" for name in names}
        columns = {role: [name] if name else [] for role, name in roles.items() if name not in user_arrays}
        return replace(self, options=self.options.model_copy(update={"columns": columns | user_columns}))


def apply_conventions(steps: StepArrays, name: str) -> StepArrays:
    """Recognises the tool that wrote the arrays, and applies its conventions."""
    arrays, options = steps.arrays, steps.options
    if options.format != "d4rl" and "num_episodes" in arrays and "actions_0" in arrays:
        steps = replace(
            steps, arrays=joined_episodes(arrays, name), declared=DeclaredSpaces(tuples=True), format="d3rlpy"
        )
    steps = _with_main_roles(steps)
    if options.columns.keys().isdisjoint(FLAG_ROLES):
        is_declared_d3rlpy1 = options.format == "d3rlpy" and steps.format != "d3rlpy"
        if is_declared_d3rlpy1 or (options.format != "d4rl" and "episode_terminals" in arrays):
            steps = _d3rlpy1(steps, name)
        elif "indices" in arrays and arrays.keys() & {"terminal", "terminals"}:
            steps = _imitation(steps, name)
        elif arrays.keys() >= {"step_per_trajectory", "done", "terminal"}:
            steps = _scope_rl(steps)
        elif options.format != "d4rl" and _OGBENCH_KEYS <= arrays.keys() <= _OGBENCH_KEYS | _OGBENCH_INFOS:
            steps = _ogbench(steps)
    if "discrete_action" in arrays:
        steps = replace(steps, declared=replace(steps.declared, discrete_actions=bool(arrays["discrete_action"][()])))
    logps = arrays.get(_LOG_PROBABILITIES)
    is_usable = logps is not None and logps.shape and logps.shape[1:] in ((), (1,)) and logps.dtype.kind in "iuf"
    if is_usable and not options.columns.get("action_prob") and np.isfinite(arrays[_LOG_PROBABILITIES][()]).all():
        steps = steps.with_roles(action_logp=_LOG_PROBABILITIES)
    step_arrays = {key: array for key, array in steps.arrays.items() if key.partition("/")[0] not in _METADATA_KEYS}
    return replace(steps, arrays=step_arrays)


def _with_main_roles(steps: StepArrays) -> StepArrays:
    """Prefers exact conventional names, D4RL's first, so that `obs_mean` or `next_obs_mask` does not take a role."""
    names = {key.partition("/")[0] for key in steps.arrays}
    roles = {}
    for role, preferred in _D4RL_KEYS.items():
        if matches := [name for name in (preferred, *aliases(role)) if name in names]:
            roles[role] = matches[0]
    if steps.options.columns.get("cost"):
        roles.pop("reward", None)
    if "obs" in roles and "obs" not in steps.options.columns:
        roles = {"next_obs": ""} | roles
    return steps.with_roles(**roles)


def _d3rlpy1(steps: StepArrays, name: str) -> StepArrays:
    """d3rlpy 1.x marks every episode end in `episode_terminals`, and may set `terminals` on rows that end nothing."""
    if "episode_terminals" not in steps.arrays:
        raise InputError(f"{name} has no 'episode_terminals' array, which the d3rlpy layout needs.")
    if steps.options.boundaries != "any":
        raise InputError(f"{cure(boundaries=...)} does not apply to d3rlpy's files. Leave it out.")
    options = steps.options.model_copy(update={"boundaries": "timeouts"})
    return replace(steps, options=options, format="d3rlpy").with_roles(truncated="episode_terminals")


def _imitation(steps: StepArrays, name: str) -> StepArrays:
    """imitation stores T + 1 observations and one terminal flag per episode, with the split points in `indices`."""
    arrays = dict(steps.arrays)

    def row_count(role: str) -> int:
        names = steps.options.columns.get(role) or [""]
        return len(arrays.get(names[0], ()))

    actions, observations = row_count("action"), row_count("obs")
    if actions == observations:
        return steps
    terminated = arrays.pop("terminal" if "terminal" in arrays else "terminals")[()].ravel()
    stops = np.append(arrays.pop("indices")[()].ravel(), actions).astype(np.int64)
    if observations != actions + len(stops) or len(terminated) != len(stops) or (np.diff(stops, prepend=0) < 1).any():
        raise InputError(f"{name}: 'indices' does not split {actions:,} actions and {observations:,} observations.")
    terminals, timeouts = np.zeros((2, actions), bool)
    terminals[stops - 1] = terminated
    timeouts[stops - 1] = True
    return replace(steps, arrays=arrays | {"terminals": terminals, "timeouts": timeouts})


def _scope_rl(steps: StepArrays) -> StepArrays:
    """SCOPE-RL's `terminal` is the step limit, and its `pscore` has a factor per element of a continuous action."""
    arrays = dict(steps.arrays)
    action_type, n_actions, length = (
        np.asarray(arrays.pop(key)[()]).tolist() if key in arrays else None
        for key in ("action_type", "n_actions", "step_per_trajectory")
    )
    if isinstance(length, int) and length > 0:
        arrays["terminal"] = np.array(arrays["terminal"])
        arrays["terminal"][length - 1 :: length] = 1
    declared = (
        DeclaredSpaces(action=Discrete(n_actions)) if isinstance(n_actions, int) and n_actions > 0 else DeclaredSpaces()
    )
    if action_type in ("continuous", b"continuous"):
        declared = DeclaredSpaces(discrete_actions=False)
        if "pscore" in arrays and len(arrays["pscore"].shape) == 2:
            arrays["pscore"] = np.prod(arrays["pscore"], axis=1)
    return replace(steps, arrays=arrays, declared=declared).with_roles(terminated="", truncated="terminal")


def _ogbench(steps: StepArrays) -> StepArrays:
    """OGBench has no rewards, its episodes all have one length, and it flags each one's final observation."""
    arrays = dict(steps.arrays)
    flags = arrays.pop("valids")[()] == 0 if "valids" in arrays else arrays["terminals"][()] == 1
    flags = flags.ravel()
    ends = np.flatnonzero(flags)
    lengths = np.diff(ends, prepend=-1)
    if not (len(ends) and flags[-1] and lengths.min() > 1 and len(flags) == len(arrays["observations"])):
        return steps
    if steps.arrays.keys() == _OGBENCH_KEYS and not (
        steps.format == "npz" and len(ends) > 1 and (lengths == lengths[0]).all()
    ):
        return steps
    warning = (
        "The arrays are laid out as OGBench's, so a row with 'terminals' set is the final observation of a truncated "
        f"episode. If it is a step, pass {column_cure(terminated='terminals')}."
    )
    steps = replace(steps, arrays=arrays, final_rows=ends, warnings=(warning,))
    return steps.with_roles(terminated="", truncated="terminals")
