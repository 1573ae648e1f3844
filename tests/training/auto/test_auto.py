"""`algorithm: auto` on small logs whose best policy is known."""

import json
import runpy
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.evaluation.off_policy.holdout import split_holdout
from offline_rl.reports.comparison import group_by_job
from offline_rl.training.auto import candidate_runs, scoring
from support.data import random_dataset
from support.runs import assert_identical

ROLES = {"obs": "size", "action": "offer", "reward": "reward", "action_prob": "chance"}
QUICK = {
    "algorithm": {"name": "auto", "among": ["constant", "reward_model"]},
    "model": {"hidden": [16]},
    "training": {"updates": 200},
    "evaluation": {"estimates": {"fqe_updates": 50}},
}


def visits(reward, count=1500, seed=0, offers=("a", "b"), chances=None):
    """Single decisions. `reward(log, rng)` pays each."""
    rng = np.random.default_rng(seed)
    chances = dict(zip(offers, chances or [1 / len(offers)] * len(offers), strict=True))
    log = pd.DataFrame({"size": rng.uniform(-1, 1, count), "offer": rng.choice(offers, count, p=[*chances.values()])})
    return log.assign(reward=reward(log, rng), chance=log.offer.map(chances), episode=np.arange(count) + seed * count)


def a_suits_the_large(log, rng):
    return ((log.offer == "a") == (log["size"] > 0)) + rng.normal(0, 0.3, len(log))


def imported(log, **columns):
    return orl.import_dataset(log, name="visits", columns=ROLES | columns)


def train(dataset, out=None, resume=False, **settings):
    return orl.train(orl.Job(dataset=dataset, **QUICK | settings), out=out, resume=resume, progress=False)


def offers_of(run, sizes=(-0.8, 0.8)):
    return list(orl.load_policy(run.path).act_batch(pd.DataFrame({"size": sizes}))[0])


@pytest.fixture
def fits(monkeypatch):
    """The rows that each candidate's run was trained on, by the name of its folder."""
    trained, train_run = {}, candidate_runs.train_run

    def spy(job, path, candidate_rows, **options):
        trained[path.name] = candidate_rows
        return train_run(job, path, candidate_rows=candidate_rows, **options)

    monkeypatch.setattr(candidate_runs, "train_run", spy)
    return trained


def test_the_command_needs_only_a_dataset_and_shows_why_the_winner_won(cli, fits):
    dataset = imported(visits(a_suits_the_large))
    settings = ["algorithm.among=[constant, reward_model]", "model.hidden=[16]", "training.updates=200"]
    result = cli("train", "--dataset", "visits", "--out", "run", *(f"--set={setting}" for setting in settings))
    run = orl.Run("run")
    selection = run.record.selection
    assert offers_of(run) == ["b", "a"]
    assert selection.algorithm["name"] == "reward_model"
    assert {score.name for score in selection.field} == {"clone", "constant", "reward_model", "bold reward_model"}
    assert run.summary()["verdict"]["decision"] == "better"
    assert selection.reason in result.out
    assert f"<b>{selection.winner}</b> (chosen)" in Path("run/report.html").read_text()
    assert not Path("run/candidates").exists()

    # Training, picking and judging share no episode.
    (trained,) = {int(rows.sum()) for rows in fits.values()}
    assert trained + selection.episodes + run.assessment.episodes == len(dataset.index)
    assert run.assessment.left_out == 0


def test_where_nothing_can_be_gained_the_policy_is_a_clone_that_draws_as_the_log_did():
    run = train(imported(visits(lambda log, rng: rng.normal(size=len(log)), chances=[0.7, 0.3])))
    summary = run.summary()
    assert summary["selection"]["fell_back"]
    assert summary["verdict"]["decision"] == "unclear"
    assert summary["verdict_text"].startswith("The policy is a clone of the log")
    assert np.mean(np.array(offers_of(run, np.linspace(-1, 1, 2000))) == "a") == pytest.approx(0.7, abs=0.07)

    # A later winner that starts from that clone does not draw.
    later = train(imported(visits(a_suits_the_large, seed=1)), init=run)
    assert offers_of(later, [0.8] * 50) == ["a"] * 50


def test_the_constant_candidate_takes_the_best_action_everywhere():
    log = visits(lambda log, rng: log.offer.map({"a": 0, "b": 1, "c": 0.3}) + log["size"], offers=("a", "b", "c"))
    run = train(imported(log), algorithm={"name": "auto", "among": ["constant"]})
    assert run.record.selection.winner == "constant"
    assert offers_of(run, [-50, 0, 50]) == ["b"] * 3


