import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import offline_rl as orl
from support.acting import Tap, replay, untrained_policy
from support.data import NUMBER, SIMPLE, assert_same, column, dataset_of, episode, in_order, only, random_dataset

IMAGE = Box(0, 255, (8, 8, 3), np.uint8)


def network_input(dataset, *pieces):
    return in_order(orl.OfflineData(dataset, connectors=only(env_to_module=list(pieces))))["obs"]


def test_a_stack_of_three_is_the_same_in_the_learner_and_the_runner():
    episodes = [episode([1, 2, 3, 4]), episode([7, 8, 9])]
    pieces = {"env_to_module": [orl.FrameStacking(3)]}
    data = orl.OfflineData(dataset_of(*episodes), connectors=pieces)
    policy = untrained_policy(data)
    tap = Tap(policy.modules["default"].network.trunk.encoder)
    replay(policy, SIMPLE, episodes)
    expected = [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 7], [0, 7, 8]]
    assert in_order(data)["obs"].tolist() == tap.rows().tolist() == expected
    assert in_order(data)["next_obs"].tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 7, 8], [7, 8, 9]]


def test_images_are_stacked_along_their_channels():
    dataset = random_dataset(orl.AgentSpaces(IMAGE, Discrete(2)), lengths=[2])
    frames, stacked = next(dataset.episodes()).observations, network_input(dataset, orl.FrameStacking(2))
    assert_same(stacked[1], np.concatenate(frames[:2], axis=-1))
    assert not stacked[0, ..., :3].any()


def test_previous_actions_are_one_hot_and_previous_rewards_start_at_zero():
    observed = network_input(dataset_of(episode([0, 0, 0, 0], [1, 0, 1], [5, 6, 7])), orl.PreviousActionsAndRewards())
    assert column(observed["previous_rewards"]) == [0, 5, 6]
    assert observed["previous_actions"].tolist() == [[0, 0], [0, 1], [1, 0]]


def test_the_filter_is_exact_for_large_values_and_zeroes_a_constant_column():
    observations = np.array([[10000, 7], [10001, 7], [10002, 7]], np.float32)
    spaces = orl.AgentSpaces(Box(-np.inf, np.inf, (2,)), Discrete(2))
    dataset = dataset_of(orl.Episode(observations=observations, actions=np.zeros(3, int)), spaces=spaces)
    filtered = network_input(dataset, orl.MeanStdFilter())
    assert column(filtered[:, 0]) == pytest.approx([-1 / 0.8165, 0, 1 / 0.8165], abs=1e-4)
    assert column(filtered[:, 1]) == [0, 0, 0]


@pytest.mark.parametrize("keys", ["ab", "ba"])
def test_a_dict_flattens_the_same_in_either_key_order(keys):
    subspaces, values = {"a": Box(-1, 1, (2,)), "b": Discrete(3)}, {"a": np.array([[0.5, -0.5]]), "b": np.array([2])}
    spaces = orl.AgentSpaces(Dict([(key, subspaces[key]) for key in keys]), Discrete(2))
    recorded = orl.Episode(observations={key: values[key] for key in keys}, actions=np.array([0]))
    assert column(network_input(dataset_of(recorded, spaces=spaces), orl.FlattenObservations())) == [0.5, -0.5, 0, 0, 1]


def test_images_and_keys_that_were_not_chosen_stay_beside_the_flat_vector():
    dataset = random_dataset(orl.AgentSpaces(Dict(a=NUMBER, b=Discrete(3), c=NUMBER, view=IMAGE), Discrete(2)), [2])

    def shapes(piece):
        return {key: tuple(tensor.shape[1:]) for key, tensor in network_input(dataset, piece).items()}

    assert shapes(orl.FlattenObservations()) == {"flat": (5,), "view": (8, 8, 3)}
    assert shapes(orl.FlattenObservations(["b", "a"])) == {"flat": (4,), "c": (1,), "view": (8, 8, 3)}
    with pytest.raises(orl.InputError, match=r"no key 'veiw'\. Did you mean 'view'"):
        shapes(orl.FlattenObservations(["veiw"]))


def test_info_keys_join_the_observation_and_read_as_zero_where_absent():
    dataset = dataset_of(episode([0, 0, 0], infos=[{}, {"goal": {"x": 4.0}}, {}]))
    assert column(network_input(dataset, orl.InfoToObservation(["goal.x"]))["info.goal.x"]) == [0, 4]
    with pytest.raises(orl.InputError, match=r"Did you mean 'info\.goal\.x'"):
        network_input(dataset, orl.InfoToObservation(["goal.y"]))


