"""What a robot format's reader provides: its keys, its episodes, and a way to read their arrays."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array

TEXT = np.dtype(object)


class UnreadableKey(Exception):
    """Its text follows the key's name in a message, as in "is missing"."""


class AbsentValue(UnreadableKey):
    """A value that is kept per episode was not recorded for this one."""


@dataclass(frozen=True)
class Key:
    """One of the arrays that every episode has."""

    dtype: np.dtype[Any] = TEXT
    shape: tuple[int, ...] = ()
    """Of one row. That of an encoded image is learned from its first frame."""
    is_image: bool = False
    per_episode: bool = False
    """Whether it has one row for the whole episode."""
    by_default: bool = True
    """Whether it is used if the user does not name it."""
    problem: str | None = None
    """Why it cannot be read, worded as an `UnreadableKey` is."""

    @property
    def is_text(self) -> bool:
        return self.dtype == TEXT and not self.is_image

    def describe(self) -> str:
        if self.problem is not None:
            return "unreadable"
        if self.is_image:
            return "images"
        return "text" if self.is_text else f"{self.dtype} of shape {self.shape}"


def unsupported_key(problem: str) -> Key:
    """A key of a kind that cannot be stored. It is left out, where a damaged one is refused."""
    return Key(problem=problem, by_default=False)


@dataclass(frozen=True)
class Frames:
    """An episode's images, which are decoded one at a time so that they can be shrunk before they add up."""

    count: int
    read: Callable[[range], Iterator[Array]]

    def __len__(self) -> int:
        return self.count


Fetch = Callable[[str], Array | Frames]
"""Returns the rows of one of an episode's keys: `Frames` for an image, `str` objects for text."""


@dataclass(frozen=True)
class Entry:
    """One episode, before it is read."""

    id: str
    address: Any
    """Whatever its reader needs to find it."""
    file: str
    """The file that holds it, for messages."""
    place: str
    """The absolute path of the dataset that it is part of."""


@dataclass(frozen=True)
class Recording:
    format: str
    keys: Mapping[str, Key]
    entries: Sequence[Entry]
    read: Callable[[Sequence[Any], Collection[str]], Iterator[Fetch]]
    """Takes addresses, in order, and the keys that will be fetched. Each result is valid until the next is taken.

    It may run on a Ray worker.
    """
    stored_bytes: Callable[[], int]
    """The size of the files. It is asked after `require_files`, which may download more."""
    require_files: Callable[[str, Sequence[Any], bool], list[str]] = lambda key, addresses, essential: []
    """Raises `UnreadableKey` if files are missing that hold this key. Returns warnings.

    A key is essential if it is part of the observation or the action.
    """
    flags_mark_observations: bool = False
    """Whether a flagged last row is the final observation, and not a step."""
    discard_key: str | None = None
    """A key that is set for episodes that must not be used."""
    conventions: Mapping[str, Any] = field(default_factory=dict)
    """What must be equal for two recordings' numbers to mean the same, such as their frame rate."""
    warnings: Sequence[str] = ()


def path_of(key: str) -> list[str]:
    """LeRobot nests its keys with dots, and the other formats with slashes."""
    return re.split(r"[./]", key)


def as_text(values: Any) -> Array:
    try:
        texts = [value.decode() if isinstance(value, bytes) else value for value in values]
    except UnicodeDecodeError:
        raise UnreadableKey("holds bytes that are not UTF-8 text") from None
    if not all(isinstance(text, str) for text in texts):
        raise UnreadableKey("holds objects that are not text")
    return np.array([str(text) for text in texts], TEXT)
