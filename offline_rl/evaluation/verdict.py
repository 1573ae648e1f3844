"""The verdict on whether a policy is better than the log or than another policy, and its wording."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from pydantic import BaseModel

from offline_rl.evaluation.statistics import Interval, episodes_to_settle, rescaled
from offline_rl.formatting import number
from offline_rl.storage.continuing_task_detection import group_codes, is_running_log
from offline_rl.storage.dataset import Dataset
from offline_rl.time_parsing import duration_in_microseconds

VerdictMeasure = Literal["return", "reward_per_step"]

_PERIODS = {"1min": "a minute", "1h": "an hour", "1d": "a day", "1w": "a week"}
_MAX_EPISODE_FACTOR = 100
"""Advice to collect more than this many times the current episodes would be useless, so none is given."""


class Verdict(BaseModel):
    """Whether a policy is better than the one that made the log, or than another."""

    decision: Literal["better", "worse", "unclear"]
    against: str = "log"
    """What the policy was compared with: the log, or the name of another policy."""
    measure: VerdictMeasure
    """An episode's return, or for a running log the reward per step in the long run."""
    gain: Interval | None
    """Undiscounted, in the log's units. None if no estimate can be trusted."""
    reasons: list[str]
    """Why it is unclear, and what would settle it."""


class VerdictTerms(BaseModel):
    """The units and words in which a gain is reported."""

    measure: VerdictMeasure = "return"
    costs: bool = False
    """Whether every return is a cost, so that a gain is a saving."""
    period: str | None = None
    """A running log's period in words, such as `a day`."""
    period_steps: int = 1

    @classmethod
    def of(cls, dataset: Dataset, presumed_running: bool = False) -> "VerdictTerms":
        max_return = pc.max(dataset.index["return"]).as_py()
        costs = max_return is not None and max_return <= 0
        if not is_running_log(dataset, presumed_running):
            return cls(costs=costs)
        options = dataset.manifest.origin.get("options") or {}
        lengths = dataset.index["length"].to_numpy()
        # Outages and the log's two ends leave some periods short.
        steps = int(np.quantile(lengths, 0.75, method="higher"))
        period = f"per {steps:,} steps"
        episode_every = options.get("episode_every")
        if episode_every not in (None, "row"):
            period_names = {duration_in_microseconds(text): words for text, words in _PERIODS.items()}
            period = period_names.get(duration_in_microseconds(episode_every), f"every {episode_every}")
        if group_codes(dataset.index).any():
            period += " in each group"
        return cls(measure="reward_per_step", costs=costs, period=period, period_steps=steps)


def unclear(measure: VerdictMeasure, *reasons: str) -> Verdict:
    return Verdict(decision="unclear", measure=measure, gain=None, reasons=list(dict.fromkeys(reasons)))


def decide(measure: VerdictMeasure, gain: Interval, advice: Sequence[str]) -> Verdict:
    """The verdict for a trusted gain. `advice` becomes its reasons if the interval contains 0."""
    if gain.low > 0 or gain.high < 0:
        return Verdict(decision="better" if gain.low > 0 else "worse", measure=measure, gain=gain, reasons=[])
    return Verdict(decision="unclear", measure=measure, gain=gain, reasons=list(advice))


def more_episodes(gain: Interval, episodes: int, kind: str) -> str:
    needed = episodes_to_settle(gain, episodes)
    if needed is None or needed > _MAX_EPISODE_FACTOR * episodes:
        return f"Any difference is so small that even {_MAX_EPISODE_FACTOR} times as many {kind} would hardly show it."
    more = max(needed - episodes, 1)
    # Rounds up to two significant digits.
    unit = 10 ** max(len(str(more)) - 2, 0)
    rounded = int(math.ceil(more / unit) * unit)
    return f"The interval holds 0. If the gain is as estimated, about {rounded:,} more {kind} would settle it."


def _amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else number(value)


def _gain_text(gain: Interval, terms: VerdictTerms, lost: bool) -> str:
    if lost:
        gain = rescaled(gain, -1)
        verb = "costs a further" if terms.costs else "loses"
    else:
        verb = "saves" if terms.costs else "gains"
    per_period = rescaled(gain, terms.period_steps)
    text = f"it {verb} {_amount(per_period.value)} {terms.period or 'per episode'}"
    text += f", {_amount(per_period.low)} to {_amount(per_period.high)}"
    return text if terms.period is None else f"{text} ({_amount(gain.value)} per step, in the long run)"


def verdict_sentence(verdict: Verdict, terms: VerdictTerms) -> str:
    """The verdict as one sentence, which includes only its first reason."""
    openings = {"better": "Better", "worse": "Worse", "unclear": "Unclear whether it is better"}
    opening = f"{openings[verdict.decision]} than {'the log' if verdict.against == 'log' else verdict.against}"
    clauses = [] if verdict.gain is None else [_gain_text(verdict.gain, terms, verdict.gain.value < 0)]
    if verdict.reasons:
        clauses += [as_clause(sentence) for sentence in verdict.reasons[0].rstrip(".").split(". ")]
    return f"{opening}: {'; '.join(clauses)}."


def as_clause(sentence: str) -> str:
    """Lowers the first letter, unless it is a symbol such as Q."""
    starts_with_symbol = sentence[1:2] == " " and sentence[0] != "A"
    return sentence if starts_with_symbol else sentence[:1].lower() + sentence[1:]
