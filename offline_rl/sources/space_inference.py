"""The spaces of imported data: the declared ones where there are any, otherwise inferred from the values."""

from dataclasses import dataclass, replace

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from offline_rl.cures import cure
from offline_rl.episodes.environments import EnvironmentUnavailable, make_environment, spaces_of
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.spaces import AgentSpaces, Array, Leaf, Space, category_counts, describe, leaves, shape_of
from offline_rl.errors import InputError
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.size_limits import MAX_CATEGORIES


@dataclass(frozen=True)
class DeclaredSpaces:
    """The spaces that a source declares for itself."""

    observation: Space | None = None
    action: Space | None = None
    discrete_actions: bool | None = None
    """Whether the actions are discrete, for a source that declares no more than that."""
    tuples: bool = False
    """Whether the keys 0, 1 and so on stand for the positions in a tuple."""

    def applied_to(self, inferred: AgentSpaces) -> tuple[AgentSpaces, bool]:
        """Overrides inferred spaces with the declared ones that fit the data. Also returns whether the action's did."""
        fitting = {
            role: space
            for role, space in (("observation", self.observation), ("action", self.action))
            if space is not None and _leaf_shapes(space) == _leaf_shapes(getattr(inferred, role))
        }
        spaces = AgentSpaces(
            fitting.get("observation", inferred.observation), fitting.get("action", inferred.action), inferred.naming
        )
        return spaces, "action" in fitting


def observation_leaf(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Box:
    if dtype == np.uint8:
        return Box(0, 255, shape or (1,), np.uint8)
    return Box(-np.inf, np.inf, shape or (1,), np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def action_leaf(actions: Array, discrete: bool) -> Leaf:
    """Infers a space from rows of actions, or just their extremes. Non-finite values are refused later, by row."""
    if discrete:
        flat = np.nan_to_num(actions.reshape(len(actions), -1), posinf=0, neginf=0).clip(-(2**61), 2**61).astype(int)
        starts = np.minimum(flat.min(axis=0), 0)
        counts = flat.max(axis=0) - starts + 1
        return (
            Discrete(int(counts[0]), start=int(starts[0])) if len(counts) == 1 else MultiDiscrete(counts, start=starts)
        )
    with np.errstate(over="ignore"):
        values = np.nan_to_num(actions.reshape(len(actions), *(actions.shape[1:] or (1,))).astype(np.float32))
    return Box(values.min(axis=0), values.max(axis=0), dtype=np.float32)


def resolve_spaces(
    options: ImportOptions, inferred: AgentSpaces, *, declared: bool = False, agent: str = SINGLE_AGENT
) -> tuple[AgentSpaces, list[str]]:
    """Lets the options override the `inferred` spaces. Returns the result, and warnings about what remains a guess."""
    spaces = inferred
    warnings = []
    if options.env is not None:
        try:
            spaces = _environment_spaces(options.env, inferred, agent)
            declared = True
        except EnvironmentUnavailable as error:
            warnings.append(f"{error} Its name is kept, but the spaces come from the data.")
    if options.action_space is not None:
        spaces = replace(spaces, action=_parse_action_space(options.action_space, inferred.action))
        declared = True
    for name, leaf in spaces.columns().items():
        if name in spaces.naming.vocabularies and leaf != inferred.columns()[name]:
            raise InputError(f"{name} holds text with {inferred.columns()[name]} as its space, not {describe(leaf)}.")
    if not declared and max(category_counts(spaces.action), default=0) > MAX_CATEGORIES:
        raise InputError(
            f"The actions are whole numbers in {spaces.action}, too many to guess that they are choices. Pass "
            f"{cure(action_space=...)} with discrete:N or box:LOW:HIGH or, if they are ids in a table, "
            f"{cure(categorical=...)}."
        )
    if not declared and any(isinstance(leaf, Box) for leaf in leaves(spaces.action, "").values()):
        warnings.append(
            f"The actions are continuous, with bounds taken from the data: {describe(spaces.action)}. "
            f"If that is wrong, pass {cure(env=...)}, or {cure(action_space=...)} with box:LOW:HIGH or discrete:N."
        )
    return spaces, warnings


def _environment_spaces(name: str, inferred: AgentSpaces, agent: str) -> AgentSpaces:
    env = make_environment(name, {})
    by_agent = spaces_of(env)
    env.close()
    env_spaces = by_agent.get(agent, by_agent.get(SINGLE_AGENT))
    if env_spaces is None:
        raise InputError(f"The environment {name!r} has the agents {', '.join(by_agent)}, but the data has {agent!r}.")
    for role in ("observation", "action"):
        data_space, env_space = getattr(inferred, role), getattr(env_spaces, role)
        if _leaf_shapes(data_space) != _leaf_shapes(env_space):
            raise InputError(
                f"The {role} space of {name!r} is {describe(env_space)}, but the data's is {describe(data_space)}. "
                "Name the environment that the data came from, or none."
            )
    return replace(env_spaces, naming=inferred.naming)


def _leaf_shapes(space: Space) -> dict[str, list[int]]:
    """Each leaf's shape without its axes of size 1. Spaces that agree in this can hold the same data."""
    return {name: [size for size in shape_of(leaf) if size > 1] for name, leaf in leaves(space, "").items()}


def _parse_action_space(text: str, inferred: Space) -> Leaf:
    if not isinstance(inferred, Leaf):
        raise InputError(f"{cure(action_space=...)} is for flat actions, but these are {describe(inferred)}.")
    shape = shape_of(inferred) or (1,)
    try:
        match text.split(":"):
            case ["discrete", count] if int(count) > 0:
                return Discrete(int(count)) if shape == (1,) else MultiDiscrete(np.full(shape, int(count)))
            case ["box", low, high] if float(low) < float(high):
                return Box(float(low), float(high), shape, np.float32)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"The action space {text!r} is neither discrete:N nor box:LOW:HIGH with LOW below HIGH.")
