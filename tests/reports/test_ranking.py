"""The ranking of runs, and its confidence intervals."""

import numpy as np
import pytest

import offline_rl as orl
from offline_rl.evaluation.off_policy.evaluator import OffPolicyEvaluator
from offline_rl.evaluation.statistics import around, over_seeds
from offline_rl.reports.comparison import comparison
from offline_rl.runs.writer import RunWriter
from support import tabular
from support.data import small_job

QUICK = {"fqe_updates": 1}


def train_bc(dataset, **evaluation):
    settings = {"rank_by": "wis", "estimates": QUICK, **evaluation}
    return orl.train(small_job(dataset, {"name": "bc", "learning_rate": 0.05}, 60, evaluation=settings))


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_interval_over_seeds_covers_the_jobs_true_score(seeds):
    scores = np.random.default_rng(0).normal(size=(1000, seeds))
    intervals = [over_seeds([around(score, 0.01) for score in job]) for job in scores]
    assert 0.93 <= np.mean([interval.low <= 0 <= interval.high for interval in intervals]) <= 0.98


@pytest.mark.slow
def test_a_doubted_score_does_not_outrank_a_trusted_one():
    held_out = tabular.log(2000, 0, name="held")
    good = train_bc(held_out, holdout=held_out)
    poor = train_bc(tabular.log(100, 1, np.eye(2)[[1, 0, 0, 0]], "poor"), holdout=held_out)
    first, second = comparison([good, poor])["groups"]
    assert (first["runs"], first["doubted"], second["doubted"]) == ([str(poor.path)], False, True)
    assert first["score"]["value"] < second["score"]["value"]
    assert (good.record.best.doubted, poor.record.best.doubted) == (True, False)


def test_a_doubted_checkpoint_does_not_become_the_best(monkeypatch):
    scores = iter([(1, []), (9, ["Too few."]), (0, [])])
    assess = OffPolicyEvaluator.assess

    def scripted(self, *arguments):
        assessment = assess(self, *arguments)
        estimate = assessment.estimates["wis"]
        estimate.value, estimate.doubts = next(scores)
        return assessment

    monkeypatch.setattr(OffPolicyEvaluator, "assess", scripted)
    run = train_bc(tabular.log(60, 0), holdout=0.5, every=20)
    assert (run.record.best.value, orl.load_policy(run.path / "best").updates) == (1, 20)


@pytest.mark.slow
def test_runs_with_their_own_holdouts_are_paired_on_a_dataset_that_both_were_evaluated_on():
    tables = {"good": tabular.GOOD, "poor": 1 - tabular.GOOD}
    runs = [train_bc(tabular.log(100, 1, table, name), holdout=0.2) for name, table in tables.items()]
    assert not comparison(runs)["same_conditions"]
    tabular.log(1500, 0, name="new")
    good, poor = (orl.estimate(run, "new").estimates["wis"].value for run in runs)
    compared = comparison(runs)
    (pair,) = compared["pairs"]
    assert (compared["same_conditions"], compared["one_seed"], pair["first"]) == (
        True,
        True,
        compared["groups"][0]["label"],
    )
    assert 0 < pair["difference"]["low"] < pair["difference"]["value"] == pytest.approx(good - poor)
    assert "ranks policies and not algorithms" in orl.report(*runs).read_text()


def test_a_run_that_breaks_a_limit_does_not_win():
    held_out = tabular.log(300, 0, name="held")
    runs = [train_bc(tabular.log(100, seed, name=f"log{seed}"), holdout=held_out, rank_by="loss") for seed in (1, 2)]
    leader = orl.Run(comparison(runs)["winner"])
    one = around(1, 0.1)
    broken = {"leaks": orl.OutcomeEstimate(logged=one, policy=one, change=one, limit=0, status="broken")}
    RunWriter(leader.path).add_assessment(leader.assessment.model_copy(update={"outcomes": broken}))
    assert comparison(runs)["winner"] not in (None, str(leader.path))
    assert "It alone breaks no limit" in orl.report(*runs).read_text()
