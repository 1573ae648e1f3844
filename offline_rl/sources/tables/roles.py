"""Which columns play which role."""

import re
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from offline_rl.episodes.table_naming import column_key
from offline_rl.errors import InputError, suggestion
from offline_rl.formatting import listing
from offline_rl.sources.files import natural_order

INVERTED = "not:"
END_ROLES = ("terminated", "truncated", "done")
FLAG_ROLES = (*END_ROLES, "start")
_SEVERAL_COLUMNS = ("obs", "next_obs", "action", "action_mask", "info", "extra")
_ALTERNATIVES = (("reward", "cost"), ("action_logp", "action_prob"))

# In order of preference. ReAgent's tables have a `step` that is not the step's number.
_SPELLINGS = {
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


def assign_roles(names: Sequence[str], given: Mapping[str, list[str]], source: str) -> dict[str, list[str]]:
    """The columns of each role that has any. An inverted flag keeps its prefix."""
    roles = {role: _matching(names, role, patterns) for role, patterns in given.items()}
    for pair in _ALTERNATIVES:
        if all(roles.get(role) for role in pair):
            raise InputError(f"Give either {pair[0]} or {pair[1]}, not both.")
    for role in _SPELLINGS:
        if role not in roles and not any(role in pair and any(map(roles.get, pair)) for pair in _ALTERNATIVES):
            taken = {name.removeprefix(INVERTED) for own in roles.values() for name in own}
            # A time or a group may be an observation too, but only if the user says so.
            roles[role] = _usual([name for name in names if name not in taken], role, names, source)
    if lacking := [role for role in ("obs", "action") if not roles[role]]:
        wanted = lacking + ["reward"] * (not roles.get("reward") and not roles.get("cost"))
        raise _cannot_tell(
            f"Cannot tell which columns hold the {' and the '.join(lacking)}", wanted, names, source, given
        )
    if roles["next_obs"] and len(roles["next_obs"]) != len(roles["obs"]):
        raise InputError(
            f"next_obs ({listing(roles['next_obs'])}) must have a column for each of obs ({listing(roles['obs'])}). "
            "Name them, or pass --column next_obs= to leave them out."
        )
    return {role: own for role, own in roles.items() if own}


def aliases(role: str) -> list[str]:
    return _SPELLINGS[role].split()


def role_of(name: str, given: Mapping[str, list[str]]) -> str | None:
    """The role for which a column is named outright, by the user or by a usual spelling."""
    key = column_key(name)
    for role, patterns in given.items():
        if key in {column_key(part) for pattern in patterns for part in pattern.split(",")}:
            return role
    return next((role for role in _SPELLINGS if role not in given and key in aliases(role)), None)


def paired_successors(observations: list[str], successors: list[str]) -> dict[str, str]:
    """By name where the names tell, and else in order."""
    by_name = {re.sub(r"^(next|new)_?|_?(next|new)$", "", column_key(own)): own for own in successors}
    if by_name.keys() == set(map(column_key, observations)):
        return {own: by_name[column_key(own)] for own in observations}
    return dict(zip(observations, successors, strict=False))


def _matching(names: Sequence[str], role: str, patterns: list[str]) -> list[str]:
    by_key, found = {column_key(name): name for name in names}, []
    for pattern in (
        part for own in patterns for part in ([own] if column_key(own) in by_key else own.split(",")) if part.strip()
    ):
        prefix = INVERTED * (role in FLAG_ROLES and pattern.strip().startswith(INVERTED))
        key = column_key(pattern.strip().removeprefix(prefix))
        matches = [by_key[key]] if key in by_key else [name for own, name in by_key.items() if fnmatchcase(own, key)]
        if not matches:
            raise InputError(f"--column {role}={pattern}: there is no such column. {suggestion(pattern, names)}")
        found += [prefix + name for name in _numbered_in_order(matches)]
    if len(found) > 1 and role not in _SEVERAL_COLUMNS:
        raise InputError(f"--column {role} takes one column, but got {listing(found)}.")
    return list(dict.fromkeys(found))


def _numbered_in_order(names: list[str]) -> list[str]:
    """Names that differ only in their numbers are sorted by those. Others keep the file's order."""
    return sorted(names, key=natural_order) if len({re.sub(r"\d+", "", name) for name in names}) == 1 else names


def _usual(free: Sequence[str], role: str, names: Sequence[str], source: str) -> list[str]:
    spelled = {name: re.sub(r"[\s.\-/\[\]]+", "_", column_key(name)).strip("_") for name in free}
    candidates = []
    for spelling in aliases(role):
        prefix, stem = INVERTED * spelling.startswith(INVERTED), spelling.removeprefix(INVERTED)
        # obs_0 and obs_speed are parts of the observation, but action_prob is no part of the action.
        rest = (
            ""
            if role not in _SEVERAL_COLUMNS
            else r"(_?\d+|_(?!next$).+)?"
            if stem in ("obs", "next_obs")
            else r"(_?\d+)?"
        )
        exact = [name for name, own in spelled.items() if own == stem]
        if matches := exact or [name for name, own in spelled.items() if re.fullmatch(stem + rest, own)]:
            candidates.append((stem, [prefix + name for name in _numbered_in_order(matches)]))
    if len(candidates) > 1 and candidates[0][0] != role and role in ("episode", "obs", "action", "reward"):
        either = " or ".join(listing(own, 3) for _, own in candidates)
        raise _cannot_tell(f"The {role} could be in {either}", [role], names, source, {})
    return candidates[0][1] if candidates else []


def _cannot_tell(
    problem: str, roles: list[str], names: Sequence[str], source: str, given: Mapping[str, list[str]]
) -> InputError:
    known = [f"--column {shlex.quote(f'{role}=' + ','.join(own))}" for role, own in given.items() if own]
    flags = " ".join([*known, *(f"--column {role}=COLUMNS" for role in roles)])
    return InputError(
        f"{problem}. The columns are: {listing(names, 200)}. Name them, each as a name, a comma list or a glob:\n"
        f"  offline-rl datasets import {shlex.quote(source)} --name NAME {flags}"
    )
