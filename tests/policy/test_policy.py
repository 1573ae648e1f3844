import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box

import offline_rl as orl
from support.data import dataset_of, episode, random_dataset, small_job

SPACES = orl.AgentSpaces(Box(-1, 1, (3,)), Box(0, 10, (2,)))
OBSERVATIONS = [[0.1, 0.2, 0.3], [0.5, -0.5, 0.0], [1.0, 0.0, -1.0]]

ACT_IN_A_NEW_PROCESS = """
import json, sys
import offline_rl as orl

policy, state, actions = orl.load_policy(sys.argv[1], allow=["support"]), None, []
for observation in json.loads(sys.argv[2]):
    action, state = policy.act(observation, state, reward=1.0)
    actions.append(action.tolist())
print(json.dumps([actions, "ray" in sys.modules]))
"""


def trained(**settings):
    return orl.train(small_job(random_dataset(SPACES), **settings))


def play(policy):
    state, actions = None, []
    for observation in OBSERVATIONS:
        action, state = policy.act(observation, state, reward=1.0)
        actions.append(action.tolist())
    return actions


def test_a_policy_folder_alone_acts_the_same_in_a_new_process_without_ray(tmp_path):
    run = trained(
        connectors=["support.user_code:Difference", "previous_actions_rewards"],
        model={"hidden": [8], "memory": "lstm", "encoder": {"type": "support.user_code:Projection", "size": 5}},
    )
    expected = play(orl.load_policy(run.path, allow=["support"]))
    folder = (run.path / "policy").rename(tmp_path / "deployed")
    assert sorted(path.name for path in folder.iterdir()) == ["policy.json", "weights.safetensors"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OFFLINE_RL_HOME": "nowhere"}
    printed = subprocess.check_output(
        [sys.executable, "-c", ACT_IN_A_NEW_PROCESS, folder, str(OBSERVATIONS)], env=environment
    )
    actions, imported_ray = json.loads(printed)
    assert np.array(actions) == pytest.approx(np.array(expected), abs=1e-6)
    assert not imported_ray


def test_acting_does_not_change_the_state_that_was_passed_in():
    policy = orl.load_policy(trained(connectors=["frame_stacking"], model={"memory": "attention"}).path)
    _, state = policy.act(OBSERVATIONS[0])
    first, second = (policy.act(OBSERVATIONS[1], state)[0].tolist() for _ in range(2))
    assert first == second != policy.act(OBSERVATIONS[1])[0].tolist()


@pytest.mark.parametrize("place", ["piece", "encoder"])
def test_code_that_a_policy_names_is_not_imported_without_permission(tmp_path, monkeypatch, place):
    description = trained().path / "policy" / "policy.json"
    document = json.loads(description.read_text())
    module = document["modules"][0]
    spec = {"type": "planted:Thing"}
    if place == "piece":
        module["connectors"]["env_to_module"].append(spec)
    else:
        module["model"]["encoder"] = spec
    description.write_text(json.dumps(document))
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(orl.InputError, match=r"allow=\[.planted.\]"):
        orl.load_policy(description.parent, allow=["plant"])
    assert not (tmp_path / "imported").exists()


def test_damaged_weights_are_named():
    weights = trained().path / "policy" / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(orl.InputError, match=r"weights\.safetensors is missing or damaged"):
        orl.load_policy(weights.parent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), r"shape \(2,\), but the policy was trained on Box\(shape \(3,\)"),
        (([1, 2, np.nan],), "NaN"),
        ((["a", "b", "c"],), "must be an array of numbers"),
        (([1, 2, 3], "state"), "state must be None at an episode's start"),
    ],
)
def test_bad_input_to_act_is_explained(arguments, message):
    with pytest.raises(orl.InputError, match=message):
        orl.load_policy(trained().path).act(*arguments)


def test_a_policy_that_needs_rewards_asks_for_them():
    policy = orl.load_policy(trained(connectors=["previous_actions_rewards"]).path)
    _, state = policy.act(OBSERVATIONS[0])
    with pytest.raises(orl.InputError, match=r"act\(\) must be given reward="):
        policy.act(OBSERVATIONS[1], state)
    with pytest.raises(orl.InputError, match="The reward is nan"):
        policy.act(OBSERVATIONS[1], state, reward=np.nan)


def test_a_policy_that_was_trained_with_masks_asks_for_one():
    policy = orl.load_policy(orl.train(small_job(dataset_of(episode([0, 1], action_masks=[[1, 0]])))).path)
    with pytest.raises(orl.InputError, match="trained with action masks, but got none"):
        policy.act([0])
    with pytest.raises(orl.InputError, match="trained with action masks, but got none"):
        policy.act_batch([[0], [0]], action_masks=[[1, 0], None])
    assert policy.act([0], action_mask=[0, 1])[0] == policy.act([0], info={"action_mask": [0, 1]})[0] == 1
    with pytest.warns(orl.OfflineRLWarning, match="info has none, so every action is allowed"):
        policy.act([0], info={})


def test_rows_may_be_text_and_columns_may_be_series():
    frame = pd.DataFrame({"level": [1.5, 2.5], "shift": ["day", "night"], "action": [0, 1]}, index=[7, 3])
    policy = orl.load_policy(
        orl.train(small_job(orl.import_dataset(frame, name="log", columns={"obs": "level,shift"}))).path
    )
    expected = policy.act_batch(frame)[0].tolist()
    assert policy.act_batch(dict(frame.items()))[0].tolist() == expected
    assert policy.act_batch(frame.astype(str))[0].tolist() == expected
