"""What is learned does not depend on the units of the rewards, the actions or a sensor's placeholders."""

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from support.data import NUMBER, dataset_of, episode, small_job
from support.runs import final_state

STATES = np.linspace(-1, 1, 9)[:, None]
CASES = [(name, Box(-1, 1, (1,))) for name in ("marwil", "iql", "cql", "td3_bc", "rebrac", "fql")]
CASES += [(name, Discrete(3)) for name in ("marwil", "iql", "cql")]


def random_walks(space, end, reward_function):
    """Random steps along a line. `reward_function` turns the negative distance from 0 into rewards."""
    rng = np.random.default_rng(0)
    episodes = []
    for _ in range(12):
        actions = rng.integers(3, size=8) if isinstance(space, Discrete) else rng.uniform(-1, 1, (8, 1)).astype("f")
        steps = actions - 1 if isinstance(space, Discrete) else actions[:, 0]
        positions = np.cumsum([rng.uniform(-1, 1), *0.3 * steps])
        episodes.append(episode(positions, actions, reward_function(-abs(positions[1:])), end))
    return dataset_of(*episodes, spaces=orl.AgentSpaces(NUMBER, space))


def learned(dataset, algorithm, **settings):
    """Trains, and returns the weights of the policy's output layer and the value that training reported."""
    run = orl.train(small_job(dataset, algorithm, 20, **settings), progress=False)
    (row,) = run.metrics()
    weights = safetensors.torch.load_file(run.path / "policy/weights.safetensors")
    return weights["default/network.head.output.weight"], row.get("q", row.get("value"))


@pytest.mark.parametrize(
    ("algorithm", "space"), CASES, ids=lambda case: case if isinstance(case, str) else type(case).__name__
)
class TestRewards:
    def test_scaling_changes_the_reported_values_and_not_the_policy(self, algorithm, space):
        weights, value = learned(random_walks(space, "terminated", lambda rewards: rewards), algorithm)
        for factor in (1e-3, 1e3):
            other_weights, other_value = learned(
                random_walks(space, "terminated", lambda rewards, k=factor: k * rewards), algorithm
            )
            torch.testing.assert_close(other_weights, weights, rtol=0, atol=1e-4)
            assert other_value == pytest.approx(factor * value, rel=1e-3)

    def test_without_terminals_a_shift_changes_the_reported_values_and_not_the_policy(self, algorithm, space):
        weights, value = learned(random_walks(space, "truncated", lambda rewards: rewards), algorithm)
        other_weights, other_value = learned(random_walks(space, "truncated", lambda rewards: rewards + 100), algorithm)
        torch.testing.assert_close(other_weights, weights, rtol=0, atol=1e-4)
        assert other_value == pytest.approx(value + 100 / (1 - 0.99), rel=1e-4)


def test_a_reward_shift_still_changes_the_policy_where_episodes_terminate():
    """Stopping pays nothing, and going on pays the constant twice."""
    for constant, best in ((1, 1), (-1, 0)):
        logged = [episode([0, 2], [0], [0]), episode([0, 1, 2], [1, 0], [constant, constant])] * 8
        run = orl.train(small_job(dataset_of(*logged), {"name": "cql", "target_rate": 0.2, "learning_rate": 0.01}, 150))
        assert orl.load_policy(run.path).act([0])[0] == best


def test_with_a_constant_reward_discrete_cql_equals_the_papers_with_a_reward_of_one():
    paper_weights, _ = learned(
        random_walks(Discrete(3), "terminated", np.ones_like), {"name": "cql", "normalize_rewards": False}
    )
    weights, _ = learned(random_walks(Discrete(3), "terminated", lambda rewards: np.full_like(rewards, 1000)), "cql")
    torch.testing.assert_close(weights, paper_weights, rtol=0, atol=1e-4)


