"""Hooks into evaluation, recording and training."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from offline_rl.code_references import Configured, create
from offline_rl.errors import InputError, suggestion
from offline_rl.evaluation.rollouts.live_episode import LiveEpisode
from offline_rl.evaluation.rollouts.results import Evaluation
from offline_rl.fs.paths import AnyPath


@dataclass(frozen=True)
class Context:
    """The one argument of every hook. Fields that do not apply to a hook are None."""

    updates: int
    """How many updates the weights have had."""
    last_evaluation: Evaluation | None
    """The newest one that has finished: in `on_evaluate_end`, the one that just did."""
    env: Any = None
    env_index: int | None = None
    """Which of the runner's environments this is."""
    episode: LiveEpisode | None = None
    metrics: Mapping[str, float] | None = None
    checkpoint: AnyPath | None = None
    _logged: dict[str, list[float]] = field(default_factory=dict, repr=False)

    def log(self, name: str, value: float) -> None:
        """Reports a number. Those logged under one name in one evaluation, or one metrics row, are averaged."""
        self._logged.setdefault(str(name), []).append(float(value))


class Callback(Configured):
    """Hooks into rollouts and training: override those that you need. An exception in one stops the run."""

    def on_environment_created(self, context: Context) -> None:
        """Once for each of a runner's environments."""

    def on_episode_created(self, context: Context) -> None:
        """After the environment's last episode ended and before its reset: the time to reconfigure it."""

    def on_episode_start(self, context: Context) -> None:
        """After the reset."""

    def on_episode_step(self, context: Context) -> None:
        """After each step of the environment."""

    def on_episode_end(self, context: Context) -> None:
        """When every agent has finished."""

    def on_evaluate_start(self, context: Context) -> None:
        """Before an evaluation's first episode."""

    def on_evaluate_end(self, context: Context) -> None:
        """After an evaluation's last episode, with the result in `context.last_evaluation`."""

    def on_train_result(self, context: Context) -> None:
        """Before each row of metrics is written, with the row in `context.metrics`."""

    def on_checkpoint_saved(self, context: Context) -> None:
        """After a checkpoint is saved, with its folder in `context.checkpoint`."""


HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def as_callback(spec: Any) -> Callback:
    """Makes a callback from an instance, a class, `module:Class` or a mapping with a `type`."""
    if isinstance(spec, type) and issubclass(spec, Callback):
        spec = spec.type_name()
    callback: Callback = spec if isinstance(spec, Callback) else create(spec, Callback, {}, "callback")
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in HOOKS:
            raise InputError(f"{type(callback).__name__}.{name} would never be called. {suggestion(name, HOOKS)}")
    return callback


class CallbackList:
    """Calls a list of callbacks, and gathers what they log."""

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        self.callbacks = [as_callback(callback) for callback in callbacks]
        self._logged: dict[str, list[float]] = {}
        self.names = [type(callback).__name__ for callback in self.callbacks]
        self.updates = 0
        self.last_evaluation: Evaluation | None = None

    def call(self, hook: str, **fields: Any) -> None:
        for callback in self.callbacks:
            try:
                getattr(callback, hook)(Context(self.updates, self.last_evaluation, _logged=self._logged, **fields))
            except Exception as error:
                error.add_note(f"Raised in the callback {type(callback).__name__}.{hook}.")
                raise

    def for_runners(self) -> "CallbackList":
        """A copy with only the callbacks that a runner calls. The others may hold files, which cannot be pickled."""
        names = [name for name in HOOKS if name.startswith(("on_environment", "on_episode"))]
        hooks = CallbackList(
            callback
            for callback in self.callbacks
            if any(getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name) for name in names)
        )
        hooks.updates, hooks.last_evaluation = self.updates, self.last_evaluation
        return hooks

    def take_logged(self) -> dict[str, float]:
        """The mean of each logged metric. Clears them."""
        return {name: fmean(values) for name, values in self.take_values().items()}

    def take_values(self) -> dict[str, list[float]]:
        """Every logged value, by metric. Clears them."""
        values = dict(self._logged)
        self._logged.clear()
        return values

    def add_values(self, logged: Mapping[str, list[float]]) -> None:
        for name, values in logged.items():
            self._logged.setdefault(name, []).extend(values)
