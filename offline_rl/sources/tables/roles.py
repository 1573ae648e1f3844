"""Assigns a table's columns to roles, from the user's `columns` option and from conventional names."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from offline_rl.cures import column_cure
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.errors import InputError, suggestion
from offline_rl.formatting import listing
from offline_rl.sources.files import natural_order

INVERTED = "not:"
END_ROLES = ("terminated", "truncated", "done")
FLAG_ROLES = (*END_ROLES, "start")
_MULTI_COLUMN_ROLES = ("obs", "next_obs", "action", "action_mask", "outcome", "info", "extra")
_ALTERNATIVES = (("reward", "cost"), ("action_logp", "action_prob"))

# In order of preference. ReAgent's tables have a `step` that is not the step's number.
_ALIASES = {
    "episode": (
        "episode episode_id eps_id ep_id ep episode_index "
        "episode_idx episode_number mdp_id trajectory trajectory_id traj_id"
    ),
    "step": (
        "sequence_number transition_number step t timestep "
        "time_step step_index step_idx step_id step_number frame_index"
    ),
    "time": "time timestamp time_stamp datetime date_time ts",
    "group": "group group_id",
    "agent": "agent agent_id",
    "obs": "obs observation observations state states state_feature state_features",
    "next_obs": (
        "next_obs new_obs next_observation next_observations "
        "next_state next_states next_state_feature next_state_features"
    ),
    "action": "action actions act acts",
    "reward": "reward rewards rew rews",
    "cost": "cost",
    "terminated": (
        "terminated terminateds terminal terminals termination terminations is_terminal is_terminated not:not_terminal"
    ),
    "truncated": "truncated truncateds timeout timeouts truncation truncations is_truncated",
    "done": "done dones is_done is_last not:not_done",
    "start": "episode_start episode_starts is_first",
    "action_logp": "action_logp action_log_prob logp log_prob logprob",
    "action_prob": "action_prob action_probability propensity propensity_score pscore all_action_probabilities",
    "action_mask": "action_mask action_masks possible_actions_mask",
}


def assign_roles(names: Sequence[str], user_columns: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Returns the columns of each role that has any. An inverted flag keeps its `not:` prefix."""
    if any(user_columns.get("success", [])):
        raise InputError(
            f"The role success is for robot data. Here, keep such a column with {column_cure(outcome=...)}."
        )
    roles = {role: match_patterns(names, role, patterns) for role, patterns in user_columns.items()}
    for pair in _ALTERNATIVES:
        if all(roles.get(role) for role in pair):
            raise InputError(f"Give either {pair[0]} or {pair[1]}, not both.")
    for role in _ALIASES:
        if role not in roles and not any(role in pair and any(map(roles.get, pair)) for pair in _ALTERNATIVES):
            # Naming a column as an outcome does not take it from the role that its name suggests.
            taken = {name.removeprefix(INVERTED) for other in roles.keys() - {"outcome"} for name in roles[other]}
            # A time or a group may be an observation too, but only if the user says so.
            roles[role] = _match_aliases([name for name in names if name not in taken], role, names)
    if lacking := [role for role in ("obs", "action") if not roles[role]]:
        to_name = list(lacking)
        if not roles.get("reward") and not roles.get("cost"):
            to_name.append("reward")
        problem = f"Cannot tell which columns hold the {' and the '.join(lacking)}"
        raise _unclear_roles_error(problem, to_name, names)
    if roles["next_obs"] and len(roles["next_obs"]) != len(roles["obs"]):
        raise InputError(
            f"next_obs ({listing(roles['next_obs'])}) must have a column for each of obs ({listing(roles['obs'])}). "
            f"Name them, or pass {column_cure(next_obs=[])} to leave them out."
        )
    return {role: columns for role, columns in roles.items() if columns}


