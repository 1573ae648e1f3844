import math

import numpy as np
import pytest
from scipy.stats import norm

import offline_rl as orl
from offline_rl.evaluation.rollouts.env_adapters import Turn
from offline_rl.evaluation.rollouts.live_episode import LiveEpisode
from support.acting import untrained_policy
from support.data import small_job
from support.environments import COME_AND_GO, COUNTDOWN, TURNS
from support.user_code import Events


def record(env, episodes=2, **options):
    return orl.record(env, name="data", episodes=episodes, **options)


def policy_for(dataset):
    return untrained_policy(orl.OfflineData(dataset, connectors=[]))


@pytest.mark.parametrize("sample", [False, True])
def test_the_same_seeds_give_the_same_episodes_in_any_number_of_environments(sample):
    policy = policy_for(record("CartPole-v1"))

    def lengths(envs, seed):
        with orl.EnvRunner("CartPole-v1", envs=envs) as runner:
            return [episode.steps for episode in runner.run(policy, 7, seed, sample)]

    assert lengths(1, seed=5) == lengths(3, seed=5) == lengths(20, seed=5)
    assert lengths(1, seed=5)[1:] == lengths(3, seed=6)[:-1]
    assert len(set(lengths(1, seed=5))) > 1


def test_each_round_has_exactly_the_episodes_asked_for_with_that_rounds_weights():
    events = Events()
    dataset = record(COUNTDOWN, env_args={"bounds": [-1, 1]})
    evaluation = {"env": COUNTDOWN, "episodes": 5, "every": 2, "envs": 2}
    run = orl.train(small_job(dataset, "bc", 6, {"checkpoint_every": 2}, evaluation=evaluation, callbacks=[events]))
    assert [(result.updates, result.episodes) for result in run.evaluations()] == [(2, 5), (4, 5), (6, 5)]
    expected = {path.name: orl.load_policy(path).act([0])[0].item() for path in (run.path / "checkpoints").iterdir()}
    assert len(set(expected.values())) == 3
    ended = events.contexts("episode_end")
    assert len(ended) == 15
    for context in ended:
        first_action = context.episode.trajectories["agent"].actions[0].item()
        assert first_action == pytest.approx(expected[f"{context.updates:09d}"], abs=1e-6)


@pytest.mark.parametrize(("max_steps", "length"), [(7, 7), (None, 10_000)])
def test_an_endless_environment_stops_at_a_limit_as_truncated(max_steps, length):
    (episode,) = record(COUNTDOWN, 1, env_args={"length": None}, max_steps=max_steps).episodes()
    assert (len(episode), episode.end, episode.observations[-1].item()) == (length, "truncated", length)


def test_a_live_episode_keeps_the_unscaled_action_and_a_recording_stores_the_scaled_one():
    arguments = {"bounds": [300, 500], "length": 40}
    events = Events()
    policy = policy_for(record(COUNTDOWN, env_args=arguments))
    (stored,) = record(COUNTDOWN, 1, env_args=arguments, policy=policy, sample=True, callbacks=[events]).episodes()
    (context,) = events.contexts("episode_end")
    live = context.episode.trajectories["agent"]
    sampled = np.array(live.sampled_actions)
    assert abs(sampled).max() > 1
    assert stored.actions == pytest.approx(400 + 100 * sampled.clip(-1, 1))
    assert stored.actions.tolist() == np.array(context.env.received).tolist()
    assert live.state.steps == 40

    means = np.array([(policy.act(observation)[0] - 400) / 100 for observation in stored.observations[:-1]])
    # A clipped action has the probability of all that lies beyond its bound.
    beyond = norm.logsf(1, np.sign(sampled) * means)
    in_unit_box = np.where(abs(sampled) >= 1, beyond, norm.logpdf(sampled, means))[:, 0]
    assert stored.action_logps == pytest.approx(in_unit_box - math.log(100), abs=1e-4)


def test_a_policy_function_can_report_its_log_probabilities():
    def play(observation, state):
        state["calls"] = state.get("calls", 0) + 1
        return orl.Decision(state["calls"] % 2, log_prob=-state["calls"])

    for episode in record(COUNTDOWN, policy=play).episodes():
        assert (episode.actions.tolist(), episode.action_logps.tolist()) == ([1, 0, 1], [-1, -2, -3])


def test_agents_may_join_late_and_leave_early():
    (episode,) = record(COME_AND_GO, 1).episodes()
    by_agent = {
        agent: (trajectory.env_steps.tolist(), trajectory.total_reward, trajectory.end)
        for agent, trajectory in episode.agents.items()
    }
    assert by_agent == {
        "early": ([0, 1], 2, "terminated"),
        "steady": ([0, 1, 2, 3], 4, "terminated"),
        "late": ([2, 3], 2, "truncated"),
    }
    assert (len(episode), episode.agents["late"].observations.tolist()) == (4, [2, 3, 4])


def test_the_return_includes_the_rewards_of_an_agent_that_never_acts():
    episode = LiveEpisode(0, 0)
    episode.add_turn(Turn(to_act={"first": (0, {})}))
    episode.add_decisions({"first": orl.Decision(0)})
    episode.add_turn(Turn(rewards={"first": 1, "second": -3}))
    assert episode.total_reward == -2


def test_a_reward_between_an_agents_turns_goes_to_its_last_action():
    (episode,) = record(TURNS, 1).episodes()
    first, second = episode.agents["first"], episode.agents["second"]
    assert first.rewards.tolist() == [1 + 20, 3 + 40]
    # The 10 from before its first turn has no earlier action to go to.
    assert second.rewards.tolist() == [10 + 2 + 30, 4]
    assert (first.observations.ravel().tolist(), second.env_steps.tolist()) == ([0, 2, 4], [1, 3])
    assert first.action_masks[0].tolist() == [False, True, True]
    assert first.action_logps == pytest.approx([math.log(1 / 2)] * 2)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean: `CartPole`"),
        ("no_such_module:Env", {}, "Cannot import 'no_such_module'"),
        ("CartPole-v1", {"env_args": {"colour": 1}}, "cannot be made with the arguments"),
        ("CartPole-v1", {"policy": "nowhere"}, "holds no policy"),
        ("FrozenLake-v1", {"env_args": {"map_name": "5x5"}}, "cannot be made with the arguments"),
        ("CartPole-v1", {"policy": lambda observation: 5}, "The policy function returned 5"),
        ("CartPole-v1", {"policy": lambda observation, speed: 0}, "A policy function takes the observation"),
        (COUNTDOWN, {"policy": lambda observation: 5}, r"outside Discrete\(2\)"),
    ],
)
def test_a_recording_that_cannot_be_made_says_why(env, options, message):
    with pytest.raises(orl.InputError, match=message):
        record(env, **options)
    assert orl.list_datasets() == []


def test_a_step_limit_that_the_environment_would_never_reach_is_reported():
    with pytest.warns(orl.OfflineRLWarning, match="itself stops after 200 steps"):
        record("Pendulum-v1", 1, max_steps=400)
