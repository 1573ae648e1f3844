import numpy as np
import pandas as pd
import pytest
import torch

import offline_rl as orl
from offline_rl.algorithms.reward_model import discrete_prior
from offline_rl.models.distributions import MASKED_SCORE
from support.data import small_job
from support.runs import assert_identical


def test_the_prior_is_the_mean_squared_distance_of_the_allowed_actions_from_minus_a_half():
    scores = torch.tensor([[[0.5, -0.5, MASKED_SCORE]], [[1.5, 1.5, -1.5]]])
    assert discrete_prior(scores).tolist() == [0.5, 3.0]


@pytest.mark.parametrize(("prior_weight", "chosen"), [(0.03, "steady"), (0.0, "lucky")])
def test_an_action_is_not_chosen_for_one_lucky_reward(prior_weight, chosen):
    actions = ["poor", "steady"] * 250 + ["lucky"]
    log = pd.DataFrame({"obs": 1.0, "action": actions})
    log["reward"] = log.action.map({"poor": 0.0, "steady": 1.0, "lucky": 2.0})
    dataset = orl.import_dataset(log, name="log", episode_every="row")
    algorithm = orl.RewardModel(prior_weight=prior_weight, learning_rate=0.01)
    job = orl.Job(dataset=dataset, algorithm=algorithm, model={"hidden": [8]}, training={"updates": 300})
    assert orl.load_policy(orl.train(job, progress=False).path).act(np.ones(1))[0] == chosen


@pytest.mark.parametrize("algorithm", ["reward_model", "marwil", "cql", "iql"])
def test_decisions_with_ids_but_no_end_flag_are_learned_from_as_terminated_ones_are(algorithm):
    log = pd.DataFrame({"episode": range(40), "obs": np.arange(40.0), "action": ["a", "b"] * 20, "reward": [0, 1] * 20})
    for name, table in {"open": log, "ended": log.assign(terminated=True)}.items():
        orl.train(small_job(orl.import_dataset(table, name=name), algorithm), out=name, progress=False)
    assert_identical("open", "ended")
