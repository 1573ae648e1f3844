"""Datasets that bring new categories, new actions and wider bounds."""

import numpy as np
import pandas as pd
import pytest
import torch

import offline_rl as orl
from offline_rl.evaluation.off_policy.holdout import HoldoutSet
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.learning.hardware import Hardware
from offline_rl.policy.widening import widened_for
from offline_rl.runs.lineage import exclude_trained_episodes, training_sets
from offline_rl.training.setup import TrainingSetup
from support.data import small_job
from support.runs import Signals, assert_identical

CPU = torch.device("cpu")
QUICK_BC = {"name": "bc", "learning_rate": 0.03}
HISTORY = ["frame_stacking", "previous_actions_rewards"]
CONTINUOUS = np.linspace(1.5, 3.5, 17)


def night(skies, actions, shops=5, rows=60, seed=0):
    rng = np.random.default_rng(seed)
    log = {"sky": np.resize(skies, rows), "shop": [f"s{row % shops}" for row in range(rows)]}
    log |= {"level": rng.normal(size=rows), "action": np.resize(actions, rows), "reward": rng.normal(size=rows)}
    return pd.DataFrame(log).assign(episode=[f"{seed}-{row // 6}" for row in range(rows)], propensity=0.25)


def imported(log, name="log", **options):
    return orl.import_dataset(log, name=name, columns={"obs": "sky,shop,level"}, **options)


def acted(policy, log):
    """Its actions along one long episode."""
    actions, state = [], None
    for row in log.to_dict("records"):
        action, state = policy.act(row, state, reward=row["reward"])
        actions.append(action)
    return actions


def still(dataset, run, algorithm="bc"):
    """A run that starts from another, and all but keeps its weights."""
    return orl.train(
        small_job(dataset, {"name": algorithm, "learning_rate": 1e-30}, 1, init=run.path), allow=[__name__]
    )


class TestOther:
    def test_is_trained_to_do_what_suits_most_rows_and_is_reported(self):
        skies = [f"sky{number}" for number in range(8)]
        rows = [{"sky": "hail", "shop": "s0", "level": 0}, {"sky": "sky0", "shop": "s0", "level": 0}]
        usual, rare = "open", "shut"
        log = night(skies, [rare, rare, *[usual] * 6], shops=1, rows=240).assign(level=0.0)
        policy = orl.load_policy(orl.train(small_job(imported(log), QUICK_BC, 60, {"batch_size": 1024})).path)
        draws = policy.act_detailed(rows[:1] * 20, sample=True, rng=np.random.default_rng(0))
        assert max(draws.probabilities) == pytest.approx(6 / 8, abs=0.05)
        result = policy.act_detailed(rows)
        assert (result.actions, result.unknown) == ([usual, rare], [True, False])
        with pytest.warns(orl.OfflineRLWarning, match='treated as "other"'):
            assert policy.act(rows[0])[0] == usual
        for missing in (None, np.nan, "", ["hail"]):
            with pytest.raises(orl.InputError, match="needs one category"):
                policy.act(rows[0] | {"sky": missing})

    def test_takes_in_a_value_that_only_other_episodes_have(self):
        whole = imported(pd.concat([night(["dry", "wet"], [0, 1]), night(["hail"], [0], rows=6, seed=1)]))
        run = orl.train(small_job(orl.filter_dataset(whole, exclude_ids=["1-0"]), updates=1))
        rows = [{"sky": sky, "shop": "s0", "level": 0} for sky in ("dry", "hail")]
        assert orl.load_policy(run.path).act_detailed(rows).unknown == [False, True]

    def test_is_drawn_the_same_in_a_resumed_run(self):
        dataset = imported(night(["dry", "wet"], [0, 1], rows=400))

        def job(**settings):
            return small_job(dataset, "cql", 30, {"log_every": 1}, connectors=["frame_stacking"], **settings)

        with pytest.raises(KeyboardInterrupt):
            orl.train(job(callbacks=[Signals(7)]), out="stopped")
        assert_identical(orl.train(job(callbacks=[Signals(7)]), out="stopped", resume=True).path, orl.train(job()).path)

    def test_is_shared_by_the_rarest_ids_beyond_the_limit(self, monkeypatch):
        monkeypatch.setattr("offline_rl.sources.tables.vocabularies.MAX_CATEGORIES", 3)

        def stored(words, **options):
            dataset = orl.import_dataset(pd.DataFrame({"obs": list(words), "action": 0}), name="ids", **options)
            return "".join(dataset.to_pandas().sort_values("episode_id")["obs"].dropna()).replace("<other>", "?")

        assert stored("azzzbyyxx") == "?zzz?yyxx"
        assert stored("ab") == "ab"
        assert sorted(stored("cddb", append=True)) == sorted("ab?ddb")
        with pytest.raises(orl.InputError, match="more than 3 different values"):
            orl.import_dataset(pd.DataFrame({"obs": 0, "action": list("abcd")}), name="actions")


