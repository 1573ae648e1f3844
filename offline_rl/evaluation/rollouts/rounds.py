"""Splits an evaluation into rounds of episodes, whose results are the same on any runner, and merges them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from offline_rl.evaluation.rollouts.callbacks import CallbackList
from offline_rl.evaluation.rollouts.results import Evaluation, Score, score, scores_by_tag


@dataclass(frozen=True)
class EpisodeSummary:
    total_reward: float
    steps: int
    tags: dict[str, Any]
    module_returns: dict[str, float]
    discounted_returns: dict[str, list[float]]
    """For each module, the discounted return of each of its agents."""


@dataclass(frozen=True)
class Round:
    episodes: list[EpisodeSummary]
    logged_values: dict[str, list[float]]


def split_into_rounds(episodes: int, envs: int) -> list[range]:
    """The episodes that share a batch. Batching affects float rounding, so it must not depend on the runners."""
    return [range(first, min(first + envs, episodes)) for first in range(0, episodes, envs)]


def begin_evaluation(hooks: CallbackList, updates: int) -> Round:
    hooks.updates = updates
    hooks.call("on_evaluate_start")
    return Round([], hooks.take_values())


def conclude_evaluation(
    hooks: CallbackList, updates: int, rounds: Sequence[Round], conditions: Mapping[str, Any]
) -> Evaluation:
    episodes = [episode for round_ in rounds for episode in round_.episodes]
    returns = [episode.total_reward for episode in episodes]
    for round_ in rounds:
        hooks.add_values(round_.logged_values)
    modules = list(episodes[0].module_returns)
    discounted = {
        name: [value for episode in episodes for value in episode.discounted_returns[name]] for name in modules
    }
    hooks.updates = updates
    hooks.last_evaluation = evaluation = Evaluation(
        **score(returns),
        **conditions,
        updates=updates,
        callbacks=hooks.names,
        returns=returns,
        mean_length=sum(episode.steps for episode in episodes) / len(episodes),
        max_length=max(episode.steps for episode in episodes),
        modules={name: Score(**score([episode.module_returns[name] for episode in episodes])) for name in modules},
        discounted_returns={name: fmean(values) for name, values in discounted.items() if values},
        tags=scores_by_tag([episode.tags for episode in episodes], returns),
        metrics=hooks.take_logged(),
    )
    hooks.call("on_evaluate_end")
    evaluation.metrics |= hooks.take_logged()
    return evaluation
