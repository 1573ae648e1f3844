"""Nothing that a policy or its ancestors were trained on counts towards its verdict."""

import shutil

import numpy as np
import pandas as pd
import pytest

import offline_rl as orl
from offline_rl.evaluation.off_policy.holdout import split_holdout
from offline_rl.evaluation.off_policy.training_overlap import repeated_steps, row_hashes
from offline_rl.training.auto import scoring
from support import reservoir, tabular
from support.data import small_job

QUICK = {"fqe_updates": 1}


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    contexts = rng.normal(size=count)
    return pd.DataFrame({"obs": contexts, "action": 1 * (contexts > 0), "reward": 1.0, "action_prob": 0.5})


def leak_summary(run, frame, name="judged"):
    assessment = orl.estimate(run, orl.import_dataset(frame, name=name), **QUICK)
    return assessment.episodes, assessment.left_out, assessment.trained_on


def test_training_rows_are_recognised_in_another_order_and_with_other_rewards():
    run = orl.train(small_job(orl.import_dataset(rows(100), name="early")))
    assert leak_summary(run, rows(100).assign(reward=2.0)[::-1]) == (100, 0, True)
    verdict = orl.Run(run.path).summary()["verdict"]
    assert (verdict["decision"], verdict["gain"]) == ("unclear", None)
    assert "trained on these episodes" in verdict["reasons"][0]
    assert leak_summary(run, rows(400).sample(frac=1, random_state=0)) == (300, 100, False)
    assert leak_summary(run, rows(400, seed=1)) == (400, 0, False)
    assert orl.Run(run.path).assessment.dataset == "judged@2"


def test_a_running_log_is_recognised_when_it_is_cut_into_other_episodes():
    run = orl.train(small_job(reservoir.log(days=2)))
    longer = orl.import_dataset(reservoir.frame(days=3), name="cut", columns=reservoir.COLUMNS, episode_every="12h")
    assessment = orl.estimate(run, longer, max_seconds=1e-3)
    assert (assessment.episodes, assessment.left_out) == (8 * 2, 8 * 4)


def test_steps_that_repeat_by_chance_are_not_taken_for_training_data():
    rng = np.random.default_rng(0)
    earlier, fresh = (row_hashes(rng.integers(3, size=(3000, 2)).astype("f")) for _ in range(2))
    trained = np.arange(3000) < 2000
    assert not repeated_steps(fresh, earlier, trained).any()
    repeated = repeated_steps(np.concatenate([earlier[1500:], fresh]), earlier, trained)
    assert np.flatnonzero(repeated[:1500]).tolist() == list(range(500))
    assert repeated[1500:].mean() < 0.01


def test_no_episode_of_a_fresh_log_with_few_states_is_left_out():
    assessment = orl.estimate(tabular.run_of(tabular.GOOD), tabular.log(300, 0, tabular.GOOD), **QUICK)
    assert (assessment.episodes, assessment.trained_on) == (300, False)


@pytest.mark.parametrize("subfolder", ["", "policy", "checkpoints/000000005"])
def test_what_any_ancestor_trained_on_is_left_out(subfolder):
    dataset = orl.import_dataset(rows(400), name="data")

    def train(holdout, init=None, data=dataset):
        evaluation = {"holdout": holdout, "estimates": QUICK} if holdout else {}
        return orl.train(small_job(data, init=init, evaluation=evaluation))

    first = train(0.25)
    second = train(None, first.path / subfolder, orl.import_dataset(rows(50, seed=1), name="other"))
    third = train(0.5, second)
    assert (third.assessment.episodes, third.assessment.trained_on) == (first.assessment.episodes, False)
    assert third.assessment.left_out > 50


def test_a_holdout_that_an_ancestor_saw_whole_gives_no_gain_and_ranks_nothing():
    dataset = orl.import_dataset(rows(400), name="data")
    evaluation = {"holdout": 0.5, "rank_by": "is", "estimates": QUICK}
    run = orl.train(small_job(dataset, init=orl.train(small_job(dataset)), evaluation=evaluation))
    assert (run.assessment.trained_on, run.summary()["verdict"]["gain"], run.record.best.doubted) == (True, None, True)


def test_a_few_repeats_within_the_training_data_do_not_hide_it():
    steps = row_hashes(np.random.default_rng(0).normal(size=(2000, 3)).astype("f"))
    earlier = np.concatenate([steps[:1000], steps[:20]])
    repeated = repeated_steps(steps, earlier, np.arange(1020) >= 10)
    assert np.flatnonzero(repeated).tolist() == list(range(1000))


def test_copies_of_training_episodes_in_the_same_dataset_are_left_out():
    merged = orl.merge_datasets(reservoir.log("one", days=2), reservoir.log("other", days=4), name="merged")
    evaluation = {"holdout": 0.5, "estimates": {"max_seconds": 1e-3}}
    assessment = orl.train(small_job(merged, evaluation=evaluation)).assessment
    trained, holdout_set = split_holdout(merged, 0.5)
    copies = np.isin(*(merged.index["digest"].filter(mask).to_pylist() for mask in (holdout_set.chosen, trained)))
    assert (assessment.left_out, assessment.episodes) == (copies.sum(), (~copies).sum())
    assert assessment.left_out > 0
    assert assessment.verdict.measure == "reward_per_step"


def noisy_rows(count, seed=0, level=0.0):
    rng = np.random.default_rng(seed)
    return rows(count, seed).assign(action=rng.integers(2, size=count), reward=level + rng.normal(size=count))