def rare_rewards(size):
    """Action 1 pays `size` once in 250 steps. Action 0 always pays a quarter of what that is worth."""
    episodes = (
        episode([0, 0], [row % 2], [size * ((row % 500 == 1) if row % 2 else 0.001)], id=str(row))
        for row in range(2000)
    )
    return dataset_of(*episodes)


def test_the_unit_is_that_of_the_training_split_whatever_the_seed():
    dataset = rare_rewards(1000)
    runs = [
        orl.train(
            small_job(dataset, "iql", 1, {"seed": seed}, evaluation={"holdout": 0.25, "estimates": {"fqe_updates": 1}})
        )
        for seed in (0, 1)
    ]
    holdout_total = orl.estimate(runs[0]).logged.value * runs[0].assessment.episodes
    level = (dataset.returns().sum() - holdout_total) / (2000 - runs[0].assessment.episodes)
    first, second = (
        {key: final_state(run.path)[f"default/objective/reward_scale.{key}"] for key in ("level", "unit")}
        for run in runs
    )
    assert first == second
    assert first["level"] == pytest.approx(level)


def test_cqls_temperature_starts_at_the_reward_std_even_where_terminals_dominate_the_unit():
    spaces = orl.AgentSpaces(NUMBER, Box(-1, 1, (1,)))
    for end in ("terminated", "truncated"):
        dataset = dataset_of(episode(np.arange(101), np.zeros((100, 1)), [2, 4] * 50, end), spaces=spaces)
        run = orl.train(small_job(dataset, "cql", 1))
        unit = float(final_state(run.path)["default/objective/reward_scale.unit"])
        assert (unit > 10) == (end == "terminated")
        assert run.metrics()[0]["temperature"] * unit == pytest.approx(1, rel=1e-3)


def test_the_fitted_scale_gives_a_zero_prediction_td_errors_of_mean_0_and_std_1():
    scale = orl.RewardScale()
    rewards, discounts = torch.tensor([1.0, 2, 6, 3]), torch.tensor([0.5, 0.5, 0, 0.5])
    scale.fit(zip(rewards.split(3), discounts.split(3), strict=True))
    errors = scale.target(rewards, discounts, torch.zeros(4))
    assert (scale.level, errors.mean(), errors.std(correction=0)) == pytest.approx((3 / 0.625, 0, 1), abs=1e-6)


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_cql_goes_for_a_rare_large_reward(size):
    run = orl.train(small_job(rare_rewards(size), {"name": "cql", "learning_rate": 0.01}, 100, {"batch_size": 1000}))
    assert orl.load_policy(run.path).act([0])[0] == 1


@pytest.mark.parametrize("algorithm", ["bc", "iql"])
def test_unbounded_actions_are_learned_alike_at_any_size(algorithm):
    states = np.random.default_rng(0).uniform(-1, 1, 65)
    errors = []
    for centre, size in ((0, 1), (3000, 500), (0, 1e-3)):
        logged = episode(states, (centre + size * states[:-1, None]).astype("f"))
        dataset = dataset_of(logged, spaces=orl.AgentSpaces(NUMBER, NUMBER))
        settings = {"name": algorithm, "learning_rate" if algorithm == "bc" else "actor_learning_rate": 0.03}
        actions = orl.load_policy(orl.train(small_job(dataset, settings, 100)).path).act_batch(STATES)[0]
        errors.append(abs((actions - centre) / size - STATES).mean())
    assert errors == pytest.approx([errors[0]] * 3, abs=0.01)
    assert errors[0] < 0.15


def test_placeholders_in_a_stored_dataset_do_not_count_towards_a_sensors_scale():
    readings = np.random.default_rng(0).normal(21, 2, 2001)
    readings[[5, 900]] = -9999
    run = orl.train(small_job(dataset_of(episode(readings))))
    (moments,) = orl.load_policy(run.path).modules["default"].connectors.env_to_module.pieces[0].moments.values()
    real = readings[readings > 0]
    assert (moments.mean.item(), moments.deviation.item()) == pytest.approx((real.mean(), real.std()), rel=1e-3)
