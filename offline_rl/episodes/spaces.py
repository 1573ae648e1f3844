"""Gymnasium spaces: flattening nested ones into named leaves, comparing them, and converting them to and from JSON."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import NDArray

from offline_rl.episodes.source_table_naming import TableNaming
from offline_rl.errors import InputError
from offline_rl.formatting import listing

Array = NDArray[Any]
Space = gym.Space[Any]
Leaf = Box | Discrete | MultiDiscrete | MultiBinary

MAX_DEPTH = 16


@dataclass(frozen=True)
class AgentSpaces:
    """What one agent sees and does."""

    observation: Space
    action: Space
    naming: TableNaming = field(default_factory=TableNaming)

    def columns(self) -> dict[str, Leaf]:
        return leaves(self.observation, "obs") | leaves(self.action, "action")

    def to_json(self) -> dict[str, Any]:
        naming = {key: value for key, value in asdict(self.naming).items() if value}
        return {"observation": space_to_json(self.observation), "action": space_to_json(self.action), **naming}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "AgentSpaces":
        naming = TableNaming(
            data.get("columns", {}), data.get("vocabularies", {}), data.get("numeric", []), data.get("packed", [])
        )
        return cls(space_from_json(data["observation"]), space_from_json(data["action"]), naming)


def children(space: Space) -> dict[Any, Space] | None:
    """The subspaces of a Dict, by sorted key, or of a Tuple, by position. None for a leaf."""
    if isinstance(space, Dict):
        if not all(isinstance(key, str) for key in space.spaces):
            raise InputError(f"The keys of a Dict space must be text, got {list(space.spaces)}.")
        return dict(sorted(space.spaces.items()))
    if isinstance(space, Tuple):
        return dict(enumerate(space.spaces))
    if isinstance(space, Leaf):
        return None
    raise InputError(
        f"{type(space).__name__} spaces are not supported. "
        "Use Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of these."
    )


def child_name(parent: str, key: object) -> str:
    """The column name of a subspace. Dots separate the levels, so a dot inside a key is escaped."""
    return f"{parent}.{str(key).replace('%', '%25').replace('.', '%2E')}"


def leaves(space: Space, name: str) -> dict[str, Leaf]:
    """Flattens a space into its leaf spaces, keyed by column name. `name` is the prefix."""
    if name.count(".") > MAX_DEPTH:
        raise InputError(f"{name} is nested more than {MAX_DEPTH} levels deep, which is the limit.")
    subspaces = children(space)
    if subspaces is None:
        assert isinstance(space, Leaf)
        return {name: space}
    return {
        column: leaf
        for key, subspace in subspaces.items()
        for column, leaf in leaves(subspace, child_name(name, key)).items()
    }


def to_leaves(space: Space, value: Any, name: str) -> dict[str, Any]:
    """Flattens a nested value into its leaves, keyed by column name."""
    subspaces = children(space)
    if subspaces is None:
        return {name: value}
    columns: dict[str, Any] = {}
    for key, subspace in subspaces.items():
        try:
            child = value[key]
        except (KeyError, IndexError, TypeError):
            raise InputError(f"{name} has no part {key!r}; its space is {describe(space)}.") from None
        columns |= to_leaves(subspace, child, child_name(name, key))
    return columns


def from_leaves(space: Space, columns: Mapping[str, Any], name: str) -> Any:
    subspaces = children(space)
    if subspaces is None:
        return columns[name]
    values = {key: from_leaves(subspace, columns, child_name(name, key)) for key, subspace in subspaces.items()}
    return values if isinstance(space, Dict) else tuple(values.values())


def map_space(function: Callable[[Leaf], Space], space: Space) -> Space:
    """Applies a function to every leaf of a space, and keeps the structure."""
    subspaces = children(space)
    if subspaces is None:
        assert isinstance(space, Leaf)
        return function(space)
    mapped = {key: map_space(function, subspace) for key, subspace in subspaces.items()}
    return Dict(mapped) if isinstance(space, Dict) else Tuple(mapped.values())


def map_values(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Applies a function to every leaf of one nested value, or of several with the same structure."""
    if isinstance(value, dict):
        return {key: map_values(function, part, *(other[key] for other in others)) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map_values(function, *parts) for parts in zip(value, *others, strict=True))
    return function(value, *others)


def stack_values(space: Space, values: list[Any], name: str) -> Any:
    """A list of nested values as one nested value whose leaves have a leading time axis."""
    rows = [to_leaves(space, value, name) for value in values]
    return from_leaves(space, {column: np.stack([row[column] for row in rows]) for column in rows[0]}, name)


