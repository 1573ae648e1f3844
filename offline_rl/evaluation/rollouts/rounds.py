"""An evaluation as rounds of episodes, which come out the same wherever they are played."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.evaluation.rollouts.results import Evaluation, Score, score, scores_by_tag


@dataclass(frozen=True)
class Played:
    total_reward: float
    steps: int
    tags: dict[str, Any]
    by_module: dict[str, float]
    discounted: dict[str, list[float]]
    """By module, for each of its agents."""


@dataclass(frozen=True)
class Round:
    episodes: list[Played]
    logged: dict[str, list[float]]


def rounds_of(episodes: int, envs: int) -> list[range]:
    """The episodes that share a batch. Batches round their sums differently, so runners must not decide this."""
    return [range(first, min(first + envs, episodes)) for first in range(0, episodes, envs)]


def begin(hooks: CallbackList, updates: int) -> Round:
    hooks.updates = updates
    hooks.call("on_evaluate_start")
    return Round([], hooks.take_values())


def conclude(hooks: CallbackList, updates: int, rounds: Sequence[Round], conditions: Mapping[str, Any]) -> Evaluation:
    played = [episode for own in rounds for episode in own.episodes]
    returns = [episode.total_reward for episode in played]
    for own in rounds:
        hooks.add_values(own.logged)
    discounted = {name: [value for own in played for value in own.discounted[name]] for name in played[0].by_module}
    hooks.updates = updates
    hooks.last_evaluation = evaluation = Evaluation(
        **score(returns),
        **conditions,
        updates=updates,
        callbacks=hooks.names,
        returns=returns,
        mean_length=sum(episode.steps for episode in played) / len(played),
        max_length=max(episode.steps for episode in played),
        modules={name: Score(**score([own.by_module[name] for own in played])) for name in played[0].by_module},
        discounted_returns={name: fmean(values) for name, values in discounted.items() if values},
        tags=scores_by_tag([episode.tags for episode in played], returns),
        metrics=hooks.take_logged(),
    )
    hooks.call("on_evaluate_end")
    evaluation.metrics |= hooks.take_logged()
    return evaluation
