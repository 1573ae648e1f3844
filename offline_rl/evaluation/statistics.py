"""All of the project's 95% intervals. SciPy is imported late, since that takes longer than most commands do."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

Numbers = NDArray[np.float64]

SPLITS = 4
"""How many times a set of episodes is split into random halves."""
_RESAMPLES, _MOST_GROUPS = 2000, 1000
_TRIMMING_COST = 1.1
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


def clipped(interval: Interval, least: float, most: float) -> Interval:
    value, low, high = np.clip([interval.value, interval.low, interval.high], least, most)
    return Interval(value=value, low=low, high=high)


def _students_t(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def bootstrap(columns: Numbers, statistic: Callable[[Numbers], Numbers]) -> list[Interval]:
    """Percentile intervals. `statistic` maps the sums of `columns` [columns, episodes] to [results, ...]."""
    from scipy import stats

    rng, values = np.random.default_rng(0), statistic(columns.sum(axis=1))
    if (count := columns.shape[1]) < 2:
        return [around(value, 0) for value in values]
    if count > _MOST_GROUPS:
        # Random groups of episodes resample as the episodes would, in bounded time.
        groups = rng.permutation(count) % _MOST_GROUPS
        columns = np.stack([np.bincount(groups, column) for column in columns])

    def resampled(picked: NDArray[np.int64], axis: int) -> Numbers:
        return statistic(columns[:, picked].sum(axis=axis))

    episodes = (np.arange(columns.shape[1]),)
    result = stats.bootstrap(episodes, resampled, n_resamples=_RESAMPLES, vectorized=True, method="percentile", rng=rng)
    lows, highs = np.asarray(result.confidence_interval)
    return [Interval(value=value, low=low, high=high) for value, low, high in zip(values, lows, highs, strict=True)]


def of_mean(values: ArrayLike) -> Interval:
    column = np.asarray(values, float)
    return bootstrap(np.stack([column, np.ones_like(column)]), lambda sums: sums[:1] / sums[1:])[0]


def margin_of_mean(deviation: float, count: int) -> float:
    """Student's, from a sample's standard deviation. A single value has none."""
    return _students_t(count - 1) * deviation / math.sqrt(count) if count > 1 else 0.0


def cross_fitting_splits(episodes: int) -> NDArray[np.bool_]:
    """[2 * SPLITS, episodes], the same every time. Rows m and m + SPLITS are the two halves of one split."""
    rng = np.random.default_rng(0)
    first = np.stack([rng.permutation(episodes) % 2 == 0 for _ in range(SPLITS)])
    return np.concatenate([first, ~first])


class SplitErrors(BaseModel):
    """What an estimate's interval is made of. Two estimates from the same episodes can be compared by these."""

    sampling: list[float]
    """For each split, half the difference between its halves' estimates. That varies as the whole's estimate does."""
    shared: float = 0.0
    """An allowance for what all halves get wrong alike."""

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
    return margin * _TRIMMING_COST if len(values) >= 4 else margin


def interquartile_mean(values: Sequence[float]) -> float:
    """Without the lowest and the highest quarter, each rounded down."""
    from scipy import stats

    return float(stats.trim_mean(values, 0.25))


def over_seeds(scores: Sequence[Interval]) -> Interval:
    """The seeds were judged by the same episodes, whose luck is common to all and does not average out."""
    if len(scores) == 1:
        return scores[0]
    values = [score.value for score in scores]
    common = float(np.mean([score.margin for score in scores]))
    return around(interquartile_mean(values), math.hypot(_seed_margin(values), common))


def paired_difference(
    first: Sequence[tuple[float, SplitErrors]], second: Sequence[tuple[float, SplitErrors]]
) -> Interval:
    """Between two jobs, each with a score per seed. The luck of the episodes cancels where it is common to both."""
    values = [[value for value, _ in job] for job in (first, second)]
    sampling = [np.mean([errors.sampling for _, errors in job], axis=0) for job in (first, second)]
    noise = SplitErrors(sampling=(sampling[0] - sampling[1]).tolist()).sampling_margin
    shared = max(errors.shared for _, errors in (*first, *second))
    margin = math.hypot(noise, *map(_seed_margin, values)) + shared
    return around(interquartile_mean(values[0]) - interquartile_mean(values[1]), margin)


def episodes_to_settle(gain: Interval, episodes: int) -> int | None:
    """How many in all would, four times in five, put 0 outside the interval if the gain is as estimated."""
    from scipy.special import ndtri

    if gain.value == 0:
        return None
    margins = 1 + float(ndtri(0.8) / ndtri(0.975))
    return math.ceil(episodes * min(margins * gain.margin / abs(gain.value), 1e6) ** 2)
