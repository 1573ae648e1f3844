"""What every algorithm must do, a user's own included."""

import json
import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import offline_rl as orl
from offline_rl.algorithms.catalogue import ALGORITHMS
from offline_rl.connectors.action_layout import ActionLayout
from support.acting import replay
from support.data import NUMBER, dataset_of, episode, random_dataset, small_job
from support.learning import CONTINUOUS_ONLY

IMAGE = Box(0, 255, (8, 8, 3), np.uint8)
SPACES = {
    "discrete": orl.AgentSpaces(Discrete(4, start=1), Discrete(3, start=1)),
    "continuous": orl.AgentSpaces(Box(-1, 1, (2, 2), np.float64), Box(300, 500, (2,))),
    "image": orl.AgentSpaces(IMAGE, MultiDiscrete([2, 3])),
    "nested choices": orl.AgentSpaces(
        Dict(view=IMAGE, more=Tuple([NUMBER, MultiBinary(2), MultiDiscrete([2, 3])])),
        Dict(gear=Discrete(2), lights=MultiBinary(2)),
    ),
    "nested numbers": orl.AgentSpaces(Tuple([IMAGE, NUMBER]), Tuple([Box(0, 1, ()), Box(-3, 1, (2,))])),
}
MEMORIES = [None, {"type": "lstm", "size": 8, "burn_in": 2}, {"type": "attention", "size": 8, "context": 2}]

pytestmark = pytest.mark.parametrize("algorithm", [*ALGORITHMS, "support.user_code:SmoothedCloning"])


def refuses(algorithm, dataset):
    """Whether these are choices and it is not for them, in which case it must say so."""
    if algorithm not in CONTINUOUS_ONLY or not ActionLayout(dataset.spaces["agent"].action).choices:
        return False
    with pytest.raises(orl.InputError, match=r"is for continuous actions.*Use iql"):
        orl.train(small_job(dataset, algorithm))
    return True


def weights(run):
    return (run.path / "policy" / "weights.safetensors").read_bytes()


@pytest.mark.parametrize("memory", MEMORIES, ids=["plain", "lstm", "attention"])
@pytest.mark.parametrize("spaces", SPACES.values(), ids=SPACES)
def test_trains_and_its_saved_policy_acts_within_the_space(algorithm, spaces, memory):
    if refuses(algorithm, dataset := random_dataset(spaces)):
        return
    run = orl.train(small_job(dataset, algorithm, model={"hidden": [8], "memory": memory}))
    (row,) = run.metrics()
    assert any(name.startswith("loss/") for name in row)
    assert all(map(math.isfinite, row.values()))
    for sample in (False, True):
        for played in replay(orl.load_policy(run.path), spaces, list(dataset.episodes()), sample=sample):
            assert all(spaces.action.contains(action) for action in played.trajectories["agent"].actions)


@pytest.mark.parametrize("spaces", ["discrete", "continuous"])
def test_the_seed_alone_decides_the_weights(algorithm, spaces):
    if refuses(algorithm, dataset := random_dataset(SPACES[spaces])):
        return
    first, other = (orl.train(small_job(dataset, algorithm, training={"seed": seed})) for seed in (0, 1))
    assert weights(orl.train(first.path / "job.yaml")) == weights(first) != weights(other)


@pytest.mark.parametrize("memory", MEMORIES, ids=["plain", "lstm", "attention"])
def test_trains_in_bfloat16(algorithm, memory):
    model, training = {"hidden": [8], "memory": memory}, {"precision": "bfloat16"}
    for spaces in ["nested numbers"] if algorithm in CONTINUOUS_ONLY else ["nested numbers", "nested choices"]:
        run = orl.train(small_job(random_dataset(SPACES[spaces]), algorithm, model=model, training=training))
        assert all(map(math.isfinite, run.metrics()[0].values()))


def actions_after_training(algorithm, dataset):
    """The mean action in the states 0 and 1, and whether the algorithm learns from rewards."""
    job = small_job(dataset, algorithm, 300, {"batch_size": 64}, model={"hidden": [64, 64]})
    policy = orl.load_policy(orl.train(job).path)
    actions = policy.act_batch([[0], [1]] * 500, rng=np.random.default_rng(0))[0]
    return actions.reshape(-1, 2).mean(axis=0), bool(job.algorithm.needs)


def test_takes_the_rewarded_choice_over_the_common_one_unless_it_clones(algorithm):
    rewarded = [episode([state, 0], [state], [1]) for state in (0, 1)]
    common = [episode([state, 0], [1 - state], [0]) for state in (0, 1)]
    dataset = dataset_of(*rewarded * 2, *common * 3)
    if refuses(algorithm, dataset):
        return
    actions, uses_rewards = actions_after_training(algorithm, dataset)
    assert actions.tolist() == ([0, 1] if uses_rewards else [1, 0])


def test_moves_from_the_logs_mean_action_towards_the_rewarded_one_unless_it_clones(algorithm):
    best, logged = np.array([2.0, 8.0]), np.linspace(0.5, 9.5, 19)
    steps = [episode([state, 0], [[action]], [-abs(action - best[state])]) for state in (0, 1) for action in logged]
    dataset = dataset_of(*steps, spaces=orl.AgentSpaces(NUMBER, Box(0, 10, (1,))))
    actions, uses_rewards = actions_after_training(algorithm, dataset)
    if uses_rewards:
        assert actions == pytest.approx(best, abs=1.5)
    else:
        assert actions == pytest.approx([logged.mean()] * 2, abs=0.5)


def test_never_takes_a_masked_action(algorithm):
    dataset = dataset_of(episode([0, 1], [1], action_masks=[[1, 1], [1, 1]]))
    if refuses(algorithm, dataset):
        return
    policy = orl.load_policy(orl.train(small_job(dataset, algorithm, 50)).path)
    for allowed in (0, 1):
        mask = np.arange(2) == allowed
        assert policy.act([0], action_mask=mask)[0] == policy.act([0], info={"action_mask": mask})[0] == allowed


def test_mixed_actions_are_learned_or_refused_at_once(algorithm, home):
    spaces = orl.AgentSpaces(NUMBER, Dict(gear=Discrete(3), pedal=Box(0, 1, (1,))))
    job = small_job(random_dataset(spaces), algorithm)
    if algorithm in ("cql", "reward_model", *CONTINUOUS_ONLY):
        with pytest.raises(orl.InputError, match=r"mix discrete and continuous parts|is for continuous actions"):
            orl.train(job)
        assert not (home / "runs").exists()
    else:
        assert spaces.action.contains(orl.load_policy(orl.train(job).path).act([0])[0])


def test_its_settings_are_saved_and_a_wrong_one_is_refused(algorithm):
    dataset = random_dataset(SPACES["continuous"])
    run = orl.train(small_job(dataset, {"name": algorithm, "learning_rate": 0.5}))
    assert json.loads((run.path / "report.json").read_text())["runs"][0]["job"]["algorithm"]["learning_rate"] == 0.5
    with pytest.raises(orl.InputError, match="Did you mean 'learning_rate'"):
        small_job(dataset, {"name": algorithm, "learning_rat": 0.5})
