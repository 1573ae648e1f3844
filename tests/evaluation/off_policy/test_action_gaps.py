"""A policy that averages two ways of acting does what the log never did."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import offline_rl as orl
from offline_rl.evaluation.off_policy import doubts
from offline_rl.evaluation.off_policy.action_gaps import ActionGaps
from offline_rl.evaluation.statistics import around
from support.data import NUMBER, dataset_of, episode

SPACES = orl.AgentSpaces(NUMBER, Box(-1, 1, (1,)))
ROWS = 2000


def keeping_to_one_side(count):
    """Nearer to the middle pays more, but the middle itself, where the log never goes, is a wall."""
    rng = np.random.default_rng(0)
    actions = (rng.choice([-1, 1], (count, 1, 1)) * rng.uniform(0.5, 0.9, (count, 4, 1))).astype("f")
    episodes = [episode(rng.normal(size=5), row, 1 - np.abs(row[:, 0]), "truncated") for row in actions]
    return dataset_of(*episodes, spaces=SPACES, name="log")


@pytest.mark.parametrize(
    ("draw", "in_gaps"),
    [
        (lambda rng: rng.choice([-1, 1], (ROWS, 1)) + rng.normal(0, 0.15, (ROWS, 1)), True),
        (lambda rng: rng.choice([-1, 1], (ROWS, 1)) * [0, 0, 1, 0] + rng.normal(0, 0.15, (ROWS, 4)), True),
        (lambda rng: rng.normal(size=(ROWS, 3)), False),
        (lambda rng: rng.normal(size=(ROWS, 1)).round() + 0.25, False),
        (lambda rng: rng.uniform(-1, 1, (ROWS, 1)) * (rng.random((ROWS, 1)) < 0.1), False),
    ],
    ids=["two modes", "two modes in one of four dimensions", "noise", "rounded setpoints", "rare exploration"],
)
def test_the_mean_action_is_in_a_gap_only_between_modes(draw, in_gaps):
    rng = np.random.default_rng(0)
    states, actions = torch.tensor(rng.normal(size=(ROWS, 3))), torch.tensor(draw(rng))
    episodes, means = torch.arange(ROWS) // 10, torch.zeros_like(actions)
    gaps = ActionGaps(states, actions, means, episodes)
    assert gaps.share(states, means) == pytest.approx(float(in_gaps), abs=0.03)
    assert gaps.share(states, actions, episodes) < 0.01


@pytest.mark.parametrize(("action", "decision"), [(0.0, "unclear"), (0.55, "better")])
def test_only_an_action_that_the_log_has_tried_is_called_better(action, decision):
    verdict = orl.estimate(
        lambda observation: np.full(1, action), keeping_to_one_side(200), fqe_updates=2, progress=False
    ).verdict
    assert verdict.decision == decision
    assert ("something in between" in " ".join(verdict.reasons)) == (decision == "unclear")


def test_a_gain_beyond_the_logs_highest_rewards_is_doubted():
    assert doubts.check_attainable(around(2, 0.3), most=1.6)
    assert not doubts.check_attainable(around(1.7, 0.3), most=1.6)


def test_auto_falls_back_on_a_flow_where_a_plain_clone_would_hit_the_wall():
    settings = {"model": {"hidden": [64, 64]}, "training": {"updates": 1000, "batch_size": 64}}
    run = orl.train(orl.Job(dataset=keeping_to_one_side(35), **settings), progress=False)
    assert (run.record.selection.winner, run.record.selection.fell_back) == ("flow_bc", True)
    actions = orl.load_policy(run.path).act_batch(np.zeros((200, 1), "f"), rng=np.random.default_rng(0))[0]
    assert np.mean(np.abs(actions) > 0.3) > 0.8
