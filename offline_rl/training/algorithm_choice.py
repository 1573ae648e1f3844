"""Which of the built-in algorithms suit a dataset."""

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.catalogue import NAMES
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.action_pieces import UnsquashActions
from offline_rl.connectors.piece import Setup
from offline_rl.errors import InputError
from offline_rl.storage.dataset import Dataset


def takes_actions_of(algorithm: Algorithm, dataset: Dataset) -> bool:
    """Whether it can learn every agent's actions, as the default pieces leave them."""
    try:
        for spaces in dataset.spaces.values():
            scaled = UnsquashActions().build(Setup(spaces.observation, spaces.action))
            algorithm.for_actions(ActionLayout(scaled))
    except InputError:
        return False
    return True


def _suits(algorithm: Algorithm, dataset: Dataset) -> bool:
    statistics = dataset.manifest.statistics
    if algorithm.needs and statistics.returns is None:
        return False
    if algorithm.single_decisions and statistics.lengths.max > 1:
        return False
    return takes_actions_of(algorithm, dataset)


def suitable_algorithms(dataset: Dataset) -> dict[str, str]:
    """The purpose of each one that fits the dataset's actions, rewards and episode lengths, by name, `auto` first."""
    return {
        name: algorithm.purpose for name, algorithm in NAMES.items() if name == "auto" or _suits(algorithm(), dataset)
    }