class ViewsNeighbours(orl.TargetPiece):
    look_back = look_ahead = 2

    def forward(self, window):
        window["around"] = window.view("reward", range(-2, 3))
        window["before"] = window.view("obs", -1)


def test_a_view_is_padded_and_never_crosses_into_another_episode():
    dataset = dataset_of(episode([1, 2, 3], rewards=[5, 6]), episode([7, 8], rewards=[9]))
    batch = in_order(orl.OfflineData(dataset, connectors=only(learner=[ViewsNeighbours()])))
    assert batch["around"].tolist() == [[0, 0, 5, 6, 0], [0, 5, 6, 0, 0], [0, 0, 9, 0, 0]]
    assert column(batch["before"]) == [0, 1, 0]


class ReadsColumn(orl.InputPiece):
    def __init__(self, column, shift):
        super().__init__()
        self.column, self.shift = column, shift

    def forward(self, window):
        window["obs"] = window.view(self.column, self.shift)


def test_a_setting_raises_the_look_back():
    dataset, pieces = dataset_of(episode([1, 2, 3, 4])), only(env_to_module=[ReadsColumn("obs", -2)])
    with pytest.raises(orl.InputError, match=r"at shift -2, but its look_back is 0.*set look_back in the job"):
        in_order(orl.OfflineData(dataset, connectors=pieces))
    assert column(in_order(orl.OfflineData(dataset, connectors=pieces, look_back=2))["obs"]) == [0, 0, 1]


@pytest.mark.parametrize("name", ["action", "reward"])
def test_an_input_piece_cannot_see_what_is_unknown_when_acting(name):
    with pytest.raises(orl.InputError, match=f"reads this step's {name}"):
        network_input(dataset_of(episode([1, 2])), ReadsColumn(name, 0))


class RewardsSomeAgents(orl.TargetPiece):
    def forward(self, window):
        for agent, is_agent in window.agents():
            if agent.startswith("b"):
                window.change(
                    "reward", lambda rewards, is_agent=is_agent: torch.where(is_agent[:, None], rewards + 10, rewards)
                )


def test_a_piece_goes_over_the_agents_without_knowing_how_many_there_are():
    spaces = dict.fromkeys(["a", "b1", "b2"], SIMPLE)
    several = dataset_of(orl.MultiAgentEpisode(agents=dict.fromkeys(spaces, episode([0, 1]))), spaces=spaces)
    for dataset, expected in ((several, [1, 11, 11]), (dataset_of(episode([0, 1])), [1])):
        assert column(in_order(orl.OfflineData(dataset, connectors=[RewardsSomeAgents()]))["reward"]) == expected


class HalvesInPlace(orl.InputPiece):
    def forward(self, window):
        window["obs"] *= 0.5


def test_a_piece_that_works_in_place_does_not_change_the_live_history():
    episodes = [episode([1, 2, 3, 4])]
    data = orl.OfflineData(dataset_of(*episodes), connectors={"env_to_module": [HalvesInPlace(), orl.FrameStacking(3)]})
    policy = untrained_policy(data)
    tap = Tap(policy.modules["default"].network.trunk.encoder)
    replay(policy, SIMPLE, episodes)
    assert tap.rows()[-1].tolist() == in_order(data)["obs"][-1].tolist() == [0.5, 1, 1.5]


def test_an_info_key_may_mix_types_of_number_but_must_be_finite():
    def speeds(*values):
        dataset = dataset_of(episode([0, 0, 0], infos=[{"speed": speed} for speed in values]))
        return column(network_input(dataset, orl.InfoToObservation(["speed"]))["info.speed"])

    assert speeds(0, np.float32(0.5), 1.0) == [0, 0.5]
    for bad in (np.nan, "fast"):
        with pytest.raises(orl.InputError, match=r"At step 1 of episode 0, info\.speed is"):
            speeds(0.0, bad, 1.0)


def test_stacking_does_not_move_an_images_channels():
    data = orl.OfflineData(
        random_dataset(orl.AgentSpaces(Box(0, 255, (10, 12, 3), np.uint8), Discrete(2))), connectors=["frame_stacking"]
    )
    (convolution, *_) = untrained_policy(data).modules["default"].network.trunk.encoder.images["0"].convolutions
    assert convolution.in_channels == 12
