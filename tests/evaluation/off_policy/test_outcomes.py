"""Estimates of outcome columns, and limits on them."""

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl
from offline_rl.evaluation.limits import OutcomeEstimate
from offline_rl.evaluation.statistics import around
from offline_rl.runs.verdicts import verdict_fields
from support import lending, reservoir
from support.data import dataset_of, episode, small_job
from support.environments import COUNTDOWN
from support.lending import WITHOUT_MODELS, bold, careful


def outcome(change, margin, *doubts):
    intervals = {"logged": around(10, 1), "policy": around(10 + change, margin), "change": around(change, margin)}
    return OutcomeEstimate(**intervals, tolerance=2, doubts=list(doubts))


@pytest.mark.parametrize(
    ("estimate", "limit", "status"),
    [
        (outcome(0.5, 1), "log", "kept"),
        (outcome(1.2, 0.5), "log", "broken"),
        (outcome(-1, 5), "log", "unclear"),
        (outcome(-5, 1, "Too few."), "log", "unclear"),
        (outcome(0, 1), 11, "kept"),
        (outcome(0, 1), 10.5, "unclear"),
        (outcome(0, 1), 8, "broken"),
    ],
)
def test_a_limit_is_kept_or_broken_only_if_the_interval_shows_it(estimate, limit, status):
    assert estimate.status_under(limit) == status


def test_a_broken_limit_rules_out_better_for_a_run_and_once_it_is_promoted(cli):
    run = lending.run_of(bold, limits={"defaults": "log"})
    log = lending.imported(lending.frame(3000))
    printed = cli("evaluate", run.path, "--dataset", "log", "--max-seconds", 1e-3).out
    assert "log: broken" in printed
    summary = orl.Run(run.path).summary()
    verdict, defaults = summary["verdict"], summary["assessment"]["outcomes"]["defaults"]
    assert (verdict["decision"], verdict["gain"]["low"] > 0) == ("unclear", True)
    assert verdict["reasons"][0].startswith("It breaks the limit on defaults: it adds 0.0")
    assert defaults["policy"]["low"] < 0.15 < defaults["policy"]["high"]
    assert '<b class="doubt">broken</b>' in (run.path / "report.html").read_text()
    orl.promote(run, name="deployed", force=True)
    assert orl.estimate("deployed", log, **WITHOUT_MODELS).outcomes["defaults"].status == "broken"


def test_a_policy_that_avoids_an_outcome_keeps_the_limit_though_it_is_never_seen():
    log = lending.imported(lending.frame(600))
    assessment = orl.estimate(careful, log, limits={"defaults": 0.04}, **WITHOUT_MODELS)
    defaults = assessment.outcomes["defaults"]
    assert (assessment.verdict.decision, defaults.status, defaults.doubts) == ("better", "kept", [])
    assert defaults.policy.high >= 3 / 600


def test_a_limit_must_name_an_outcome_and_be_a_number_or_log():
    log = lending.imported(lending.frame(20))
    with pytest.raises(orl.InputError, match=r"'default', which is not an outcome of log@1\. Did you mean 'defaults'"):
        orl.estimate(careful, log, limits={"default": 1})
    with pytest.raises(orl.InputError, match=r"limits\.defaults"):
        orl.estimate(careful, log, limits={"defaults": "few"})


def test_rollouts_make_it_better_only_once_the_log_shows_its_limits_kept():
    logged = dataset_of(*[episode(range(4), rewards=[0, 0, 0])] * 3)
    run = orl.train(small_job(logged, evaluation={"env": COUNTDOWN, "episodes": 5}))
    record = run.record.model_copy(update={"job": run.record.job | {"limits": {"wear": "log"}}})
    unchecked = verdict_fields(record, run.evaluation, None)["verdict"]
    assert (unchecked["decision"], "wear has not been checked" in unchecked["reasons"][0]) == ("unclear", True)
    assessment = orl.estimate(run, logged, fqe_updates=1)
    for wear, decision in ((outcome(0, 1), "better"), (outcome(5, 1), "unclear"), (outcome(0, 1, "No."), "unclear")):
        assessment.outcomes = {"wear": wear}
        assert verdict_fields(record, run.evaluation, assessment)["verdict"]["decision"] == decision


def test_an_outcome_is_summed_over_episodes_that_may_end_early():
    # A push earns 1, wears by 2, and ends the episode half of the time. Episodes are cut off after 3 steps.
    rng, rows = np.random.default_rng(0), []
    for number in range(600):
        for step in range(3):
            push = int(rng.random() < 0.5)
            ends = bool(push and rng.random() < 0.5)
            rows.append((number, step, push, push, 2.0 * push, 0.0, ends, step == 2 and not ends))
            if ends:
                break
    log = pd.DataFrame(rows, columns=["episode", "obs", "action", "reward", "wear", "fires", "terminated", "truncated"])
    dataset = orl.import_dataset(log.assign(action_prob=0.5), name="log", columns={"outcome": "wear,fires"})
    assessment = orl.estimate(lambda observation: 1, dataset, limits={"fires": "log"})
    wear, fires = assessment.outcomes.values()
    assert wear.logged.value == pytest.approx(log.wear.sum() / 600)
    assert wear.doubts == []
    assert 3 < wear.policy.low < 2 * (1 + 0.5 + 0.25) < wear.policy.high < 4
    assert wear.change.value == pytest.approx(2 * assessment.verdict.gain.value, rel=0.1)
    assert (fires.policy.high, fires.status) == (0, "kept")


@pytest.mark.slow
def test_in_a_running_log_an_outcome_is_its_mean_per_step_in_the_long_run():
    def with_shortfall(log):
        return log.assign(shortfall=(39 - log.level).clip(lower=0))

    def lower(level, price, rng):
        return 3 + 0.1 * (38.5 - level)

    columns = reservoir.COLUMNS | {"outcome": "shortfall"}
    options = {"columns": columns, "episode_every": "1d", "action_space": "box:0:6"}
    log = orl.import_dataset(with_shortfall(reservoir.frame()), name="log", **options)
    truth = with_shortfall(reservoir.frame(lower, days=60, seed=5)).shortfall.mean()
    estimate = orl.estimate(lambda row: lower(row["level"], None, None), log, fqe_updates=1).outcomes["shortfall"]
    assert estimate.policy.low < truth < estimate.policy.high
    assert estimate.policy.value == pytest.approx(truth, rel=0.25)
