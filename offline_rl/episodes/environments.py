"""Makes Gymnasium and PettingZoo environments from their names, and reads their spaces."""

import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from offline_rl.credentials import HIDDEN, hide_arguments
from offline_rl.episodes.episode import SINGLE_AGENT
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.references import import_module, is_known, resolve
from offline_rl.restrictions import check_environment

WRAPPERS = "gymnasium_wrappers"
"""An argument that lists wrappers to apply, each as its name and its arguments."""
REPEATABLE_WRAPPERS = (
    *("ClipAction", "RescaleAction", "ClipReward", "TimeLimit", "RecordEpisodeStatistics", "TimeAwareObservation"),
    *("FlattenObservation", "FilterObservation", "RescaleObservation", "ReshapeObservation", "ResizeObservation"),
    *("GrayscaleObservation", "FrameStackObservation", "DelayObservation", "MaxAndSkipObservation"),
    *("AtariPreprocessing", "StickyAction"),
)
"""Those of Gymnasium's that their arguments describe in full, and that write no files."""


class EnvironmentUnavailable(InputError):
    """The environment is not installed here."""


class WrongArguments(EnvironmentUnavailable):
    """They may be mistyped, or stored for another version of the environment."""


def make_environment(name: str, arguments: Mapping[str, Any]) -> Any:
    """`name` is anything that `gymnasium.make` takes, or `module:name` of a class or function that makes one."""
    check_environment(name, arguments)
    for key in (key for key, value in arguments.items() if HIDDEN in repr(value)):
        raise EnvironmentUnavailable(
            f"The argument {key} of {name!r} is a credential, and was not stored. "
            f"Give it again, as --env-arg {key}=... or in evaluation.env_args."
        )
    module, colon, attribute = name.partition(":")
    try:
        is_factory = is_known(name) or (bool(colon) and hasattr(import_module(module), attribute.partition(".")[0]))
    except InputError as error:
        raise EnvironmentUnavailable(f"Cannot make the environment {name!r}. {error}") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            given = {key: value for key, value in arguments.items() if key != WRAPPERS}
            env = resolve(name)(**given) if is_factory else gym.make(name, **given)
            for wrapper, options in arguments.get(WRAPPERS, ()):
                if wrapper not in REPEATABLE_WRAPPERS:
                    raise ValueError(f"{wrapper!r} is not one of {', '.join(REPEATABLE_WRAPPERS)}")
                env = getattr(gym.wrappers, wrapper)(env, **options)
    except (gym.error.Error, ImportError) as error:
        raise EnvironmentUnavailable(f"Cannot make the environment {name!r}: {error}") from None
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        if not arguments and not isinstance(error, TypeError):
            raise
        shown, cause = hide_arguments(arguments), repr(error)
        for key in (key for key in shown if HIDDEN in repr(shown[key])):
            cause = cause.replace(repr(arguments[key]), repr(shown[key])).replace(str(arguments[key]), HIDDEN)
        raise WrongArguments(f"The environment {name!r} cannot be made with the arguments {shown}: {cause}") from None
    if not isinstance(env, gym.Env) and not hasattr(env, "possible_agents"):
        raise InputError(f"{name!r} gave a {type(env).__name__}, not a Gymnasium or PettingZoo environment.")
    return env


def spaces_of(env: Any) -> dict[str, AgentSpaces]:
    if isinstance(env, gym.Env):
        return {SINGLE_AGENT: AgentSpaces(env.observation_space, env.action_space)}
    return {
        str(agent): AgentSpaces(env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents
    }
