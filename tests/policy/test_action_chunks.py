"""The queue of a chunk's actions, wherever a policy acts, and what flows and chunks go with."""

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl as orl
from offline_rl.policy.serving import ServedPolicy
from support.acting import Tap
from support.data import NUMBER, dataset_of, episode, random_dataset, small_job
from support.environments import COUNTDOWN
from support.learning import put_out
from support.runs import final_state

SPACES = orl.AgentSpaces(NUMBER, Box(0, 100, (1,)))
CHUNK = {"length": 4, "execute": 3}
FLOW = {"name": "flow_bc", "flow_steps": 2}


def trained(algorithm="bc", spaces=SPACES, **settings):
    return orl.train(small_job(random_dataset(spaces), algorithm, **settings), progress=False)


@pytest.fixture
def stepper():
    """Its chunks are 1, 2, 3 and 4 above the observation."""
    policy = orl.load_policy(trained(action_chunk=CHUNK, connectors=["relative_actions"]).path)
    module = policy.modules["default"]
    for buffer in module.connectors.module_to_env.pieces[1].moments.buffers():
        buffer.zero_()
    put_out(module.network.head, [1.0, 2.0, 3.0, 4.0])
    return policy


def test_a_policy_plays_the_executed_part_of_a_chunk_without_running_its_network_again(stepper):
    calls = Tap(stepper.modules["default"].network.head)
    state, actions = None, []
    for observation in (10, 0, 0, 98, 0, 0, 30):
        action, state = stepper.act([observation], state)
        actions.append(action.item())
    assert actions == [11, 12, 13, 99, 100, 100, 31]
    assert len(calls.rows()) == 3


def test_each_row_of_a_batch_is_at_its_own_place_in_a_chunk(stepper):
    first = stepper.act([10])[1]
    second = stepper.act([0], first)[1]
    assert stepper.act_batch([[50], [60], [70]], [second, None, first])[0].ravel().tolist() == [13, 61, 12]


def test_every_episode_of_a_runner_starts_with_a_new_chunk_and_has_no_probabilities(stepper):
    arguments = {"length": 4, "bounds": (0, 100)}
    recorded = orl.record(COUNTDOWN, env_args=arguments, name="played", episodes=3, envs=2, policy=stepper)
    assert [(played.actions.ravel().tolist(), played.action_logps) for played in recorded.episodes()] == [
        ([1, 2, 3, 4], None)
    ] * 3


def test_the_served_state_holds_the_queue():
    run = trained(action_chunk=CHUNK)
    served, policy = ServedPolicy(orl.promote(run, name="arm", force=True).path, ()), orl.load_policy(run.path)
    text = state = None
    for observation in ([1.0], [-2.0], [3.0], [-4.0]):
        (answer,) = served.answer([{"observation": observation, "state": text}], None, None, 0)
        action, state = policy.act(observation, state)
        text = answer.state
        assert (answer.action, answer.probability) == (action.tolist(), None)


def test_onnx_plays_a_flows_chunks_as_the_policy_does():
    spaces = orl.AgentSpaces(Box(-3, 3, (3,), np.float64), Dict(grip=Box(0, 1, (), np.float64), move=Box(-9, 9, (2,))))
    pieces = [
        {"type": "sin_cos_angles", "indices": [2]},
        {"type": "relative_actions", "indices": [0, 1], "action_key": "move"},
        "previous_actions_rewards",
    ]
    policy = orl.load_policy(trained(FLOW, spaces, action_chunk=CHUNK, connectors=pieces, fallback=True).path)
    session = onnxruntime.InferenceSession(str(orl.export_policy(policy, "policy.onnx").path))
    types = {"tensor(float)": "f4", "tensor(double)": "f8", "tensor(bool)": "?", "tensor(int32)": "i4"}
    inputs = {node.name: np.zeros((2, *node.shape[1:]), types[node.type]) for node in session.get_inputs()}
    names, states = [node.name for node in session.get_outputs()], None
    assert "probability" not in names
    for step in range(8):
        if step == 2:
            states[1] = None
            for values in inputs.values():
                values[1] = 0
        inputs["obs"] = np.random.default_rng(step).uniform(-3, 3, (2, 3))
        inputs["noise"] = np.random.default_rng(step).standard_normal((2, 12), np.float32)
        outputs = dict(zip(names, session.run(None, inputs), strict=True))
        inputs |= {name.removeprefix("next_"): values for name, values in outputs.items() if name.startswith("next_")}
        actions, states = policy.act_batch(inputs["obs"], states, rewards=[0, 0], rng=np.random.default_rng(step))
        for key, expected in actions.items():
            np.testing.assert_allclose(outputs[f"action.{key}"], expected, atol=1e-4)