@pytest.mark.parametrize(("reward", "why"), [(None, "has no rewards"), ("reward", "too few episodes")])
def test_a_log_that_cannot_tell_policies_apart_is_cloned(reward, why):
    log = visits(a_suits_the_large, count=30)
    dataset = orl.import_dataset(
        log if reward else log.drop(columns="reward"), name="few", columns={"obs": "size", "action": "offer"}
    )
    run = train(dataset, evaluation={})
    assert (run.record.selection.winner, run.record.selection.field) == ("sampling clone" if reward else "clone", [])
    assert why in run.record.selection.reason
    assert (run.summary()["verdict"] is None) == (reward is None)


def test_a_limit_rules_out_the_best_paying_candidate_and_a_penalised_one_wins():
    log = visits(lambda log, rng: log.offer.map({"a": 0, "b": 0.7, "c": 1}), offers=("a", "b", "c"))
    run = train(imported(log.assign(harm=log.offer == "c"), outcome="harm"), limits={"harm": "log"})
    assert {score.name: score.limits for score in run.record.selection.field}["reward_model"] == "broken"
    assert offers_of(run) == ["b", "b"]
    assert run.assessment.outcomes["harm"].status == "kept"


def test_if_the_log_is_over_a_limit_a_policy_that_earns_less_within_it_wins():
    log = visits(lambda log, rng: 1.0 + (log.offer == "a"))
    run = train(imported(log.assign(harm=log.offer == "a"), outcome="harm"), limits={"harm": 0.2})
    assert offers_of(run, np.linspace(-1, 1, 50)) == ["b"] * 50
    assert run.summary()["verdict"]["decision"] == "worse"


def test_an_outcome_that_only_the_training_episodes_had_is_not_taken_for_0():
    log = visits(lambda log, rng: 1.0 + (log.offer == "a"), count=600)
    trained = split_holdout(orl.import_dataset(log, name="ids", columns=ROLES), 0.2)[0]
    harmed = orl.open_dataset("ids").index["episode_id"].filter(trained).to_pylist()[:4]
    dataset = imported(log.assign(harm=log.episode.astype(str).isin(harmed)), outcome="harm")
    run = train(dataset, algorithm="reward_model", evaluation={"holdout": 0.2}, limits={"harm": 0.001})
    assert run.assessment.outcomes["harm"].logged.value == 0
    assert run.assessment.outcomes["harm"].status == "unclear"


def test_a_request_to_stop_during_a_candidates_last_checkpoint_stops_the_search():
    class Stops(orl.Callback):
        def on_checkpoint_saved(self, context):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        train(imported(visits(a_suits_the_large, count=200)), "run", callbacks=[Stops()])
    assert len(list(Path("run/candidates").iterdir())) == 1


def test_with_rare_rewards_every_episode_judges_a_policy_that_was_trained_and_picked_without_it(fits, monkeypatch):
    dataset = imported(visits(lambda log, rng: rng.random(len(log)) < np.where(log.offer == "a", 0.2, 0.02), 3000))
    scored, terms_of = [], scoring.Scorer._terms_of

    def spy(self, fit, fold):
        scored.append((fit.without, fold))
        assert not (fits[self._runs.path_of(fit).name] & (self._splits.folds == fold)).any()
        return terms_of(self, fit, fold)

    monkeypatch.setattr(scoring.Scorer, "_terms_of", spy)
    run = train(dataset, algorithm={"name": "auto", "among": ["constant"]})
    assert sorted(fold for without, fold in scored if len(without) == 1) == [0, 1, 2, 3]
    assert run.record.selection.verdict_episodes == 3000
    gain = run.summary()["verdict"]["gain"]
    assert gain["low"] < 0.09 < gain["high"]
    assert gain["high"] - gain["low"] < 0.6 * 2 * run.assessment.estimates["dr"].gain.margin
    orl.estimate(run, progress=False)
    assert orl.Run(run.path).summary()["verdict"]["gain"] == gain


