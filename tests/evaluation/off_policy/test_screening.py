"""How a policy that outlasts the log is scored for picking, and which limits a replay keeps."""

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.evaluation.off_policy.holdout import split_holdout
from offline_rl.evaluation.off_policy.model_replay.step_matrices import StateMatrix
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.evaluation.off_policy.screening import ScreeningEvaluator
from offline_rl.evaluation.off_policy.settings import EstimateSettings


def screened(log):
    """The screening of a policy that has learned to always play safe."""
    dataset = orl.import_dataset(log, name="log")
    job = orl.Job(dataset=dataset, algorithm="constant", model={"hidden": [8]}, training={"updates": 100})
    policy = orl.load_policy(orl.train(job, progress=False).path)
    assert policy.act(np.zeros(1))[0] == "safe"
    evaluator = ScreeningEvaluator(
        policy, split_holdout(dataset, 0.5)[1], EstimateSettings(fqe_updates=600), 1.0, 2**30
    )
    return evaluator.screen(policy, ProgressMonitor())


def random_steps(count):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"obs": rng.normal(size=count), "action": rng.choice(["safe", "risky"], count)})


@pytest.mark.parametrize("reward", [1.0, -1.0])
def test_outlasting_the_log_counts_as_a_gain_only_if_no_step_can_cost(reward):
    log = random_steps(600)
    log["terminated"] = log.action == "risky"
    log["reward"] = np.where(log.terminated, reward, 1.0)
    longest = log.groupby(log.terminated.shift(fill_value=False).cumsum()).size().max()
    screening = screened(log)
    if reward > 0:
        assert screening.doubts == []
        assert screening.gain.value > 2 * longest
    else:
        assert "would outlast" in screening.doubts[0]


def test_a_replay_is_held_within_a_range_only_if_the_log_piles_up_at_its_ends():
    rng = np.random.default_rng(0)
    columns = np.stack([np.cos(rng.uniform(0, 7, 2000)), rng.uniform(size=2000), rng.normal(size=2000)], axis=1)
    states = StateMatrix({"obs": torch.from_numpy(columns)}, orl.AgentSpaces(Box(-9, 9, (3,)), Discrete(2)))
    assert (states.high == states.numbers.amax(dim=0)).tolist() == [True, False, False]
    assert (states.low == states.numbers.amin(dim=0)).tolist() == [True, False, False]
