from dataclasses import replace

import pytest
from gymnasium.spaces import Box, Discrete

import offline_rl as orl
from offline_rl.algorithms.catalogue import NAMES
from offline_rl.training.algorithm_choice import suitable_algorithms
from support.data import NUMBER, dataset_of, random_episode


@pytest.mark.parametrize(
    ("action", "steps", "rewarded", "expected"),
    [
        (Discrete(2), 3, True, "auto bc marwil cql iql"),
        (Discrete(2), 1, True, "auto bc marwil cql iql reward_model constant"),
        (Discrete(2), 3, False, "auto bc"),
        (Box(0, 1, (1,)), 3, True, "auto bc marwil cql iql td3_bc rebrac flow_bc fql"),
        (Box(0, 1, (1,)), 3, False, "auto bc flow_bc"),
        (NUMBER, 3, True, "auto bc marwil iql flow_bc fql"),
    ],
)
def test_only_algorithms_that_fit_the_data_are_offered(action, steps, rewarded, expected):
    spaces = orl.AgentSpaces(NUMBER, action)
    episode = random_episode(spaces, steps, 0)
    dataset = dataset_of(episode if rewarded else replace(episode, rewards=None), spaces=spaces)
    assert list(suitable_algorithms(dataset)) == expected.split()


def test_each_has_a_purpose_of_its_own():
    assert len({algorithm.purpose for algorithm in NAMES.values()} - {""}) == len(NAMES)