def likely_roles(names: Sequence[str], user_columns: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """As many roles as can be told, for a table whose import was refused."""
    roles: dict[str, list[str]] = {}
    for role in dict.fromkeys([*user_columns, *_ALIASES]):
        taken = {name.removeprefix(INVERTED) for columns in roles.values() for name in columns}
        with suppress(InputError):
            if role in user_columns:
                roles[role] = match_patterns(names, role, user_columns[role])
            elif not any(role in pair and any(map(roles.get, pair)) for pair in _ALTERNATIVES):
                roles[role] = _match_aliases([name for name in names if name not in taken], role, names)
    return {role: columns for role, columns in roles.items() if columns}


def aliases(role: str) -> list[str]:
    return _ALIASES[role].split()


def role_of(name: str, user_columns: Mapping[str, list[str]]) -> str | None:
    """The role, other than outcome, for which a column is named exactly, by the user or by an alias."""
    key = column_key(name)
    for role, patterns in user_columns.items():
        if role != "outcome" and key in spellings(patterns):
            return role
    return next((role for role in _ALIASES if role not in user_columns and key in aliases(role)), None)


def spellings(patterns: Sequence[str]) -> dict[str, str]:
    """How the user wrote each column's name, by its key."""
    names = [name.strip() for pattern in patterns for name in (pattern, *pattern.split(","))]
    return {column_key(name): name for name in names}


def pair_next_obs(observations: list[str], successors: list[str]) -> dict[str, str]:
    """Maps each observation column to its `next_obs` column: by name if the names match, otherwise by position."""
    by_name = {re.sub(r"^(next|new)_?|_?(next|new)$", "", column_key(name)): name for name in successors}
    if by_name.keys() == set(map(column_key, observations)):
        return {name: by_name[column_key(name)] for name in observations}
    return dict(zip(observations, successors, strict=False))


def match_patterns(names: Sequence[str], role: str, patterns: list[str]) -> list[str]:
    by_key = {column_key(name): name for name in names}
    single_patterns = []
    for pattern in patterns:
        # A column's own name may hold a comma.
        single_patterns += [pattern] if column_key(pattern) in by_key else pattern.split(",")
    columns = []
    for pattern in filter(str.strip, single_patterns):
        prefix = INVERTED if role in FLAG_ROLES and pattern.strip().startswith(INVERTED) else ""
        key = column_key(pattern.strip().removeprefix(prefix))
        if key in by_key:
            matches = [by_key[key]]
        else:
            matches = [name for name_key, name in by_key.items() if fnmatchcase(name_key, key)]
        if not matches:
            raise InputError(f"For {role}, there is no such column as {pattern!r}. {suggestion(pattern, names)}")
        columns += [prefix + name for name in _numbered_in_order(matches)]
    if len(columns) > 1 and role not in _MULTI_COLUMN_ROLES:
        raise InputError(
            f"The role {role} takes one column, but got {listing(columns)}. Pass {column_cure(**{role: ...})}."
        )
    return list(dict.fromkeys(columns))


def _numbered_in_order(names: list[str]) -> list[str]:
    """Names that differ only in their numbers are sorted by those. Others keep the file's order."""
    return sorted(names, key=natural_order) if len({re.sub(r"\d+", "", name) for name in names}) == 1 else names


def _match_aliases(unassigned: Sequence[str], role: str, names: Sequence[str]) -> list[str]:
    normalised = {name: re.sub(r"[\s.\-/\[\]]+", "_", column_key(name)).strip("_") for name in unassigned}
    candidates = []
    for alias in aliases(role):
        prefix = INVERTED if alias.startswith(INVERTED) else ""
        stem = alias.removeprefix(INVERTED)
        # obs_0 and obs_speed are parts of the observation, but action_prob is no part of the action.
        if role not in _MULTI_COLUMN_ROLES:
            suffix = ""
        elif stem in ("obs", "next_obs"):
            suffix = r"(_?\d+|_(?!next$).+)?"
        else:
            suffix = r"(_?\d+)?"
        exact = [name for name, key in normalised.items() if key == stem]
        if matches := exact or [name for name, key in normalised.items() if re.fullmatch(stem + suffix, key)]:
            candidates.append((stem, [prefix + name for name in _numbered_in_order(matches)]))
    if len(candidates) > 1 and candidates[0][0] != role and role in ("episode", "obs", "action", "reward"):
        either = " or ".join(listing(columns, 3) for _, columns in candidates)
        raise _unclear_roles_error(f"The {role} could be in {either}", [role], names)
    return candidates[0][1] if candidates else []


def _unclear_roles_error(problem: str, roles: list[str], names: Sequence[str]) -> InputError:
    return InputError(
        f"{problem}. The columns are: {listing(names, 200)}. "
        f"Pass {column_cure(**dict.fromkeys(roles, ...))}, each with a name, a comma list or a glob."
    )
