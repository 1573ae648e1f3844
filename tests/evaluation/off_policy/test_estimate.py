"""`orl.estimate`, the `evaluate` command on a dataset, and the holdout."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import offline_rl as orl
from offline_rl.episodes.spaces import stack_values
from offline_rl.evaluation.off_policy.holdout import split_holdout
from offline_rl.runs.writer import RunWriter
from support import tabular
from support.data import NUMBER, dataset_of, episode, random_dataset, small_job
from support.environments import COME_AND_GO, COUNTDOWN
from support.runs import STREAMING, Signals, assert_identical, data

QUICK = {"fqe_updates": 5}


def test_the_command_gives_each_estimate_or_says_why_not(cli):
    run = tabular.run_of(tabular.GOOD)
    tabular.log(60, 0, probabilities=False)
    command = ("evaluate", run.path, "--dataset", "log", "--fqe-updates", 5)
    estimates = cli(*command, "--json").json["estimates"]
    assert estimates["fqe"]["low"] <= estimates["fqe"]["value"] <= estimates["fqe"]["high"]
    assert all("behaviour='fitted'" in estimates[name]["unavailable"] for name in ("is", "pdis", "wis", "dr"))
    assert "--behaviour fitted" in cli(*command).out
    text = cli(*command, "--behaviour", "fitted", "--discount", 0.5).out
    assert re.search(r"(?s)Discount 0.5.*logged.*wis.*from a fitted behaviour model.*Do not trust: is", text)
    assert orl.Run(run.path).assessment.discount == 0.99
    assert cli(*command, "--behaviour", "fitted").status == 0
    assert json.loads((run.path / "report.json").read_text())["runs"][0]["assessment"]["behaviour"] == "fitted"
    assert "trained on these episodes" in cli("evaluate", run.path, "--dataset", "shown", "--fqe-updates", 5).out
    assert cli(*command, "--behaviour", "guessed").status == 2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: orl.record(COME_AND_GO, name="data", episodes=3), "Several agents"),
        (lambda: dataset_of(episode([0, 1, 2])), "One episode"),
        (lambda: orl.import_dataset(pd.DataFrame({"obs": [1.5, 2], "action": [0, 1]}), name="data"), "no rewards"),
    ],
)
def test_without_estimates_there_are_still_fit_metrics(make, reason):
    dataset = make()
    assessment = orl.estimate(orl.train(small_job(dataset, evaluation={"episodes": 0})), dataset)
    assert all(reason in estimate.unavailable for estimate in assessment.estimates.values())
    assert sum(fit.steps for fit in assessment.modules.values()) == dataset.manifest.statistics.agent_steps


@pytest.mark.parametrize(
    ("action", "memory"),
    [
        (MultiDiscrete([2, 3]), None),
        (Dict(pick=Discrete(3, start=1), force=Box(0, 5, (2,))), None),
        (Discrete(3), {"type": "lstm", "size": 4, "burn_in": 1, "sequence_length": 2}),
        (Box(-1, 1, (1,)), {"type": "attention", "size": 4, "context": 2, "sequence_length": 3}),
    ],
    ids=["choices", "mixed", "lstm", "attention"],
)
def test_the_policy_is_evaluated_as_it_acts_step_by_step(action, memory):
    dataset = random_dataset(orl.AgentSpaces(NUMBER, action))
    pieces = [orl.FrameStacking(2), orl.PreviousActionsAndRewards(actions=0)]
    run = orl.train(small_job(dataset, connectors=pieces, model={"hidden": [8], "memory": memory}))
    policy = orl.load_policy(run.path)
    played = []
    for logged in dataset.episodes():
        state, actions = None, []
        for step in range(len(logged)):
            reward = logged.rewards[step - 1] if step else None
            policy_action, state = policy.act(logged.observations[step], state, reward=reward)
            actions.append(policy_action)
        actions = stack_values(action, actions, "action")
        played.append(
            orl.Episode(observations=logged.observations, actions=actions, rewards=logged.rewards, end=logged.end)
        )
    imitated = dataset_of(*played, spaces=dataset.spaces["agent"], name="imitated")
    assessment = orl.estimate(run, imitated, behaviour="fitted", **QUICK)
    assert (assessment.modules["default"].agreement, assessment.modules["default"].outside_range) == (1, 0)
    assert all(np.isfinite(estimate.value) for estimate in assessment.estimates.values())


def test_a_log_imported_separately_is_read_with_the_policys_vocabulary_and_bounds():
    def imported(name, weather, doses):
        frame = pd.DataFrame({"obs": weather, "action": doses, "reward": 1.0, "episode": range(len(doses))})
        return orl.import_dataset(frame, name=name)

    # With more rows for each dose, the actions would be imported as discrete.
    trained = imported("trained", ["dry", "snow", "wet"] * 9, [10.5, 20.5, 30.5] * 9)
    run = orl.train(small_job(trained, {"name": "bc", "learning_rate": 0.02}, 200))
    fit = orl.estimate(run, imported("later", ["wet", "snow"] * 2, [30.5, 20.5] * 2), **QUICK).modules["default"]
    assert fit.agreement == 1
    narrow = orl.estimate(run, imported("narrow", ["dry", "snow"] * 2, [19.5, 22.5] * 2), **QUICK).modules["default"]
    assert (narrow.agreement, narrow.outside_range) == (0, 0.5)
    odd = orl.estimate(run, imported("odd", ["hail", "wet"], [41.5, 30.5]), **QUICK).modules["default"]
    assert odd.agreement == 0.5


def test_a_log_larger_than_memory_gives_the_same_results():
    dataset = data(lengths=(20,) * 8 + (200,))
    run = orl.train(small_job(dataset))
    whole = orl.estimate(run, dataset, **QUICK)
    RunWriter(run.path).update(job=run.record.job | {"resources": STREAMING})
    streamed = orl.estimate(run.path, dataset, **QUICK)
    assert streamed.modules["default"].model_dump() == pytest.approx(whole.modules["default"].model_dump())
    assert streamed.logged == whole.logged


class TestHoldout:
    def test_a_fraction_holds_out_the_same_episodes_as_data_is_appended(self):
        held_out = []
        for count in (400, 800):
            dataset = dataset_of(*(episode([0, 1], id=f"day {day}") for day in range(count)))
            held_out.append(set(dataset.index.filter(split_holdout(dataset, 0.25)[1].chosen)["episode_id"].to_pylist()))
        assert 80 < len(held_out[0]) < 120
        assert held_out[0] == {episode_id for episode_id in held_out[1] if int(episode_id[4:]) < 400}

    def test_the_last_period_is_held_out_and_never_trained_on(self):
        days = pd.date_range("2024-01-01", periods=10)
        frame = pd.DataFrame(
            {"time": days, "episode": range(10), "obs": np.arange(10.0), "action": [0, 1] * 5, "reward": 1}
        )
        evaluation = {"holdout": {"last": "3d"}, "estimates": QUICK}
        run = orl.train(small_job(orl.import_dataset(frame, name="data"), evaluation=evaluation))
        (moments,) = orl.load_policy(run.path).modules["default"].connectors.env_to_module.pieces[0].moments.values()
        assert (moments.mean.item(), run.assessment.episodes, run.assessment.held_out) == (3, 3, True)
        assert orl.estimate(run) == run.assessment

    def test_it_is_evaluated_during_training_and_picks_the_best_weights(self, cli):
        evaluation = {"holdout": 0.5, "every": 4, "rank_by": "wis", "estimates": QUICK}
        run = orl.train(small_job(tabular.log(1500, 0), "cql", 12, evaluation=evaluation))
        rows = run.metrics()
        assert [("holdout/loss" in row, "holdout/fqe" in row) for row in rows] == [(True, False)] * 2 + [(True, True)]
        best = max(reversed(rows), key=lambda row: row["holdout/wis"])
        assert (run.record.best.updates, run.record.best.value) == (best["update"], best["holdout/wis"])
        assert orl.load_policy(run.path / "best").updates == best["update"]
        assert cli("evaluate", run.path, "--best", "--json").json["estimates"]["wis"]["value"] == best["holdout/wis"]

    def test_evaluation_changes_no_weight_and_survives_a_resume(self):
        dataset, other = data(), data(name="other", lengths=(5,) * 4)
        model = {"hidden": [8], "encoder": "support.user_code:Dropping"}
        orl.train(small_job(dataset, "cql", 12, model=model), out="plain")
        job = small_job(dataset, "cql", 12, model=model, evaluation={"holdout": other, "every": 4, "estimates": QUICK})
        with pytest.raises(KeyboardInterrupt):
            orl.train(job.model_copy(update={"callbacks": [Signals(4)]}), out="judged")
        run = orl.train(job, out="judged", resume=True)
        assert_identical("plain", "judged")
        assert [assessment.updates for assessment in run.assessments()] == [4, 8, 12]
        with pytest.raises(orl.InputError, match=r"evaluation\.holdout was None, and is now 0\.5"):
            orl.train(
                small_job(dataset, "cql", 12, model=model, evaluation={"holdout": 0.5}), out="judged", resume=True
            )

    @pytest.mark.parametrize(
        ("evaluation", "message"),
        [
            ({"holdout": 1}, "above 0 and below 1"),
            ({"holdout": 1e-9}, "would hold out none"),
            ({"holdout": {"last": "soon"}}, "not a period"),
            ({"holdout": {"last": "2d"}}, "have no time"),
            ({"rank_by": "dr"}, "needs evaluation.holdout"),
            ({"rank_by": "return"}, "there are no rollouts"),
            ({"holdout": 0.5, "rank_by": "wis"}, "lacks the probabilities"),
            ({"animate": True}, "needs rollouts"),
            ({"animate": True, "env": COUNTDOWN}, "render_mode"),
        ],
    )
    def test_what_cannot_work_is_refused_before_training(self, evaluation, message, tmp_path):
        with pytest.raises(orl.InputError, match=message):
            orl.train(small_job(data(), evaluation=evaluation), out="run")
        assert not (tmp_path / "run").exists()
