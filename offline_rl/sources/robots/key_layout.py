"""Plans which stored column each of a recording's keys becomes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from offline_rl.cures import column_cure, cure
from offline_rl.episodes.outcomes import OUTCOME_PREFIX
from offline_rl.episodes.spaces import child_name
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.robots.key_roles import (
    SCALAR_ROLES,
    Roles,
    is_label,
    match_keys,
    short_path,
    successor_of,
    task_keys,
)
from offline_rl.sources.robots.recording import Key, Recording, path_of
from offline_rl.sources.tables.roles import INVERTED

_MAX_EXTRA_ELEMENTS = 1024


@dataclass(frozen=True)
class KeyLayout:
    options: ImportOptions
    keys: Mapping[str, Key]
    roles: Roles
    columns: Mapping[str, str]
    """The key of each stored column, except for the reward."""
    successors: Mapping[str, str]
    """The key of each observation key's next observation."""
    categorical: frozenset[str]
    """The keys that are stored as categories."""
    tags: list[str]
    """The keys that become an episode's tags."""
    flags_mark_observations: bool
    discard_key: str | None

    def key_of(self, role: str) -> str | None:
        return self.roles[role][0].removeprefix(INVERTED) if role in self.roles else None

    def leaves(self, *roles: str) -> dict[str, str]:
        return {column: name for column, name in self.columns.items() if column.partition(".")[0] in roles}

    def used_keys(self) -> set[str]:
        scalars = filter(None, [*map(self.key_of, SCALAR_ROLES), self.discard_key])
        return {*self.roles["action"], *self.columns.values(), *self.successors.values(), *self.tags, *scalars}

    def how_to_leave_out(self, name: str) -> str:
        """The end of a sentence that begins with another remedy, or nothing if the key is needed."""
        role = next((role for role, names in self.roles.items() if name in names or INVERTED + name in names), None)
        if role is None:
            role = "info" if name in self.leaves("info").values() else "extra"
        others = [other for other in self.roles.get(role, []) if other.removeprefix(INVERTED) != name]
        readings = [other for other in self.roles["obs"] if not is_label(self.keys[other])]
        advice = ""
        if role not in ("obs", "action") or (others and readings != [name]):
            advice = f", or leave it out with {column_cure(**{role: [] if role == 'next_obs' else others})}"
        if self.keys[name].is_image and not all(self.keys[other].is_image for other in readings):
            advice += f", or leave all images out with {cure(video=False)}"
        return advice


def plan_layout(recording: Recording, roles: Roles, options: ImportOptions, source: str) -> KeyLayout:
    keys = recording.keys
    named = {name.removeprefix(INVERTED) for names in roles.values() for name in names}
    others = {name: key for name, key in keys.items() if name not in named and key.by_default and not key.problem}
    infos = roles.get("info", []) if "info" in options.columns else task_keys(others)
    extras = roles.get("extra", []) if "extra" in options.columns else _default_extras(others)
    columns = _leaf_columns("obs", roles["obs"]) | _leaf_columns("action", roles["action"])
    if "action_logp" in roles:
        columns["action_logp"] = roles["action_logp"][0]
    columns |= {OUTCOME_PREFIX + name: name for name in roles.get("outcome", [])}
    columns |= {reduce(child_name, path_of(name), "info"): name for name in infos}
    columns |= {f"extra.{name}": name for name in extras}
    leaves = roles["obs"] + roles["action"]
    declared = match_keys({name: keys[name] for name in leaves}, "info", options.categorical)
    layout = KeyLayout(
        options,
        keys,
        roles,
        columns,
        _successors(roles, keys),
        frozenset([*declared, *(name for name in leaves if keys[name].is_text)]),
        [name for name, key in others.items() if key.per_episode and math.prod(key.shape) == 1],
        recording.flags_mark_observations,
        recording.discard_key,
    )
    _check_keys(layout, source)
    _check_options(layout, source)
    return layout


