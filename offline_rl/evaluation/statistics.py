"""All of the project's 95% intervals. SciPy is imported lazily, since its import outlasts most commands."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

Numbers = NDArray[np.float64]

SPLITS = 4
"""How many times a set of episodes is split into random halves."""
MIN_EVENTS = 10
_RESAMPLES = 2000
_MAX_GROUPS = 1000
_IQM_ERROR_RATIO = 1.1
"""The standard error of an interquartile mean over that of a mean, for normal values."""


class Interval(BaseModel):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    def overlaps(self, other: "Interval") -> bool:
        return self.low <= other.high and other.low <= self.high


def around(value: float, margin: float) -> Interval:
    return Interval(value=value, low=value - margin, high=value + margin)


def rescaled(interval: Interval, factor: float = 1, shift: float = 0) -> Interval:
    value, *ends = (number * factor + shift for number in (interval.value, interval.low, interval.high))
    return Interval(value=value, low=min(ends), high=max(ends))


def widened(interval: Interval, margin: float) -> Interval:
    return Interval(value=interval.value, low=interval.low - margin, high=interval.high + margin)


def clipped(interval: Interval, minimum: float, maximum: float) -> Interval:
    value, low, high = np.clip([interval.value, interval.low, interval.high], minimum, maximum)
    return Interval(value=value, low=low, high=high)


def _students_t(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def bootstrap(columns: Numbers, statistic: Callable[[Numbers], Numbers]) -> list[Interval]:
    """Percentile intervals. `statistic` maps the sums of `columns` [columns, episodes] to [results, ...]."""
    from scipy import stats

    rng = np.random.default_rng(0)
    values = statistic(columns.sum(axis=1))
    count = columns.shape[1]
    if count < 2:
        return [around(value, 0) for value in values]
    if count > _MAX_GROUPS:
        # Resampling random groups of episodes gives the same interval as resampling episodes, in bounded time.
        groups = rng.permutation(count) % _MAX_GROUPS
        columns = np.stack([np.bincount(groups, column) for column in columns])

    def resampled(indices: NDArray[np.int64], axis: int) -> Numbers:
        return statistic(columns[:, indices].sum(axis=axis))

    episodes = (np.arange(columns.shape[1]),)
    result = stats.bootstrap(episodes, resampled, n_resamples=_RESAMPLES, vectorized=True, method="percentile", rng=rng)
    lows, highs = np.asarray(result.confidence_interval)
    return [Interval(value=value, low=low, high=high) for value, low, high in zip(values, lows, highs, strict=True)]


def mean_interval(values: ArrayLike) -> Interval:
    column = np.asarray(values, float)
    return bootstrap(np.stack([column, np.ones_like(column)]), lambda sums: sums[:1] / sums[1:])[0]


def margin_of_mean(deviation: float, count: int) -> float:
    """Half the width of Student's t interval, from a sample's standard deviation. 0 for a single value."""
    return _students_t(count - 1) * deviation / math.sqrt(count) if count > 1 else 0.0


def rare_event_margin(values: Numbers, events: int, trials: float) -> float:
    """How far a mean may be off if only a few of its `trials` showed an event, which is a value other than 0.

    Resampling cannot show what was never seen. By the rule of three, three more events could well have come.
    """
    if events >= MIN_EVENTS or not values.any():
        return 0.0
    return 3 * float(np.abs(values[values != 0]).mean()) / max(trials, 1)


def cross_fitting_splits(episodes: int) -> NDArray[np.bool_]:
    """[2 * SPLITS, episodes], the same every time. Rows m and m + SPLITS are the two halves of one split."""
    rng = np.random.default_rng(0)
    first = np.stack([rng.permutation(episodes) % 2 == 0 for _ in range(SPLITS)])
    return np.concatenate([first, ~first])


class SplitErrors(BaseModel):
    """The error terms behind an estimate's interval. They allow a paired comparison on the same episodes."""

    sampling: list[float]
    """For each split, half the difference between its halves' estimates, which has the full estimate's variance."""
    shared: float = 0.0
    """An allowance for bias that all halves share."""

    @classmethod
    def from_halves(cls, estimates: Numbers, shared: float = 0.0) -> "SplitErrors":
        return cls(sampling=((estimates[:SPLITS] - estimates[SPLITS:]) / 2).tolist(), shared=shared)

    @property
    def sampling_margin(self) -> float:
        return _students_t(SPLITS) * math.sqrt(np.mean(np.square(self.sampling)))

    @property
    def margin(self) -> float:
        return self.sampling_margin + self.shared


def _seed_margin(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0.0
    margin = margin_of_mean(float(np.std(values, ddof=1)), len(values))
    return margin * _IQM_ERROR_RATIO if len(values) >= 4 else margin


def interquartile_mean(values: Sequence[float]) -> float:
    """The mean without the lowest and the highest quarter of the values, each rounded down."""
    from scipy import stats

    return float(stats.trim_mean(values, 0.25))


def over_seeds(scores: Sequence[Interval]) -> Interval:
    """The seeds' interquartile mean. They share their episodes, so that sampling error does not average out."""
    if len(scores) == 1:
        return scores[0]
    values = [score.value for score in scores]
    shared_margin = float(np.mean([score.margin for score in scores]))
    return around(interquartile_mean(values), math.hypot(_seed_margin(values), shared_margin))


def paired_difference(
    first: Sequence[tuple[float, SplitErrors]], second: Sequence[tuple[float, SplitErrors]]
) -> Interval:
    """The first job's score minus the second's, from a score per seed. Sampling error that both share cancels."""
    values = [[value for value, _ in job] for job in (first, second)]
    sampling = [np.mean([errors.sampling for _, errors in job], axis=0) for job in (first, second)]
    noise = SplitErrors(sampling=(sampling[0] - sampling[1]).tolist()).sampling_margin
    shared = max(errors.shared for _, errors in (*first, *second))
    margin = math.hypot(noise, *map(_seed_margin, values)) + shared
    return around(interquartile_mean(values[0]) - interquartile_mean(values[1]), margin)


def episodes_to_settle(gain: Interval, episodes: int) -> int | None:
    """The total number of episodes that gives 80% power to exclude 0, if the gain is as estimated."""
    from scipy.special import ndtri

    if gain.value == 0:
        return None
    margins = 1 + float(ndtri(0.8) / ndtri(0.975))
    return math.ceil(episodes * min(margins * gain.margin / abs(gain.value), 1e6) ** 2)