def test_a_stopped_run_resumes_with_the_candidates_that_it_has_and_ends_the_same(fits, monkeypatch):
    dataset = imported(visits(a_suits_the_large))
    whole = train(dataset)
    fits.clear()

    def stop_at_the_third(done, total):
        if len(fits) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("offline_rl.training.auto.auto_run._SECONDS_BETWEEN_PROGRESS", 0)
    with pytest.raises(KeyboardInterrupt) as stop:
        orl.train(orl.Job(dataset=dataset, **QUICK), out="run", progress=False, on_progress=stop_at_the_third)
    assert stop.value.__notes__ == [
        f"Training was stopped. To go on, repeat it with `out='{Path('run').resolve()}', resume=True`."
    ]
    assert orl.Run("run").record.status == "interrupted"
    with pytest.raises(orl.InputError, match=r"training\.seed was 0"):
        train(dataset, "run", resume=True, training={"updates": 200, "seed": 1})

    fits.clear()
    resumed = train(dataset, "run", resume=True)
    assert len(fits) == 2
    assert_identical(resumed.path, whole.path)
    assert resumed.record.selection == whole.record.selection

    fits.clear()
    assert orl.train("run/job.yaml", out="run", resume=True).record.status == "finished"
    assert not fits
    with pytest.raises(orl.InputError, match="has finished"):
        train(dataset, "run", resume=True, training={"updates": 400})


def test_with_an_environment_rollouts_pick_from_other_seeds_than_those_of_the_verdict():
    class Seeds(orl.Callback):
        def on_evaluate_end(self, context):
            seeds.append(context.last_evaluation.seed)

    seeds = []
    dataset = orl.record("CartPole-v1", name="cartpole", episodes=150)
    settings = {"algorithm": {"name": "auto", "among": ["marwil"]}, "evaluation": {"episodes": 8, "max_steps": 200}}
    run = train(dataset, model={"hidden": [32, 32]}, callbacks=[Seeds()], **settings)
    assert run.record.selection.measure == "return"
    assert "marwil" in run.record.selection.winner
    assert run.evaluation.mean_return > 2 * run.record.dataset["mean_return"]
    assert seeds[-1] == run.evaluation.seed not in seeds[:-1]
    assert run.assessment is None


def test_kinds_that_cannot_take_the_actions_are_left_out():
    spaces = orl.AgentSpaces(Discrete(2), Box(-np.inf, np.inf, (1,)))
    with pytest.raises(orl.InputError, match="Add iql or marwil"):
        train(random_dataset(spaces, lengths=(2,) * 100))


@pytest.mark.slow
def test_candidates_on_ray_give_the_same_winner():
    dataset = imported(visits(a_suits_the_large))
    side_by_side = train(dataset, algorithm=QUICK["algorithm"] | {"at_once": 2})
    assert_identical(side_by_side.path, train(dataset).path)


@pytest.mark.slow
def test_the_nightly_job_promotes_only_a_better_policy_as_the_log_gains_an_offer():
    nightly = runpy.run_path(str(Path(__file__).parents[3] / "pipelines/nightly.py"))["nightly"]
    settings = QUICK | {"algorithm": {"name": "auto", "among": ["reward_model"]}, "training": {"updates": 600}}
    job = orl.Job(dataset="visits", **settings | {"evaluation": {"holdout": 0.2}, "model": {"hidden": [64, 64]}})

    def night(seed, offers):
        log = visits(lambda log, rng: a_suits_the_large(log, rng) + 3 * (log.offer == "c"), seed=seed, offers=offers)
        log.to_csv(f"{seed}.csv", index=False)
        return f"{seed}.csv"

    imported(night(0, ("a", "b")))
    assert nightly(night(1, ("a", "b")), job, "live").version == 1
    assert nightly(night(2, ("a", "b")), job, "live") is None
    assert nightly(night(3, ("a", "b", "c")), job, "live").version == 2
    assert list(orl.load_policy("live").act_batch(pd.DataFrame({"size": [-0.8, 0.8]}))[0]) == ["c", "c"]
    provenance = json.loads((orl.find_policy("live").path / "policy.json").read_text())["provenance"]
    assert provenance["dataset"] == "visits@4"


def test_a_sweeps_seeds_are_one_group_and_its_grid_may_set_the_default_algorithms_keys():
    settings = {key: value for key, value in QUICK.items() if key != "algorithm"} | {"training": {"updates": 5}}
    sweep = {"seeds": [0, 1], "grid": {"algorithm.among": [["constant"]]}, "at_once": 1}
    job = orl.Job(dataset=imported(visits(a_suits_the_large, count=200)), sweep=sweep, **settings)
    result = orl.sweep(job, progress=False)
    assert [len(run.record.selection.field) for run in result.runs] == [2, 2]
    result.runs[0].record.updates += 1
    assert group_by_job(result.runs) == [[0, 1]]
