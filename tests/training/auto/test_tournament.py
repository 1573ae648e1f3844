from types import SimpleNamespace

import pytest

import offline_rl as orl
from offline_rl.evaluation.statistics import around
from offline_rl.runs.selection_record import CandidateScore
from offline_rl.training.auto.field import Candidate
from offline_rl.training.auto.tournament import Tournament, rounds_for


def played(gains, by_rollouts=False, **remarks):
    """`gains` has each candidate's (value, margin) in each round. A candidate's family is its first letter."""
    field = [Candidate(name, orl.IQL(), name[0]) for name in gains if name != "clone"]
    tournament = Tournament(field, 1000, 0, [] if by_rollouts else [1], by_rollouts)

    def score(fits):
        (fit,) = fits.values()
        name = fit.candidate.name
        interval = around(*gains[name][[100, 300, 1000].index(fit.updates)])
        return CandidateScore(name=name, updates=fit.updates, score=interval, **remarks.get(name, {}))

    while tournament.pending_fits():
        tournament.finish_round(SimpleNamespace(score=score, log_breaks_a_limit=False))
    return tournament


def outcome(tournament):
    winner = tournament.winner()
    return winner and (winner.name, winner.updates)


def test_weak_candidates_stop_early_and_the_best_of_any_round_wins():
    gains = {
        "clone": [(0, 1)],
        "a1": [(5, 1), (9, 1), (7, 1)],
        "a2": [(4, 1)],
        "b": [(3, 1), (4, 1)],
        "c": [(2, 1)] * 2,
    }
    tournament = played(gains)
    assert [score.name for score in tournament.scores if score.updates == 300] == ["a1", "b", "c"]
    assert [score.name for score in tournament.scores if score.updates == 1000] == ["a1"]
    assert outcome(tournament) == ("a1", 300)


def test_the_lower_bound_decides_and_a_leader_that_has_stopped_improving_trains_no_longer():
    tournament = played({"clone": [(0, 1)] * 2, "a": [(9, 8)] * 2, "b": [(4, 1), (3.5, 1)]})
    assert outcome(tournament) == ("b", 100)
    assert max(score.updates for score in tournament.scores) == 300


@pytest.mark.parametrize("remark", [{"doubts": ["It drifts."]}, {"limits": "broken"}, {"limits": "unclear"}])
def test_a_candidate_that_is_doubted_or_may_break_a_limit_cannot_win(remark):
    assert outcome(played({"clone": [(0, 1)] * 2, "a": [(9, 1)] * 2, "b": [(0.9, 1)] * 2}, a=remark)) is None


def test_with_rollouts_the_clone_trains_as_long_as_any_and_is_the_bar():
    gains = {"clone": [(10, 1), (20, 1), (50, 1)], "a": [(30, 1), (40, 1), (45, 1)]}
    assert outcome(played(gains, by_rollouts=True)) is None


def test_a_short_job_has_fewer_rounds():
    assert [[length for length, _ in rounds_for(updates, False)] for updates in (5, 500)] == [[5], [150, 500]]