class TestInit:
    def objective_and_batch(self, dataset, algorithm, init):
        """The networks before any update, and the first night's steps as they see them."""
        job = small_job(dataset, algorithm, init=init)
        setup = TrainingSetup(job, dataset, (), Hardware(job.resources, False, CPU))
        (loader,) = setup.fit(None, None).values()
        return setup.trainable_modules["default"].objective, next(loader.in_order())

    @pytest.mark.parametrize(
        ("algorithm", "actions", "later_actions", "settings"),
        [
            ("iql", ["open", "shut"], ["ajar", "open"], {"connectors": HISTORY}),
            ("iql", [0, 1], [-1, 0, 2], {"model": {"hidden": [8], "one_hot_up_to": 4, "memory": "lstm"}}),
            ("iql", CONTINUOUS, [0.5, 7.5], {"model": {"hidden": [8], "one_hot_up_to": 4}, "connectors": HISTORY}),
            ("td3_bc", CONTINUOUS, [0.5, 7.5], {"model": {"hidden": [8], "one_hot_up_to": 6}}),
        ],
    )
    def test_keeps_what_the_policy_and_the_critics_compute(self, algorithm, actions, later_actions, settings):
        first = imported(night(["dry", "wet"], actions))
        run = orl.train(small_job(first, algorithm, **settings))
        grown = imported(night(["fog", "dry"], later_actions, shops=9, seed=1), append=True)
        computed = []
        for dataset in (first, grown):
            objective, batch = self.objective_and_batch(dataset, algorithm, run.path)
            known = int(first.manifest.statistics.steps)
            greedy = objective.policy(batch["obs"]).greedy()
            with torch.no_grad():
                values = [critics(batch["obs"], batch["action"]) for critics in (objective.critics, objective.targets)]
                # The value of the greedy action shows that action, whatever its units.
                values.append(objective.critics(batch["obs"], greedy))
            computed.append(torch.cat(values)[:, batch["mask"]][:, :known])
        torch.testing.assert_close(*computed, atol=1e-5, rtol=1e-5)

    @pytest.mark.parametrize("algorithm", ["bc", "cql"])
    def test_acts_as_its_source_did_and_then_learns_the_new_values(self, algorithm):
        first, later = night(["dry", "wet"], ["open", "shut"]), night(["fog", "dry"], ["ajar", "open"], seed=1)
        settings = {"name": algorithm, "learning_rate": 0.03} | (
            {"conservative_weight": 5} if algorithm == "cql" else {}
        )
        run = orl.train(small_job(imported(first.assign(reward=1.0)), settings, 30))
        grown = imported(later.assign(reward=1.0), append=True)
        both = pd.concat([first[:10], later[:10]])
        before, after = (orl.load_policy(source.path) for source in (run, still(grown, run, algorithm)))
        assert after.act_detailed(both).actions == before.act_detailed(both).actions
        assert (any(before.act_detailed(both).unknown), any(after.act_detailed(both).unknown)) == (True, False)
        trained = orl.load_policy(orl.train(small_job(grown, settings, 60, init=run.path)).path)
        assert trained.act_detailed(both).actions == both["action"].tolist()

    def test_a_squashed_policy_keeps_its_actions_in_wider_bounds_and_can_then_reach_them(self):
        first = night(["dry"], CONTINUOUS)
        run = orl.train(small_job(imported(first), "td3_bc"))
        grown = imported(night(["wet"], [9.5], seed=1), append=True)
        slow = {"name": "td3_bc", "learning_rate": 1e-30, "actor_learning_rate": 1e-30}
        second = orl.train(small_job(grown, slow, 1, init=run.path), out="second")
        orl.train(small_job(grown, slow, 2, init=run.path), out="second", resume=True)
        third = orl.train(
            small_job(imported(night(["wet"], [-4.5], rows=6, seed=2), append=True), slow, 1, init="second")
        )
        before, *after = (orl.load_policy(source.path).act_batch(first)[0] for source in (run, second, third))
        np.testing.assert_allclose(after, [before, before], atol=1e-4)
        quick = {"name": "td3_bc", "actor_learning_rate": 0.05, "alpha": 0.01}
        trained = orl.load_policy(orl.train(small_job(grown, quick, 50, init=run.path)).path)
        assert trained.act({"sky": "wet", "shop": "s0", "level": 0})[0] > CONTINUOUS.max() + 1

    def test_with_an_encoder_of_your_own_new_values_stay_other(self):
        first = night(["dry", "wet"], [0, 1])
        run = orl.train(small_job(imported(first), model={"encoder": OwnEncoder}))
        later = night(["fog"], [0], seed=1)
        with pytest.warns(orl.OfflineRLWarning, match=r"obs\.sky as <other>, since its own encoder.*fog"):
            second = still(imported(later, append=True), run)
        assert all(orl.load_policy(second.path, allow=[__name__]).act_detailed(later).unknown)

    def test_a_one_hot_column_does_not_outgrow_an_embedded_one(self):
        first = night(["dry", "wet"], [0, 1])
        run = orl.train(small_job(imported(first), model={"hidden": [8], "one_hot_up_to": 4}))
        later = night(["a", "b", "c", "d"], [0], seed=1)
        with pytest.warns(orl.OfflineRLWarning, match="no room for more: c, d"):
            second = still(imported(later, append=True), run)
        assert orl.load_policy(second.path).act_detailed(later[:4]).unknown == [False, False, True, True]


