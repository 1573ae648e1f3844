"""An exported policy, run by onnxruntime alone, against the policy itself."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import offline_rl as orl
from offline_rl.episodes.spaces import map_values, to_leaves
from support.data import NUMBER, assert_same, dataset_of, random_dataset, random_episode, small_job
from support.environments import COME_AND_GO

VECTOR, FORCE = Box(-5, 5, (3,)), Box(-2, 3, (2,))
NESTED = Dict(
    place=Box(1e4, 1e4 + 1, (2,), np.float64),
    kind=Discrete(3, start=1),
    flags=MultiBinary(2),
    view=Box(0, 255, (8, 8, 3), np.uint8),
)
TYPES = {"tensor(float)": "f4", "tensor(double)": "f8", "tensor(bool)": "?", "tensor(string)": "O"}
CASES = {
    "plain": (VECTOR, Discrete(3), "cql", [], None),
    "frame stacking": (VECTOR, FORCE, "cql", [orl.FrameStacking(3), orl.PreviousActionsAndRewards(2, 2)], None),
    "dict": (NESTED, Dict(pick=MultiDiscrete([2, 3]), force=FORCE), "bc", [orl.FrameStacking(2)], None),
    "lstm": (VECTOR, FORCE, "marwil", [orl.PreviousActionsAndRewards()], {"type": "lstm", "size": 8, "layers": 2}),
    "attention": (
        VECTOR,
        FORCE,
        "bc",
        ["support.user_code:Difference"],
        {"type": "attention", "size": 8, "context": 4},
    ),
}


class OnnxPolicy:
    """Runs an exported file, carrying its state from step to step."""

    def __init__(self, path, rows):
        self.session = onnxruntime.InferenceSession(str(path))
        inputs = self.session.get_inputs()
        self.types = {tensor.name: TYPES.get(tensor.type, tensor.type[7:-1]) for tensor in inputs}
        self.state = {
            tensor.name: np.zeros((rows, *tensor.shape[1:])) for tensor in inputs if tensor.name.startswith("state.")
        }

    def act(self, values):
        inputs = {name: np.asarray((values | self.state)[name], dtype) for name, dtype in self.types.items()}
        names = [tensor.name for tensor in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, inputs), strict=True))
        self.state = {name: outputs.pop(f"next_{name}") for name in self.state}
        self.valid = outputs.pop("valid")
        self.probability = outputs.pop("probability", None)
        return outputs


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_onnx_acts_as_the_policy_over_whole_episodes(case, recwarn):
    observation, action, algorithm, pieces, memory = CASES[case]
    spaces = orl.AgentSpaces(observation, action)
    run = orl.train(
        small_job(random_dataset(spaces), algorithm, connectors=pieces, model={"hidden": [8], "memory": memory})
    )
    policy = orl.load_policy(run.path, allow=["support"])
    deployed = OnnxPolicy(orl.export_policy(policy, "policy.onnx").path, rows=3)
    assert not [warning for warning in recwarn if warning.category is orl.OfflineRLWarning]
    assert ("reward" in deployed.types) == (case in ("frame stacking", "lstm"))
    episodes = [random_episode(spaces, 40, seed) for seed in (10, 20, 30)]
    states = None
    all_actions = []
    for step in range(40):
        observations = map_values(
            lambda *leaves, step=step: np.stack([leaf[step] for leaf in leaves]),
            *(episode.observations for episode in episodes),
        )
        # At the first step this is a reward that does not exist, and must have no effect.
        rewards = [episode.rewards[step - 1] for episode in episodes]
        actions, states = policy.act_batch(observations, states, rewards=rewards)
        expected = to_leaves(action, actions, "action")
        assert_same(expected, deployed.act(to_leaves(observation, observations, "obs") | {"reward": rewards}), 1e-5)
        all_actions.append(np.concatenate([leaf.ravel() for leaf in expected.values()]))
    assert np.ptp(all_actions, axis=0).max() > 0


def test_a_drawn_continuous_action_has_its_probability_also_at_a_bound():
    dataset = random_dataset(orl.AgentSpaces(NUMBER, Box(0, 5, (1,))))
    run = orl.train(small_job(dataset, connectors=[orl.ChooseAction(sample=True)]))
    exported = OnnxPolicy(orl.export_policy(run, "policy.onnx").path, 40)
    observations, noise = np.zeros((40, 1)), np.random.default_rng(0).standard_normal((40, 1), np.float32)
    actions = exported.act({"obs": observations, "noise": noise})["action"]
    expected = orl.load_policy(run.path).act_detailed(observations, rng=np.random.default_rng(0))
    assert {0, 5} <= set(actions.ravel())
    assert exported.probability == pytest.approx(expected.probabilities, rel=1e-3)


def test_a_table_goes_in_and_out_as_words(cli):
    frame = pd.DataFrame({"sky": ["wet", "dry"] * 20, "level": np.arange(40.0), "action": ["open", "shut"] * 20})
    dataset = orl.import_dataset(frame, name="data", columns={"obs": "sky,level"})
    run = orl.train(small_job(dataset, {"name": "bc", "learning_rate": 0.05}, 50))
    result = cli("export", run.path, "--out", "out/policy.onnx", "--json").json
    assert (result["inputs"]["obs.sky"], result["outputs"]) == (
        "string [batch]",
        {
            "action": "string [batch]",
            "probability": "float [batch]",
            "unknown": "bool [batch]",
            "valid": "bool [batch]",
        },
    )
    frame.loc[38:, "sky"] = ["hail", "snow"]
    outputs = OnnxPolicy("out/policy.onnx", 40).act(
        {"obs.sky": frame["sky"], "obs.level": frame["level"].to_numpy()[:, None]}
    )
    expected = orl.load_policy(run.path).act_detailed(frame)
    assert (outputs["action"].tolist(), expected.actions[:38]) == (expected.actions, frame["action"][:38].tolist())
    assert outputs["unknown"].tolist() == expected.unknown == [False] * 38 + [True] * 2


@pytest.mark.parametrize(("actions", "no_action"), [(["open", "shut"], ""), ([0, 1], -1), ([0.25, 0.5], np.nan)])
def test_a_row_that_act_would_refuse_gets_no_action_and_keeps_its_state(actions, no_action):
    frame = pd.DataFrame({"sky": ["wet", "dry"] * 4, "level": np.arange(8.0), "action": actions * 4, "episode": 0})
    dataset = orl.import_dataset(frame, name="data", columns={"obs": "sky,level"})
    run = orl.train(small_job(dataset, connectors=[orl.FrameStacking(2)]))
    deployed = OnnxPolicy(orl.export_policy(run, "a.onnx").path, 4)
    outputs = deployed.act({"obs.sky": ["wet", "", "wet", "dry"], "obs.level": [[1], [1], [np.nan], [np.inf]]})
    assert deployed.valid.tolist() == [True, False, False, False]
    np.testing.assert_equal(outputs["action"].ravel().tolist()[1:], [no_action] * 3)
    assert min(actions) <= outputs["action"].ravel()[0] <= max(actions)
    assert deployed.state["state.mask"].ravel().tolist() == [True, False, False, False]
    assert not deployed.state["state.obs.level"][1:].any()


def test_masks_infos_and_noise_are_inputs():
    recorded = orl.Episode(
        observations=np.zeros((3, 1), "f"),
        actions=np.array([0, 2]),
        infos=[{"load": 1.0, "action_mask": np.array([1, 0, 1], bool)}] * 3,
    )
    pieces = [orl.InfoToObservation(["load"]), orl.ChooseAction(sample=True)]
    run = orl.train(small_job(dataset_of(recorded, spaces=orl.AgentSpaces(NUMBER, Discrete(3))), connectors=pieces))
    masks = np.array([[0, 1, 1], [1, 1, 0]] * 25, bool)
    noise = np.random.default_rng(0).standard_normal((50, 1), "f")
    expected, _ = orl.load_policy(run.path).act_batch(
        np.zeros((50, 1)), infos=[{"load": 2.0}] * 50, action_masks=masks, rng=np.random.default_rng(0)
    )
    inputs = {"obs": np.zeros((50, 1)), "info.load": np.full(50, 2.0), "action_mask": masks, "noise": noise}
    assert (
        OnnxPolicy(orl.export_policy(run, "policy.onnx").path, 50).act(inputs)["action"].tolist() == expected.tolist()
    )
    assert set(expected) == {0, 1, 2}


class Branching(orl.InputPiece):
    def forward(self, window):
        window["obs"] = window["obs"] * (2 if window["obs"].sum() > 0 else 3)


def test_what_cannot_be_exported_is_explained(cli, tmp_path):
    team = orl.train(small_job(orl.record(COME_AND_GO, name="team", episodes=2), evaluation={"episodes": 0}))
    assert "Choose with --module, from: module_0, module_1" in cli("export", team.path, "--out", "a.onnx").err
    assert "ends in .onnx" in cli("export", team.path, "--out", "a.pt").err
    assert "has no best weights" in cli("export", team.path, "--out", "a.onnx", "--best").err
    run = orl.train(small_job(random_dataset(orl.AgentSpaces(NUMBER, Discrete(2))), connectors=[Branching()]))
    with pytest.raises(orl.InputError, match="not branch on their values"):
        orl.export_policy(run, "a.onnx", allow=[__name__])
    assert not (tmp_path / "a.onnx").exists()


def test_a_batch_acts_as_its_rows_do_one_by_one():
    spaces = orl.AgentSpaces(VECTOR, FORCE)
    run = orl.train(small_job(random_dataset(spaces), model={"hidden": [8], "memory": "lstm"}))
    policy = orl.load_policy(run.path)
    rows = random_episode(spaces, 3, 5).observations
    _, states = policy.act_batch(rows)
    states[1] = None
    singly = [policy.act(row, state)[0] for row, state in zip(rows, states, strict=True)]
    assert_same(policy.act_batch(list(rows), states)[0], np.stack(singly), 1e-6)
    with pytest.raises(orl.InputError, match="use act_batch"):
        policy.act(rows)
    with pytest.raises(orl.InputError, match="4 observations, but 2 states"):
        policy.act_batch(rows, states[:2])
