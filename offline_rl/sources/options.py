"""The options of an import, and the spaces that follow from them."""

from typing import Literal

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from offline_rl.episodes.environments import EnvironmentUnavailable, make_environment, spaces_of
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.spaces import AgentSpaces, Array, Leaf, describe, shape_of
from offline_rl.errors import InputError
from offline_rl.settings import Settings

_MOST_INFERRED_ACTIONS = 10_000


class ImportOptions(Settings):
    format: Literal["d4rl", "d3rlpy"] | None = None
    """Told from the content when not given."""
    env: str | None = None
    """The environment that the data came from. It supplies the spaces, and evaluates policies by default."""
    action_space: str | None = None
    """`discrete:N` or `box:LOW:HIGH`. Without it or `env`, the recorded actions decide."""


def settle_spaces(
    options: ImportOptions, observed: Box, actions: Array, discrete: bool
) -> tuple[AgentSpaces, list[str]]:
    """The spaces of flat single-agent data, and warnings about whatever had to be guessed."""
    warnings: list[str] = []
    observation: Leaf = observed
    action: Leaf | None = None
    if options.env is not None:
        try:
            observation, action = _environment_spaces(options.env, observed, actions)
        except EnvironmentUnavailable as error:
            warnings.append(f"{error} Its name is kept, but the spaces come from the data.")
    if options.action_space is not None:
        action = _parse_action_space(options.action_space, actions)
    if action is None:
        action = _infer_discrete(actions) if discrete else _infer_box(actions)
        if not discrete:
            warnings.append(
                f"The action bounds were taken from the data: {describe(action)}. "
                "If the real ones are wider, pass --env ID or --action-space box:LOW:HIGH."
            )
    return AgentSpaces(observation, action), warnings


def _environment_spaces(name: str, observed: Box, actions: Array) -> tuple[Leaf, Leaf]:
    env = make_environment(name, {})
    spaces = spaces_of(env).get(SINGLE_AGENT)
    env.close()
    if spaces is None or not isinstance(spaces.observation, Leaf) or not isinstance(spaces.action, Leaf):
        raise InputError(f"The environment {name!r} has several agents or nested spaces, but the data is flat.")
    for role, leaf, shape in (
        ("observation", spaces.observation, shape_of(observed)),
        ("action", spaces.action, actions.shape[1:]),
    ):
        if np.zeros(shape, bool).squeeze().shape != np.zeros(shape_of(leaf), bool).squeeze().shape:
            raise InputError(
                f"The {role} space of {name!r} is {describe(leaf)}, but the data's {role}s have shape {shape}. "
                "Name the environment that the data came from, or none."
            )
    return spaces.observation, spaces.action


def _parse_action_space(text: str, actions: Array) -> Leaf:
    try:
        match text.split(":"):
            case ["discrete", count] if int(count) > 0:
                if actions[0].size > 1:
                    raise InputError(f"{text} is one number per step, but the actions have shape {actions.shape[1:]}.")
                return Discrete(int(count))
            case ["box", low, high] if float(low) < float(high):
                return Box(float(low), float(high), actions.shape[1:] or (1,), np.float32)
    except InputError:
        raise
    except ValueError:
        pass
    raise InputError(f"The action space {text!r} is neither discrete:N nor box:LOW:HIGH with LOW below HIGH.")


def _infer_discrete(actions: Array) -> Leaf:
    flat = np.nan_to_num(actions.reshape(len(actions), -1), posinf=0, neginf=0).astype(np.int64)
    starts = np.minimum(flat.min(axis=0), 0)
    counts = flat.max(axis=0) - starts + 1
    if counts.max() > _MOST_INFERRED_ACTIONS:
        raise InputError(
            f"The actions are whole numbers from {flat.min()} to {flat.max()}, too many to guess that they are "
            "choices. Pass --action-space discrete:N or box:LOW:HIGH."
        )
    return Discrete(int(counts[0]), start=int(starts[0])) if len(counts) == 1 else MultiDiscrete(counts, start=starts)


def _infer_box(actions: Array) -> Box:
    # A value that is not finite is refused later, with its row.
    with np.errstate(over="ignore"):
        values = np.nan_to_num(actions.reshape(len(actions), *(actions.shape[1:] or (1,))).astype(np.float32))
    return Box(values.min(axis=0), values.max(axis=0), dtype=np.float32)
