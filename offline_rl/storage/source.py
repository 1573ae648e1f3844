"""What the writer needs from anything that yields episodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.validation import Locate
from offline_rl.storage.manifest import EnvironmentSpec

FILE_BYTES = 64 * 2**20
"""About how much decoded data a part should hold."""

Part = Callable[[], tuple[EpisodeBlock, Locate]]
"""Reads one file's worth of whole trajectories. It may run on a Ray worker."""


@dataclass(frozen=True)
class Source:
    parts: Sequence[Part]
    decoded_bytes: int
    origin: dict[str, Any]
    environment: EnvironmentSpec | None = None
    warnings: list[str] = field(default_factory=list)
