"""The built-in algorithms by name, and the parsing of a job's `algorithm` key."""

from collections.abc import Mapping
from typing import Any

from offline_rl.algorithms.auto import Auto
from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC
from offline_rl.algorithms.constant_action import ConstantAction
from offline_rl.algorithms.cql import CQL
from offline_rl.algorithms.flow_bc import FlowBC
from offline_rl.algorithms.fql import FQL
from offline_rl.algorithms.iql import IQL
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.rebrac import ReBRAC
from offline_rl.algorithms.reward_model import RewardModel
from offline_rl.algorithms.td3_bc import TD3BC
from offline_rl.code_references import find_class, reference_to
from offline_rl.errors import InputError

ALGORITHMS: dict[str, type[Algorithm]] = {
    "bc": BC,
    "marwil": MARWIL,
    "cql": CQL,
    "iql": IQL,
    "td3_bc": TD3BC,
    "rebrac": ReBRAC,
    "reward_model": RewardModel,
    "flow_bc": FlowBC,
    "fql": FQL,
}
"""Those that learn a policy of the state."""
NAMES: dict[str, type[Algorithm]] = {"auto": Auto, **ALGORITHMS, "constant": ConstantAction}


def name_of(algorithm: Algorithm) -> str:
    """A built-in algorithm's name, or `module:Class` for a user's."""
    for name, algorithm_class in NAMES.items():
        if algorithm_class is type(algorithm):
            return name
    return reference_to(type(algorithm))


def as_algorithm(supplied: Any) -> Algorithm:
    """Accepts an instance, a name, or `{name: NAME, **settings}`."""
    if isinstance(supplied, Algorithm):
        return supplied
    if isinstance(supplied, str):
        supplied = {"name": supplied}
    if not isinstance(supplied, Mapping) or "name" not in supplied:
        raise InputError(f"expected an algorithm, its name or {{name: NAME, ...}}, got {supplied!r}")
    algorithm_class: type[Algorithm] = find_class(supplied["name"], Algorithm, NAMES, "algorithm")
    if algorithm_class.__abstractmethods__:
        raise InputError(f"{supplied['name']} has no build(self, networks) method.")
    return algorithm_class.model_validate({key: value for key, value in supplied.items() if key != "name"})
