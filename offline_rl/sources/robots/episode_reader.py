"""Reads one episode's keys, with errors that name the episode, the file, the key and the cure."""

import math
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import first_row
from offline_rl.errors import InputError
from offline_rl.sources.robots.key_layout import KeyLayout
from offline_rl.sources.robots.recording import TEXT, AbsentValue, Entry, Fetch, Frames, UnreadableKey

Read = Callable[[Sequence[Any], Collection[str]], Iterator[Fetch]]


class EpisodeReader:
    def __init__(self, entry: Entry, fetch: Fetch, layout: KeyLayout) -> None:
        self.entry = entry
        self._fetch = fetch
        self._layout = layout
        self._fetched: dict[str, Array | Frames] = {}

    @property
    def place(self) -> str:
        return f"episode {self.entry.id}"

    @property
    def rows(self) -> int:
        """How many actions are recorded. The last ones may not be steps."""
        return len(self._get(self._layout.roles["action"][0]))

    def error(self, name: str, problem: str) -> InputError:
        advice = self._layout.how_to_leave_out(name)
        return InputError(f"In {self.place} of {self.entry.file}, {name!r} {problem}. Mend or copy it again{advice}.")

    def has(self, name: str) -> bool:
        with self._naming_errors(name), suppress(AbsentValue):
            self._fetched[name] = self._fetch(name)
        return name in self._fetched

    def length(self, name: str) -> int:
        """A key's number of rows: one per action, or one more, for the final observation."""
        if self._layout.keys[name].per_episode:
            return self.rows
        length = len(self._get(name))
        may_be_longer = name in self._layout.leaves("obs", "info", "extra").values()
        if length != self.rows and not (may_be_longer and length == self.rows + 1):
            raise self.error(name, f"has {length:,} rows, but there are {self.rows:,} actions")
        return length

    def array(self, name: str) -> Array:
        """The rows of a key that is no image. A value for the whole episode is repeated."""
        values, key = self._get(name), self._layout.keys[name]
        assert not isinstance(values, Frames)
        if math.prod(values.shape[1:]) != math.prod(key.shape) or (values.dtype == TEXT) != key.is_text:
            raise self.error(name, f"is {values.dtype} of shape {values.shape[1:]}, but {key.describe()} elsewhere")
        return np.broadcast_to(values.reshape(-1, *key.shape), (self.length(name), *key.shape))

    def numbers(self, name: str, rows: slice) -> Array:
        """Some rows, which must be finite."""
        values = self.array(name)[rows]
        self.require_finite(name, values, rows.start or 0)
        return values

    def words(self, name: str) -> list[str]:
        """A categorical key's values, spelt as a policy will look them up."""
        values = self.array(name).ravel().tolist()
        spellings = {
            value: f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value).strip()
            for value in set(values)
        }
        return [unicodedata.normalize("NFC", spellings[value]) for value in values]

    def flags(self, name: str) -> Array:
        values = self.array(name).ravel()
        if (row := first_row((values != 0) & (values != 1))) is not None:
            raise self.error(name, f"is {values[row]} at step {row}, but a flag is 0 or 1")
        return values.astype(bool)

    def frames(self, name: str, rows: range) -> Iterator[Array]:
        frames = self._get(name)
        assert isinstance(frames, Frames)
        with self._naming_errors(name):
            yield from frames.read(rows)

    def require_finite(self, name: str, values: Array, first_step: int) -> None:
        if values.dtype.kind == "f" and (row := first_row(~np.isfinite(values))) is not None:
            problem = "NaN" if np.isnan(values[row]).any() else "infinite"
            raise self.error(name, f"is {problem} at step {first_step + row}")

    def _get(self, name: str) -> Array | Frames:
        if name not in self._fetched:
            with self._naming_errors(name):
                self._fetched[name] = self._fetch(name)
        return self._fetched[name]

    @contextmanager
    def _naming_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnreadableKey as problem:
            raise self.error(name, str(problem)) from None
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise self.error(name, f"is damaged ({error})") from None


def read_episodes(
    read: Read, entries: Sequence[Entry], names: Collection[str], layout: KeyLayout
) -> Iterator[EpisodeReader]:
    fetches = read([entry.address for entry in entries], names)
    return (EpisodeReader(entry, fetch, layout) for entry, fetch in zip(entries, fetches, strict=True))