def test_a_flows_rollouts_depend_on_their_seed_alone():
    policy = orl.load_policy(trained(FLOW, action_chunk=CHUNK).path)

    def actions(envs):
        with orl.EnvRunner(COUNTDOWN, {"length": 5, "bounds": (0, 100)}, envs=envs) as runner:
            return np.array([played.trajectories["agent"].actions for played in runner.run(policy, 2, seed=0)])

    first, second = actions(1)
    assert abs(first - second).max() > 1
    np.testing.assert_allclose(actions(2), [first, second], atol=1e-3)


def test_a_flow_explores_without_probabilities_and_a_chunk_cannot(stepper):
    with pytest.warns(orl.OfflineRLWarning, match="draws its actions although choose_action"):
        flow = orl.load_policy(trained(FLOW, connectors=["choose_action"]).path)
    result = flow.act_detailed([[0]] * 50, explore=0.5, rng=np.random.default_rng(0))
    assert (result.probabilities, len(np.unique(result.actions)) > 40) == ([None] * 50, True)
    with pytest.raises(orl.InputError, match="predicts chunks"):
        stepper.act_detailed([[0]], explore=0.5)
    with pytest.raises(orl.InputError, match="what act"):
        stepper.act([0], flow.act([0])[1])


@pytest.mark.parametrize(
    ("algorithm", "action", "chunk", "message"),
    [
        ("iql", NUMBER, CHUNK, "IQL learns one action for each step.*Use fql"),
        ("bc", Discrete(2), CHUNK, "action_chunk is for continuous actions"),
        ("auto", Discrete(2), CHUNK, "action_chunk is for continuous actions"),
        ("bc", NUMBER, {"length": 13}, "no training episode has more steps than 12"),
        ("bc", NUMBER, {"length": 2, "execute": 3}, r"execute \(3\) cannot be more than length"),
    ],
)
def test_chunks_that_cannot_be_used_are_refused(algorithm, action, chunk, message, home):
    with pytest.raises(orl.InputError, match=message):
        trained(algorithm, orl.AgentSpaces(NUMBER, action), action_chunk=chunk)
    assert not (home / "runs").exists()


@pytest.mark.parametrize("algorithm", ["bc", "flow_bc", "fql"])
def test_a_warm_start_keeps_the_chunks_and_the_actions_within_wider_bounds(algorithm):
    def log(low, high):
        actions = np.linspace(40, 60, 8, dtype="f")[:, None]
        return dataset_of(episode(range(9), actions), spaces=orl.AgentSpaces(NUMBER, Box(low, high, (1,))))

    def chunk_of(run):
        state = orl.load_policy(run.path).act([1], rng=np.random.default_rng(0))[1]
        return state.queue["action"].ravel().tolist()

    first = orl.train(small_job(log(0, 100), algorithm, action_chunk=CHUNK))
    later = orl.train(small_job(log(-50, 400), {"name": algorithm, "learning_rate": 1e-12}, 1, init=first))
    assert chunk_of(later) == pytest.approx(chunk_of(first), abs=1e-3)


def test_fql_starts_its_flow_from_a_clones_and_other_heads_start_afresh():
    clone = trained(FLOW)
    weights = orl.load_policy(clone.path).modules["default"].network.state_dict()
    with pytest.warns(orl.OfflineRLWarning, match="The policy network .* acts in a single step"):
        run = trained({"name": "fql", "learning_rate": 1e-30}, init=clone)
    assert all(final_state(run.path)[f"default/objective/flow.{key}"].equal(value) for key, value in weights.items())
    with pytest.warns(orl.OfflineRLWarning, match="only one of the two is a flow"):
        assert not orl.load_policy(trained("iql", init=clone).path).modules["default"].samples
    with pytest.warns(orl.OfflineRLWarning, match="chunks differ in length"):
        trained(FLOW, init=clone, action_chunk=CHUNK)
