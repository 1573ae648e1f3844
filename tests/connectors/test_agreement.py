"""The learner and the EnvRunner must give the network identical inputs."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_rl as orl
from offline_rl.loading.piece_fitting import fit_pieces
from offline_rl.recording.recorder import Recorder
from support import strategies
from support.acting import Tap, replay, untrained_policy
from support.data import assert_same, dataset_of, in_order, random_episode

input_pieces = st.lists(
    st.one_of(
        st.builds(orl.FrameStacking, st.integers(1, 3)),
        st.builds(orl.PreviousActionsAndRewards, st.integers(1, 3), st.integers(0, 2)),
        st.builds(orl.MeanStdFilter),
        st.builds(orl.FlattenObservations),
        st.builds(orl.InfoToObservation, st.just(["wind"])),
    ),
    max_size=5,
)
target_pieces = st.lists(st.sampled_from([orl.RewardScaling(3.0), orl.RewardClipping()]), max_size=2)


def windy_episode(spaces, steps, seed):
    infos = [{"wind": np.array([seed, step], np.float32)} if step % 3 != 1 else {} for step in range(steps + 1)]
    return random_episode(spaces, steps, seed, infos=infos)


@settings(max_examples=80)
@given(strategies.agent_spaces, strategies.lengths, input_pieces, target_pieces, st.integers(1, 3))
def test_the_learners_view_of_each_step_is_what_the_runner_fed_the_network(spaces, lengths, inputs, targets, steps):
    scripts = [windy_episode(spaces, length, seed) for seed, length in enumerate(lengths)]
    connectors = {"env_to_module": inputs, "learner": [*targets, orl.NStep(steps)]}
    fitted = orl.OfflineData(dataset_of(*scripts, spaces=spaces), connectors=connectors)
    policy = untrained_policy(fitted)
    tap = Tap(policy.modules["default"].network.trunk.encoder)

    recorder = Recorder({"agent": spaces}, [])
    played = [recorder.convert(rollout) for rollout in replay(policy, spaces, scripts, sample=True)]
    learner = orl.OfflineData(dataset_of(*played, spaces=spaces), connectors=connectors)
    learner.loader = fit_pieces(learner.spec, torch.device("cpu"), fitted.connectors)
    assert_same(in_order(learner)["obs"], tap.rows())
