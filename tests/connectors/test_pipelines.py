import pytest
import torch

import offline_rl as orl
from support import user_code
from support.data import dataset_of, episode, in_order, small_job


def names(pipeline):
    return [piece.name for piece in pipeline]


def pipelines(run):
    return run.record.modules["default"]["pipelines"]


@pytest.fixture
def dataset():
    return dataset_of(episode([1, 2, 3], [0, 1]))


def test_the_defaults_print_as_named_pieces():
    assert repr(orl.Connectors()).splitlines() == [
        "env_to_module: mean_std_filter(clip=10.0) -> flatten_observations",
        "learner: returns -> n_step(steps=1)",
        "module_to_env: choose_action(sample=False) -> unsquash_actions -> clip_actions",
    ]


def test_pieces_are_edited_by_name_or_class():
    pipeline = orl.Connectors().env_to_module
    pipeline.prepend(orl.FrameStacking()).append(user_code.Difference()).remove(orl.MeanStdFilter)
    pipeline.insert_before("flatten_observations", "previous_actions_rewards")
    pipeline.insert_after("Difference", {"type": "mean_std_filter", "clip": 3})
    assert names(pipeline) == [
        "frame_stacking",
        "previous_actions_rewards",
        "flatten_observations",
        "Difference",
        "mean_std_filter",
    ]
    with pytest.raises(orl.InputError, match="Did you mean 'frame_stacking'"):
        pipeline.remove("frame_stack")
    with pytest.raises(orl.InputError, match="n_step belongs in the learner pipeline"):
        pipeline.append(orl.NStep())


def test_a_piece_of_a_defaults_class_replaces_that_default():
    connectors = orl.Connectors([orl.NStep(3), orl.RewardClipping(), orl.MeanStdFilter(clip=None)])
    assert names(connectors.env_to_module) == ["mean_std_filter", "flatten_observations"]
    assert [piece.steps for piece in connectors.learner if piece.name == "n_step"] == [3]


@pytest.mark.parametrize(
    "supplied",
    [
        orl.FrameStacking(2),
        [orl.FrameStacking(2)],
        [{"type": "frame_stacking", "frames": 2}],
        orl.Pipeline.default("env_to_module", [orl.FrameStacking(2)]),
        orl.Connectors([orl.FrameStacking(2)]),
        user_code.stack_vectors,
        "support.user_code:stack_vectors",
        lambda observation_space, action_space: orl.FrameStacking(2),
    ],
)
def test_every_way_of_supplying_a_piece_gives_the_same_pipeline(dataset, supplied):
    run = orl.train(small_job(dataset, connectors=supplied))
    assert pipelines(run)[0] == (
        "env_to_module: mean_std_filter(clip=10.0) -> frame_stacking(frames=2) -> flatten_observations"
    )


@pytest.mark.parametrize(
    ("supplied", "message"),
    [
        (3, "must be a piece, a list of pieces, a Pipeline"),
        (lambda observation_space, action_space: 3, "must be a piece, a list of pieces, a Pipeline"),
        (lambda space: [], "takes the observation space and the action space"),
        ([3], "Expected a connector piece"),
        (["frame_stack"], "Did you mean 'frame_stacking'"),
        ([{"type": "frame_stacking", "frame": 2}], "Did you mean 'frames'"),
        ([{"type": "frame_stacking", "frames": 0}], "frames: Input should be greater than 0"),
        (["support.user_code:Projection"], r"is not a subclass of offline_rl\.Piece"),
        ({"lerner": []}, "Did you mean 'learner'"),
        ({"learner": ["n_step", "returns"]}, "must come before n_step"),
    ],
)
def test_anything_else_is_a_clear_error(dataset, supplied, message):
    with pytest.raises(orl.InputError, match=message):
        orl.OfflineData(dataset, connectors=supplied)


def test_a_bad_argument_in_python_is_the_same_kind_of_error():
    with pytest.raises(orl.InputError, match=r"frame_stacking: .*greater than 0"):
        orl.FrameStacking(frames=0)


@pytest.mark.parametrize(
    ("switch", "pieces", "expected"),
    [
        ("env_to_module", [], "env_to_module: (empty)"),
        ("module_to_env", ["choose_action"], "module_to_env: choose_action(sample=False)"),
    ],
)
def test_a_switch_leaves_out_one_pipelines_defaults(dataset, switch, pieces, expected):
    usual = pipelines(orl.train(small_job(dataset, "cql", connectors=pieces)))
    changed = pipelines(orl.train(small_job(dataset, "cql", connectors=pieces, default_connectors={switch: False})))
    assert set(changed) - set(usual) == {expected}


@pytest.mark.parametrize(
    ("switch", "message"), [("learner", "has no n_step piece"), ("module_to_env", "Add the choose_action piece")]
)
def test_a_missing_piece_is_named_before_training(dataset, switch, message, home):
    with pytest.raises(orl.InputError, match=message):
        orl.train(small_job(dataset, "cql", default_connectors={switch: False}))
    assert not (home / "runs").exists()


def test_a_piece_that_would_have_no_effect_is_reported(dataset):
    with pytest.warns(orl.OfflineRLWarning, match=r"n_step\(steps=3\) is left out"):
        orl.train(small_job(dataset, "bc", connectors=orl.NStep(3)))


class ChangesObservations(orl.TargetPiece):
    def forward(self, window):
        window.change("obs", lambda values: values + 1)


def test_a_piece_that_acting_would_skip_cannot_change_the_observation(dataset):
    with pytest.raises(orl.InputError, match="Only an InputPiece may"):
        in_order(orl.OfflineData(dataset, connectors=ChangesObservations()))


@pytest.mark.parametrize(
    "supplied", [orl.Connectors().learner.append(orl.RewardClipping()), ["n_step", "reward_clipping"]]
)
def test_a_reward_piece_that_the_returns_would_miss_is_refused(dataset, supplied):
    with pytest.raises(orl.InputError, match="reward_clipping changes the rewards after the returns piece"):
        orl.train(small_job(dataset, "marwil", connectors=supplied))


def test_by_default_stacked_frames_keep_their_deviation_far_from_zero():
    dataset = dataset_of(episode([300, 301, 302, 303, 304, 305]))
    stacked = in_order(orl.OfflineData(dataset, connectors=[orl.FrameStacking(2)]))["obs"]
    assert stacked[1:, 0].tolist() == stacked[:-1, 1].tolist()


class HasNoInverse(orl.ActionPiece):
    def forward(self, window):
        window["action"] = 1 - window["action"]


class KeepsAnAttribute(orl.InputPiece):
    def fit(self, windows):
        self.mean = next(iter(windows()))["obs"].mean()


class ReshapesABuffer(orl.InputPiece):
    def build(self, setup):
        self.register_buffer("mean", torch.zeros(()))
        return setup.observation_space

    def fit(self, windows):
        self.mean = torch.zeros(3)


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        (HasNoInverse, "needs inverse"),
        (KeepsAnAttribute, "mean would not be saved"),
        (ReshapesABuffer, "their final shapes"),
    ],
)
def test_a_piece_that_would_differ_between_training_and_acting_is_refused(dataset, piece, message, home):
    with pytest.raises(orl.InputError, match=message):
        orl.train(small_job(dataset, connectors=piece()))
    assert not (home / "runs").exists()
