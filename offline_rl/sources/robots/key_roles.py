"""Assigns a recording's keys to roles, from the user's `columns` option and from conventional names."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from offline_rl.cures import column_cure
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.robots.recording import Key, path_of
from offline_rl.sources.tables.roles import END_ROLES, INVERTED, aliases, match_patterns

Roles = dict[str, list[str]]

SCALAR_ROLES = ("reward", "cost", *END_ROLES, "success", "action_logp")
_ROLES = ("obs", "next_obs", "action", *SCALAR_ROLES, "outcome", "info", "extra")
_GROUPS = {"obs": ("obs", "observation", "observations"), "action": ("action", "actions")}
_STATES = ("state", "agent_pos")
TASK_NAMES = ("task", "language_instruction", "natural_language_instruction", "instruction", "language")
_SUCCESS_NAMES = ("success", "is_success", "successful", "episode_success", "is_episode_successful")
_CONTAINERS = re.compile(r"^(data/(demo_[^/]*/)?|steps[./])")
"""The formats' own documents often write a key with these in front."""


def short_path(key: str, role: str) -> list[str]:
    """A key's path within the observation or the action."""
    path = path_of(key)
    return path[1:] if len(path) > 1 and path[0] in _GROUPS[role] else path


def likely_roles(keys: Mapping[str, Key], options: ImportOptions) -> Roles:
    """The roles that the user named, and those that conventional names suggest. An inverted flag keeps its `not:`."""
    if unused := [role for role, patterns in options.columns.items() if role not in _ROLES and any(patterns)]:
        raise InputError(f"The role {unused[0]} does not apply to robot data, whose roles are: {', '.join(_ROLES)}.")
    roles = {role: match_keys(keys, role, patterns) for role, patterns in options.columns.items()}
    if roles.get("reward") and roles.get("cost"):
        raise InputError("Give either reward or cost, not both.")
    taken = {name.removeprefix(INVERTED) for role in roles.keys() - {"outcome", "success"} for name in roles[role]}
    free = {name: key for name, key in keys.items() if key.by_default and name not in taken}
    defaults = {role: _named_like(role, free) for role in SCALAR_ROLES}
    if roles.get("cost"):
        del defaults["reward"]
    elif roles.get("reward") or defaults["reward"]:
        del defaults["cost"]
    exact_actions = [name for name in free if name in _GROUPS["action"]]
    defaults["action"] = exact_actions[:1] or [name for name in free if path_of(name)[0] in _GROUPS["action"]]
    defaults["obs"] = _default_observation(free, options)
    roles = defaults | roles
    if not options.video:
        roles = {
            role: [name for name in names if not keys[name.removeprefix(INVERTED)].is_image]
            for role, names in roles.items()
        }
    if "next_obs" not in options.columns:
        successors = {name: successor_of(name, list(keys)) for name in roles["obs"]}
        if all(successor or is_label(keys[name]) for name, successor in successors.items()):
            roles["next_obs"] = [successor for successor in successors.values() if successor]
    return {role: roles[role] for role in _ROLES if roles.get(role)}


def require_main_roles(roles: Roles, keys: Mapping[str, Key], options: ImportOptions, source: str) -> None:
    has_readings = any(not is_label(keys[name]) for name in roles.get("obs", []))
    lacking = [] if has_readings or ("obs" in roles and "obs" in options.columns) else ["obs"]
    if "action" not in roles:
        lacking.append("action")
    if lacking:
        besides = "" if options.video else ", apart from images"
        raise InputError(
            f"Cannot tell which keys of {source} hold the {' and the '.join(lacking)}{besides}. The keys are: "
            f"{listing(list(keys), 200)}. Pass {column_cure(**dict.fromkeys(lacking, ...))}, each with a name, a "
            "comma list or a glob."
        )


def is_label(key: Key) -> bool:
    """Whether it describes the task, and so still holds at the final observation."""
    return key.is_text or key.per_episode


def successor_of(name: str, candidates: Sequence[str]) -> str | None:
    return next((f"next{mark}{name}" for mark in "_./" if f"next{mark}{name}" in candidates), None)


def task_keys(keys: Mapping[str, Key]) -> list[str]:
    """The key, if there is one, with the task's text."""
    texts = [name for name, key in keys.items() if key.is_text and key.by_default and key.problem is None]
    return [name for wanted in TASK_NAMES for name in texts if path_of(name)[-1] == wanted][:1]


def match_keys(keys: Mapping[str, Key], role: str, patterns: Sequence[str]) -> list[str]:
    """Matches as for a table's columns. A pattern may also name a group, or leave out the group that a key is in."""
    matched: list[str] = []
    for pattern in patterns:
        for single in [pattern] if pattern in keys else filter(None, map(str.strip, pattern.split(","))):
            prefix = INVERTED if role in END_ROLES and single.startswith(INVERTED) else ""
            names = _expand(single.removeprefix(prefix), keys, role)
            matched += [prefix + name for name in names] or match_patterns(list(keys), role, [single])
    if len(set(matched)) > 1 and role in SCALAR_ROLES:
        raise InputError(
            f"The role {role} takes one key, but got {listing(matched)}. Pass {column_cure(**{role: ...})}."
        )
    return list(dict.fromkeys(matched))


def _expand(pattern: str, keys: Mapping[str, Key], role: str) -> list[str]:
    if pattern in keys:
        return [pattern]
    wanted = "/".join(path_of(column_key(_CONTAINERS.sub("", pattern))))
    full = {name: "/".join(path_of(column_key(name))) for name in keys}
    short = {name: "/".join(short_path(path, "action" if role == "action" else "obs")) for name, path in full.items()}
    for spellings in (full, short):
        if exact := [name for name, spelling in spellings.items() if spelling == wanted]:
            return exact
        for glob in (wanted, f"{wanted}/*"):
            names = [name for name, spelling in spellings.items() if fnmatchcase(spelling, glob)]
            if usable := [name for name in names if keys[name].by_default or keys[name].problem is None]:
                return usable
    return []


def _named_like(role: str, keys: Mapping[str, Key]) -> list[str]:
    for alias in _SUCCESS_NAMES if role == "success" else aliases(role):
        prefix = INVERTED if alias.startswith(INVERTED) else ""
        for name, key in keys.items():
            stem = path_of(name)[-1] if role == "success" and key.per_episode else name.removeprefix("next.")
            if stem.lower() == alias.removeprefix(prefix) and (role == "success" or not key.per_episode):
                return [prefix + name]
    return []


def _default_observation(keys: Mapping[str, Key], options: ImportOptions) -> list[str]:
    """The observation's group, or else the state; the cameras; and the task."""
    names = [name for name in keys if path_of(name)[0] in _GROUPS["obs"] or name.startswith("obs_")]
    names = names or [name for name in keys if name in _STATES]
    cameras = [name for name, key in keys.items() if key.is_image and not name.startswith("next")]
    has_only_cameras = all(name in cameras or is_label(key) or _has_a_role(name, keys) for name, key in keys.items())
    if not any(name in cameras for name in names) and (names or has_only_cameras):
        names += cameras
    if options.env is not None:
        # No environment's observation holds text.
        return [name for name in names if not keys[name].is_text or keys[name].problem]
    return list(dict.fromkeys(names + task_keys(keys)))


def _has_a_role(name: str, keys: Mapping[str, Key]) -> bool:
    alone = {name: keys[name]}
    return path_of(name)[0] in _GROUPS["action"] or any(_named_like(role, alone) for role in SCALAR_ROLES)
