"""What a run of `algorithm: auto` tried, and why it kept the policy that it did."""

from typing import Any, Literal, get_args

from pydantic import BaseModel

from offline_rl.evaluation.statistics import Interval

LimitState = Literal["surely kept", "kept", "unclear", "broken"]
LIMIT_STATES: tuple[LimitState, ...] = get_args(LimitState)
"""From the best to the worst."""


class CandidateScore(BaseModel):
    """One candidate after one round."""

    name: str
    updates: int
    score: Interval | None
    """In the selection's measure. None if the candidate could not be scored."""
    doubts: list[str] = []
    outcomes: dict[str, Interval] = {}
    """The estimated level of each outcome that has a limit."""
    limits: LimitState = "surely kept"
    """The worst case among them. `kept` is within the tolerance of the limit `log`, and `surely kept` without it."""


class Selection(BaseModel):
    winner: str
    algorithm: dict[str, Any]
    """The winner's settings, as a job's `algorithm`."""
    fell_back: bool
    """Whether the policy is a clone for want of a better one."""
    reason: str
    measure: Literal["gain", "return", "energy score"] | None = None
    """None if nothing was scored. A gain over the log in the verdict's measure, the return of rollouts, or between
    clones the energy score on held-out actions, of which the lowest is best."""
    episodes: int = 0
    """How many episodes the scores come from."""
    verdict_episodes: int | None = None
    """If the verdict is cross-fitted, how many episodes it comes from."""
    field: list[CandidateScore] = []
