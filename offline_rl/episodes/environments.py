"""Makes Gymnasium and PettingZoo environments from their names, and reads their spaces."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from offline_rl.allow_lists import check_environment
from offline_rl.code_references import import_module, is_known, resolve
from offline_rl.cures import cure
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.extras import install_advice
from offline_rl.secret_redaction import HIDDEN, hide_arguments

WRAPPERS = "gymnasium_wrappers"
"""The key of the environment argument that lists wrappers to apply, as (name, arguments) pairs."""
REPEATABLE_WRAPPERS = (
    "ClipAction",
    "RescaleAction",
    "ClipReward",
    "TimeLimit",
    "RecordEpisodeStatistics",
    "TimeAwareObservation",
    "FlattenObservation",
    "FilterObservation",
    "RescaleObservation",
    "ReshapeObservation",
    "ResizeObservation",
    "GrayscaleObservation",
    "FrameStackObservation",
    "DelayObservation",
    "MaxAndSkipObservation",
    "AtariPreprocessing",
    "StickyAction",
)
"""The Gymnasium wrappers that can be rebuilt from their arguments alone, and that write no files."""


class EnvironmentUnavailable(InputError):
    """The environment is not installed here."""


class WrongArguments(EnvironmentUnavailable):
    """The environment rejects its arguments, which may be mistyped or stored for another version of it."""


def make_environment(name: str, arguments: Mapping[str, Any]) -> Any:
    """`name` is anything that `gymnasium.make` takes, or `module:name` of a class or function that makes one."""
    check_environment(name, arguments)
    if hidden_keys := [key for key, value in arguments.items() if HIDDEN in repr(value)]:
        key = hidden_keys[0]
        raise EnvironmentUnavailable(
            f"The argument {key} of {name!r} is a credential, and was not stored. "
            f"Give it again, as {cure(env_args={key: ...})} or in evaluation.env_args."
        )
    module, colon, attribute = name.partition(":")
    try:
        is_factory = is_known(name) or (bool(colon) and hasattr(import_module(module), attribute.partition(".")[0]))
    except InputError as error:
        raise EnvironmentUnavailable(f"Cannot make the environment {name!r}. {error}") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            env_kwargs = {key: value for key, value in arguments.items() if key != WRAPPERS}
            env = resolve(name)(**env_kwargs) if is_factory else gym.make(name, **env_kwargs)
            for wrapper, options in arguments.get(WRAPPERS, ()):
                if wrapper not in REPEATABLE_WRAPPERS:
                    raise ValueError(f"{wrapper!r} is not one of {', '.join(REPEATABLE_WRAPPERS)}")
                env = getattr(gym.wrappers, wrapper)(env, **options)
    except (gym.error.Error, ImportError) as error:
        cause = install_advice(error.__cause__ or error) or error
        raise EnvironmentUnavailable(f"Cannot make the environment {name!r}: {cause}") from None
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        if not arguments and not isinstance(error, TypeError):
            raise
        redacted = hide_arguments(arguments)
        cause = repr(error)
        for key in redacted:
            if HIDDEN in repr(redacted[key]):
                cause = cause.replace(repr(arguments[key]), repr(redacted[key])).replace(str(arguments[key]), HIDDEN)
        raise WrongArguments(
            f"The environment {name!r} cannot be made with the arguments {redacted}: {cause}"
        ) from None
    if not isinstance(env, gym.Env) and not hasattr(env, "possible_agents"):
        raise InputError(f"{name!r} gave a {type(env).__name__}, not a Gymnasium or PettingZoo environment.")
    return env


def spaces_of(env: Any) -> dict[str, AgentSpaces]:
    if isinstance(env, gym.Env):
        return {SINGLE_AGENT: AgentSpaces(env.observation_space, env.action_space)}
    return {
        str(agent): AgentSpaces(env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents
    }