def doubted_for(reason, assessment):
    verdict = assessment.verdict
    is_doubted = any(reason in doubt for doubt in assessment.gains["dr"].doubts)
    assert not is_doubted or (verdict.decision == "unclear" and any(reason in text for text in verdict.reasons))
    return is_doubted


HELD_OUT = {"holdout": 0.4, "estimates": QUICK}


def test_what_remains_without_the_best_episodes_gives_no_verdict():
    log = orl.import_dataset(noisy_rows(600), name="log")
    best, _ = orl.split_dataset(orl.filter_dataset(log, name="best", top=0.3), fraction=0.1)
    clone = orl.train(small_job(best))
    assert doubted_for("biased sample", orl.train(small_job(log, init=clone, evaluation=HELD_OUT)).assessment)
    verdict = orl.compare(lambda row: 0, clone, log, **QUICK).verdict
    assert (verdict.decision, "biased sample" in verdict.reasons[0]) == ("unclear", True)
    fresh = orl.import_dataset(noisy_rows(600, seed=1), name="fresh")
    assert not doubted_for("biased sample", orl.estimate(clone, fresh, **QUICK))


def test_a_cleaned_log_that_grows_and_drifts_keeps_its_verdict():
    first = orl.train(small_job(orl.filter_dataset(orl.import_dataset(noisy_rows(400), name="log"), min_return=-2)))
    grown = orl.import_dataset(noisy_rows(400, seed=1, level=5), name="log", append=True)
    assessment = orl.train(small_job(grown, init=first, evaluation=HELD_OUT)).assessment
    assert (assessment.left_out > 100, assessment.gains["dr"].doubts) == (True, [])


def test_best_episodes_that_are_left_out_anyway_cause_no_doubt():
    orl.filter_dataset(orl.import_dataset(noisy_rows(400), name="log"), name="best", top=0.2)
    run = orl.train(small_job("log", mix={"best": 1}, evaluation=HELD_OUT))
    grown = orl.import_dataset(noisy_rows(400, seed=1, level=5), name="log", append=True)
    assert orl.estimate(run, grown, **QUICK).gains["dr"].doubts == []


def test_a_loaded_policy_knows_its_runs_training_episodes():
    policy = orl.load_policy(orl.train(small_job(orl.import_dataset(noisy_rows(200), name="log"))).path)
    assessment = orl.estimate(policy, orl.import_dataset(noisy_rows(300, seed=1), name="log", append=True), **QUICK)
    assert (assessment.left_out, assessment.gains["dr"].doubts) == (200, [])


def test_a_policy_of_unknown_training_data_gives_no_verdict_nor_do_its_descendants():
    log = orl.import_dataset(noisy_rows(400), name="log")
    shutil.copytree(orl.train(small_job(log)).path / "policy", "copied")
    with pytest.warns(orl.OfflineRLWarning, match="not known what"):
        assert doubted_for("is not known", orl.estimate("copied", log, **QUICK))
    child = orl.train(small_job(orl.import_dataset(rows(50, seed=1), name="other"), init="copied"))
    assert doubted_for("is not known", orl.train(small_job(log, init=child, evaluation=HELD_OUT)).assessment)


@pytest.mark.filterwarnings("ignore:These need")
def test_deleted_training_data_gives_no_verdict_until_it_is_imported_again():
    run = orl.train(small_job(orl.import_dataset(noisy_rows(200), name="early")))
    orl.delete_dataset("early")
    log = orl.import_dataset(pd.concat([noisy_rows(200), noisy_rows(300, seed=1)]), name="log")
    with pytest.warns(orl.OfflineRLWarning, match="early@1 is gone"):
        assert doubted_for("early@1 is gone", orl.estimate(run, log, **QUICK))
    orl.import_dataset(noisy_rows(200), name="early")
    assessment = orl.estimate(run, log, **QUICK)
    assert (assessment.left_out, assessment.gains["dr"].doubts) == (200, [])


@pytest.mark.filterwarnings("ignore:These need")
@pytest.mark.parametrize("mix", [{}, {"best": 1}])
def test_a_deleted_version_of_a_growing_log_is_found_in_a_later_one(mix):
    orl.filter_dataset(orl.import_dataset(noisy_rows(300), name="log"), name="best", top=0.2)
    run = orl.train(small_job("log", mix=mix, evaluation=HELD_OUT))
    for seed in (1, 2):
        grown = orl.import_dataset(noisy_rows(100, seed), name="log", append=True)
        orl.delete_dataset(f"log@{seed}")
    assessment = orl.estimate(run, grown, **QUICK)
    assert (assessment.episodes, assessment.gains["dr"].doubts) == (run.assessment.episodes + 200, [])


def test_auto_picks_on_episodes_that_its_init_was_not_trained_on(monkeypatch):
    first = orl.train(small_job(orl.import_dataset(noisy_rows(400), name="log")))
    grown = orl.import_dataset(noisy_rows(400, seed=1), name="log", append=True)
    validation_rows = []
    evaluator = scoring.ScreeningEvaluator

    def spy(policy, episodes, *arguments):
        validation_rows.extend(np.flatnonzero(episodes.chosen))
        return evaluator(policy, episodes, *arguments)

    monkeypatch.setattr(scoring, "ScreeningEvaluator", spy)
    orl.train(small_job(grown, {"name": "auto", "among": ["constant"]}, 20, init=first, evaluation=HELD_OUT))
    assert min(validation_rows) >= 400
