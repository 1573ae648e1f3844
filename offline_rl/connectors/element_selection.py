"""Finds the numbers of an observation or an action that a piece's `key` and `indices` name."""

import math
from typing import NamedTuple
from urllib.parse import unquote

from gymnasium.spaces import Box

from offline_rl.connectors.feature_kinds import is_image
from offline_rl.episodes.spaces import Space, describe, leaves
from offline_rl.errors import InputError, suggestion


class Elements(NamedTuple):
    leaf: str
    """Its name in `leaves(space, "")`."""
    box: Box
    indices: list[int]
    """Into the flattened leaf."""

    @property
    def size(self) -> int:
        return math.prod(self.box.shape)


def select_elements(space: Space, key: str | None, indices: list[int] | None, piece: str, role: str) -> Elements:
    """Without a key, the only Box of numbers is meant. Without indices, all of its elements are."""
    boxes = {
        unquote(name.removeprefix(".")): (name, leaf)
        for name, leaf in leaves(space, "").items()
        if isinstance(leaf, Box) and not is_image(leaf)
    }
    if not boxes:
        raise InputError(f"{piece}: the {role} has no Box of numbers. It is {describe(space)}.")
    if key is None and len(boxes) > 1:
        raise InputError(f"{piece}: the {role} has several parts. Give the key of one: {', '.join(boxes)}.")
    if key is not None and key not in boxes:
        hint = "It has no keys, so leave that out." if "" in boxes else suggestion(key, boxes)
        raise InputError(f"{piece}: the {role} has no numbers under the key {key!r}. {hint}")
    name, box = next(iter(boxes.values())) if key is None else boxes[key]
    size = math.prod(box.shape)
    if indices is None:
        indices = list(range(size))
    if not indices or len(set(indices)) < len(indices) or max(indices) >= size:
        raise InputError(f"{piece}: the {role}'s indices must be distinct and from 0 to {size - 1}, unlike {indices}.")
    return Elements(name, box, indices)