def categories(leaf: Leaf) -> tuple[Array, Array]:
    """For each element of a discrete leaf, in flat order: how many values it has, and its first value."""
    if isinstance(leaf, Discrete):
        return np.array([leaf.n], np.int64), np.array([leaf.start], np.int64)
    if isinstance(leaf, MultiDiscrete):
        return leaf.nvec.astype(np.int64).ravel(), leaf.start.astype(np.int64).ravel()
    assert isinstance(leaf, MultiBinary)
    size = int(np.prod(leaf.shape))
    return np.full(size, 2, np.int64), np.zeros(size, np.int64)


def category_counts(space: Space) -> list[int]:
    """How many values each discrete element has. An action mask has one flag per value, in this order."""
    discrete = [leaf for leaf in leaves(space, "").values() if not isinstance(leaf, Box)]
    return [int(count) for leaf in discrete for count in categories(leaf)[0]]


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    return tuple(int(size) for size in leaf.shape or ())


def describe(space: Space, limit: int = 1000) -> str:
    """A space in one line, with at most `limit` subspaces of each Dict or Tuple."""
    subspaces = children(space)
    if subspaces is not None:
        descriptions = [f"{key}: {describe(subspace, limit)}" for key, subspace in subspaces.items()]
        return f"{type(space).__name__}({listing(descriptions, limit)})"
    if isinstance(space, Box):
        bounds = f", {space.low.min():g} to {space.high.max():g}" if space.is_bounded() else ""
        return f"Box(shape {shape_of(space)}, {space.dtype}{bounds})"
    return str(space)


def space_to_json(space: Space) -> dict[str, Any]:
    subspaces = children(space)
    if subspaces is not None:
        encoded = {key: space_to_json(subspace) for key, subspace in subspaces.items()}
        if isinstance(space, Dict):
            return {"type": "Dict", "spaces": encoded}
        return {"type": "Tuple", "spaces": list(encoded.values())}
    if isinstance(space, Box):
        low, high = _bound_to_json(space.low), _bound_to_json(space.high)
        return {"type": "Box", "shape": list(shape_of(space)), "dtype": str(space.dtype), "low": low, "high": high}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    assert isinstance(space, MultiBinary)
    return {"type": "MultiBinary", "shape": list(shape_of(space))}


def space_from_json(data: Mapping[str, Any]) -> Space:
    match data["type"]:
        case "Dict":
            return Dict({key: space_from_json(subspace) for key, subspace in data["spaces"].items()})
        case "Tuple":
            return Tuple(space_from_json(subspace) for subspace in data["spaces"])
        case "Box":
            shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"])
            low, high = (np.resize(np.array(data[side], dtype=dtype), shape) for side in ("low", "high"))
            return Box(low, high, shape, dtype.type)
        case "Discrete":
            return Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], start=data["start"])
        case "MultiBinary":
            return MultiBinary(data["shape"][0] if len(data["shape"]) == 1 else data["shape"])
    raise InputError(f"Unknown kind of space {data['type']!r}.")


def _bound_to_json(bound: Array) -> list[Any]:
    """A Box's bound as a flat list, with one entry if all are equal. JSON has no infinity, so that becomes text."""
    flat = bound.ravel()
    values = flat[:1] if (flat == flat[:1]).all() else flat
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def space_mismatch(policy: AgentSpaces, other: AgentSpaces, *, bounds: bool = True) -> str | None:
    """Why a policy made for one pair of spaces cannot act in the other, or None if it can.

    Observation bounds and float widths do not matter. Action bounds may be narrower than the other's, as those
    taken from recorded actions are.
    """
    for role in ("observation", "action"):
        policy_space, other_space = getattr(policy, role), getattr(other, role)
        policy_leaves, other_leaves = leaves(policy_space, role), leaves(other_space, role)
        check_bounds = bounds and role == "action"
        compatible = policy_leaves.keys() == other_leaves.keys() and all(
            _fits(leaf, other_leaves[name], check_bounds) for name, leaf in policy_leaves.items()
        )
        if not compatible:
            return f"the {role} space is {describe(other_space)}, not {describe(policy_space)}"
    return None


def _fits(leaf: Leaf, other: Leaf, check_bounds: bool) -> bool:
    if not (isinstance(leaf, Box) and isinstance(other, Box)):
        return space_to_json(leaf) == space_to_json(other)
    if leaf.shape != other.shape or (leaf.dtype == np.uint8) != (other.dtype == np.uint8):
        return False
    if not check_bounds:
        return True
    finite_bounds = np.nan_to_num(np.stack([other.low, other.high]).astype(np.float64), posinf=0, neginf=0)
    tolerance = 1e-6 * (1 + np.abs(finite_bounds))
    return bool((leaf.low >= other.low - tolerance[0]).all() and (leaf.high <= other.high + tolerance[1]).all())
