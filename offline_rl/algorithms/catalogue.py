"""Algorithms by name."""

from collections.abc import Mapping
from typing import Any

from offline_rl.algorithms.base import Algorithm
from offline_rl.algorithms.bc import BC
from offline_rl.algorithms.cql import CQL
from offline_rl.algorithms.iql import IQL
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.algorithms.rebrac import ReBRAC
from offline_rl.algorithms.td3_bc import TD3BC
from offline_rl.errors import InputError
from offline_rl.references import find_class, reference_to

ALGORITHMS: dict[str, type[Algorithm]] = {
    "bc": BC,
    "marwil": MARWIL,
    "cql": CQL,
    "iql": IQL,
    "td3_bc": TD3BC,
    "rebrac": ReBRAC,
}


def name_of(algorithm: Algorithm) -> str:
    return next((name for name, known in ALGORITHMS.items() if known is type(algorithm)), "") or reference_to(
        type(algorithm)
    )


def as_algorithm(given: Any) -> Algorithm:
    """From an instance, a name, or `{name: NAME, **settings}`."""
    if isinstance(given, Algorithm):
        return given
    if isinstance(given, str):
        given = {"name": given}
    if not isinstance(given, Mapping) or "name" not in given:
        raise InputError(f"expected an algorithm, its name or {{name: NAME, ...}}, got {given!r}")
    found: type[Algorithm] = find_class(given["name"], Algorithm, ALGORITHMS, "algorithm")
    if found.__abstractmethods__:
        raise InputError(f"{given['name']} has no build(self, networks) method.")
    return found.model_validate({key: value for key, value in given.items() if key != "name"})
