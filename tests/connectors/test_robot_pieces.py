"""Relative actions, angles and image shifts."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

import offline_rl as orl
from offline_rl.connectors.angles import SinCosAngles
from offline_rl.connectors.image_shift import RandomShift
from offline_rl.connectors.relative_actions import RelativeActions
from support.data import NUMBER, column, dataset_of, episode, in_order, only, random_dataset, small_job
from support.runs import assert_identical

ARM = orl.AgentSpaces(Dict({"arm.joints": Box(-9, 9, (3,)), "load": NUMBER}), Box(0, 10, (2,)))


def test_only_the_named_numbers_are_relative_and_the_others_keep_their_bounds():
    observations = {"arm.joints": np.array([[0, 0, 1], [0, 0, 2]], "f"), "load": np.zeros((2, 1), "f")}
    logged = orl.Episode(observations=observations, actions=np.array([[10, 2], [5, 7]], "f"))
    piece = RelativeActions("arm.joints", [2], action_indices=[1])
    # The offsets 1 and 5 are standardised.
    assert in_order(orl.OfflineData(dataset_of(logged, spaces=ARM), connectors=[piece]))["action"].tolist() == [
        [1, -1],
        [0, 1],
    ]


def test_a_chunk_is_relative_to_its_first_observation_and_is_standardised_as_such():
    dataset = dataset_of(episode([10, 20, 30], [[11.0], [23.0]]), spaces=orl.AgentSpaces(NUMBER, Box(0, 99, (1,))))
    data = orl.OfflineData(dataset, connectors=[RelativeActions()], action_chunk={"length": 2})
    offsets = np.array([1, 13, 3])
    assert column(in_order(data)["action"])[:3] == pytest.approx((offsets - offsets.mean()) / offsets.std())


@pytest.mark.parametrize(("degrees", "angle"), [(False, np.pi / 6), (False, np.pi / 6 - 2 * np.pi), (True, 30)])
def test_an_angle_becomes_its_sine_and_cosine_after_the_other_numbers(degrees, angle):
    observations = {"arm.joints": np.array([[7, angle, 8]], "f"), "load": np.ones((1, 1), "f")}
    spaces = orl.AgentSpaces(Dict({"arm.joints": Box(-99, 99, (3,)), "load": NUMBER}), ARM.action)
    dataset = dataset_of(orl.Episode(observations=observations, actions=np.zeros((1, 2), "f")), spaces=spaces)
    pieces = [SinCosAngles("arm.joints", [1], degrees), orl.FlattenObservations()]
    batch = in_order(orl.OfflineData(dataset, connectors=only(env_to_module=pieces)))
    assert column(batch["obs"]) == pytest.approx([7, 8, 0.5, 3**0.5 / 2, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        (RelativeActions(), "several parts. Give the key of one: arm.joints, load"),
        (RelativeActions("arm.joint"), "Did you mean 'arm.joints'"),
        (RelativeActions("arm.joints"), "2 numbers of the action cannot be relative to 3"),
        (SinCosAngles("arm.joints", [3]), "from 0 to 2"),
        (RandomShift(), "has no image"),
    ],
)
def test_a_piece_that_does_not_fit_the_spaces_says_why(piece, message):
    with pytest.raises(orl.InputError, match=message):
        orl.OfflineData(random_dataset(ARM), connectors=[piece])


@pytest.mark.parametrize("shape", [(8, 9), (8, 9, 1), (1, 8, 9)])
def test_images_are_shifted_in_training_alone_and_a_samples_frames_together(shape):
    image = np.arange(72, dtype=np.uint8).reshape(8, 9)
    logged = orl.Episode(
        observations=np.tile(image.reshape(shape), (201, *[1] * len(shape))),
        actions=np.zeros((200, 1), "f"),
        rewards=np.ones(200),
    )
    dataset = dataset_of(logged, spaces=orl.AgentSpaces(Box(0, 255, shape, np.uint8), NUMBER))
    data = orl.OfflineData(dataset, connectors=[RandomShift(1)])
    batch = next(data.batches(200))
    padded = np.pad(image, 1, mode="edge")
    crops = {padded[top : top + 8, left : left + 9].tobytes() for top in range(3) for left in range(3)}
    assert {frame.numpy().tobytes() for frame in batch["obs"]} == crops
    assert torch.equal(batch["obs"], batch["next_obs"])
    assert {frame.numpy().tobytes() for frame in in_order(data)["obs"]} == {image.tobytes()}


def test_a_run_with_image_shifts_resumes_exactly():
    dataset = random_dataset(orl.AgentSpaces(Box(0, 255, (8, 8, 3), np.uint8), NUMBER), (30, 30))
    for out, updates in (("whole", 6), ("parts", 2), ("parts", 6)):
        job = small_job(dataset, orl.BC(schedule="constant"), updates, connectors=["random_shift"])
        orl.train(job, out=out, resume=True)
    assert_identical("whole", "parts")


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        (["frame_stacking", SinCosAngles("load")], "Put it before frame_stacking"),
        (["mean_std_filter", SinCosAngles("load")], "Put it before frame_stacking and mean_std_filter"),
        (only(env_to_module=["frame_stacking", SinCosAngles("load")]), "Put it before frame_stacking"),
        ([RelativeActions("arm.joints", [0, 1]), "unsquash_actions"], "Put it after unsquash_actions"),
    ],
)
def test_a_piece_that_needs_the_environments_units_is_refused_where_it_would_get_others(pieces, message):
    with pytest.raises(orl.InputError, match=message):
        orl.train(small_job(random_dataset(ARM), connectors=pieces))


def test_actions_are_relative_to_the_raw_current_observation_whatever_the_input_pieces():
    dataset, relative = random_dataset(ARM), RelativeActions("arm.joints", [0, 1])
    plain, processed = (
        in_order(orl.OfflineData(dataset, connectors=[*pieces, relative]))["action"]
        for pieces in ([], [SinCosAngles("arm.joints", [0]), "frame_stacking"])
    )
    assert processed.equal(plain)