class OwnEncoder(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 4)

    def forward(self, observations):
        return super().forward(observations.float())


class TestJudging:
    def outputs(self, policy, dataset):
        (module,) = widened_for(policy, dataset.spaces).modules.values()
        log = LoggedEpisodes(module, dataset, ["agent"], np.ones(len(dataset.index), bool), 1, 2**30)
        outputs = PolicyOutputs(module, log, lambda share: None)
        actions = (log.environment_actions(outputs.steps[key])["action"].ravel() for key in ("logged", "greedy"))
        return outputs, *actions

    @pytest.mark.parametrize(("actions", "later_actions"), [([0, 1], [-1, 0, 2]), (CONTINUOUS, [0.5, 2.5, 7.5])])
    def test_a_logged_action_that_the_policy_cannot_take_has_probability_0(self, actions, later_actions):
        first = imported(night(["dry", "wet"], actions))
        pieces = [*HISTORY, {"type": "choose_action", "sample": True}]
        policy = orl.load_policy(orl.train(small_job(first, connectors=pieces, fallback=True)).path)
        grown = imported(night(["fog"], later_actions, seed=1), append=True)
        (before, _, greedy_before), (after, logged, greedy) = (self.outputs(policy, data) for data in (first, grown))
        assert logged[60:].tolist() == pytest.approx(later_actions * 20, abs=1e-5)
        torch.testing.assert_close(greedy[:60], greedy_before)
        weights = after.steps["weighted_log_probability"]
        torch.testing.assert_close(weights[:60], before.steps["weighted_log_probability"])
        assert weights[60:].isneginf().tolist() == [True, False, True] * 20
        assert after.steps["log_probability"].isfinite().all()

    def test_the_trained_episodes_are_found_in_a_grown_dataset(self):
        run = orl.train(small_job(imported(night(["dry", "wet"], ["open", "shut"]))))
        grown = imported(night(["fog", "dry"], ["ajar", "open", "shut"], rows=72, seed=1), append=True)
        episodes = HoldoutSet(grown, np.ones(len(grown.index), bool))
        unseen = exclude_trained_episodes(episodes, orl.load_policy(run.path), training_sets(run.record), 2**30)
        assert unseen.chosen.tolist() == [False] * 10 + [True] * 12
