"""The results of evaluation by rollouts, as they are stored and reported."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from offline_rl.evaluation.statistics import mean_interval
from offline_rl.secret_redaction import hide_arguments


class Score(BaseModel):
    """A mean return, with its 95% percentile bootstrap interval over episodes."""

    episodes: int
    mean_return: float
    low: float
    high: float


class TagScore(Score):
    value: Any


class Evaluation(Score):
    """What rollouts say about a policy. With several agents, an episode's return is the sum of theirs."""

    updates: int
    """The update count of the evaluated weights."""
    env: str
    env_args: Annotated[dict[str, Any], AfterValidator(hide_arguments)]
    max_steps: int | None
    callbacks: list[str]
    seed: int
    returns: list[float]
    mean_length: float
    max_length: int | None = None
    """None in runs of format 1."""
    modules: dict[str, Score]
    """For each module, the summed return of its agents."""
    discounted_returns: dict[str, float]
    """For each module, the mean over its agents' trajectories: what its Q-values should predict."""
    tags: dict[str, list[TagScore]]
    metrics: dict[str, float]
    """The means of what callbacks logged."""
    asked_by: str | None = None
    """If training made it, a digest of the job's `evaluation` settings."""

    @property
    def conditions(self) -> object:
        """What must be equal for two evaluations to be comparable."""
        return self.env, self.env_args, self.max_steps, self.callbacks


def score(returns: Sequence[float]) -> dict[str, Any]:
    mean = mean_interval(returns)
    return {"episodes": len(returns), "mean_return": mean.value, "low": mean.low, "high": mean.high}


def scores_by_tag(tags: Sequence[dict[str, Any]], returns: Sequence[float]) -> dict[str, list[TagScore]]:
    groups: dict[str, dict[str, list[float]]] = {}
    for episode_tags, episode_return in zip(tags, returns, strict=True):
        for name, value in episode_tags.items():
            text = json.dumps(value, default=_to_json)
            groups.setdefault(str(name), {}).setdefault(text, []).append(episode_return)
    return {
        name: [TagScore(value=json.loads(text), **score(tag_returns)) for text, tag_returns in by_value.items()]
        for name, by_value in groups.items()
    }


def _to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