def layout_warnings(layout: KeyLayout) -> list[str]:
    warnings = []
    options, used = layout.options, layout.used_keys()
    if not layout.roles.keys() & {"reward", "cost"} and "reward" not in options.columns and not options.success_reward:
        advice = f"If one does, pass {column_cure(reward=...)}."
        if "success" in layout.roles:
            advice = f"To reward the last step of each success, pass {cure(success_reward=1)}."
        warnings.append(f"No key holds the reward, so the data can only be cloned. {advice}")
    extras = [name for column, name in layout.columns.items() if column == f"extra.{name}"]
    if extras and "extra" not in options.columns:
        warnings.append(f"These keys have no role, and are kept as extra columns: {listing(extras)}.")
    unused = {
        name: key for name, key in layout.keys.items() if name not in used and (options.video or not key.is_image)
    }
    if left_out := [name for name, key in unused.items() if key.by_default and not key.problem]:
        warnings.append(f"These keys have no role, and were left out: {listing(left_out)}.")
    if unreadable := [f"{name} ({key.problem})" for name, key in unused.items() if key.problem]:
        warnings.append(f"These keys cannot be read, and were left out: {listing(unreadable, 5)}.")
    return warnings


def _default_extras(keys: Mapping[str, Key]) -> list[str]:
    return [
        name
        for name, key in keys.items()
        if not (is_label(key) or key.is_image or name.startswith("next_obs"))
        and math.prod(key.shape) <= _MAX_EXTRA_ELEMENTS
    ]


def _leaf_columns(role: str, names: list[str]) -> dict[str, str]:
    """One key is the whole space. Several make a Dict, which is nested as their names are, where that is possible."""
    if len(names) == 1:
        return {role: names[0]}
    paths = [tuple(short_path(name, role)) for name in names]
    if len(set(paths)) < len(paths):
        paths = [(name,) for name in names]
    columns = {}
    for name, path in zip(names, paths, strict=True):
        is_below_a_leaf = any(path[:depth] in paths for depth in range(1, len(path)))
        columns[reduce(child_name, [name] if is_below_a_leaf else path, role)] = name
    return columns


def _successors(roles: Roles, keys: Mapping[str, Key]) -> dict[str, str]:
    """Pairs by name if the names match, and otherwise by position."""
    if not (candidates := roles.get("next_obs")):
        return {}
    by_name = {name: successor for name in roles["obs"] if (successor := successor_of(name, candidates))}
    readings = [name for name in roles["obs"] if not is_label(keys[name])]
    if by_name.keys() >= set(readings):
        return by_name
    if len(candidates) != len(readings):
        raise InputError(
            f"next_obs ({listing(candidates)}) must have a key for each of obs ({listing(readings)}). "
            f"Name them, or pass {column_cure(next_obs=[])} to leave them out."
        )
    return dict(zip(readings, candidates, strict=True))


def _check_keys(layout: KeyLayout, source: str) -> None:
    def refuse(name: str, problem: str) -> InputError:
        return InputError(f"{name!r} of {source} {problem}. Mend it{layout.how_to_leave_out(name)}.")

    for name in sorted(layout.used_keys()):
        if problem := layout.keys[name].problem:
            raise refuse(name, problem)
    for role, names in layout.roles.items():
        for name in (name.removeprefix(INVERTED) for name in names):
            key = layout.keys[name]
            is_scalar = not key.is_image and math.prod(key.shape) == 1
            if role in (*SCALAR_ROLES, "outcome") and (key.is_text or not is_scalar):
                raise refuse(name, f"holds {key.describe()}, but as {role} it needs one number per step")
            if (role == "extra" and key.is_text) or (role == "action" and (key.is_image or key.per_episode)):
                raise refuse(name, f"cannot have the role {role}, which needs numbers for each step")
            if name in layout.categorical and not is_scalar:
                raise InputError(f"{cure(categorical=...)} needs one value per step, but {name!r} is {key.describe()}.")


def _check_options(layout: KeyLayout, source: str) -> None:
    options = layout.options
    for option in ("only_successes", "success_reward"):
        if getattr(options, option) and "success" not in layout.roles:
            raise InputError(
                f"{cure(**{option: ...})} needs a mark of success, but none is known in {source}. Name its key with "
                f"{column_cure(success=...)}. The keys are: {listing(list(layout.keys), 200)}."
            )
    if options.reward_delay and layout.roles.keys().isdisjoint({"reward", "cost"}):
        raise InputError(f"{cure(reward_delay=...)} needs rewards. Pass {column_cure(reward=...)}.")
    if options.image_size and not any(layout.keys[name].is_image for name in layout.columns.values()):
        raise InputError(f"{cure(image_size=...)} is for images, but none is read from {source}. Leave it out.")
