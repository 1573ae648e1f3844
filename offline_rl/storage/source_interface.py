"""The interface between the dataset writer and anything that yields episodes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.episodes.validation import Locate
from offline_rl.storage.manifest import EnvironmentSpec, ReferenceScores
from offline_rl.storage.warning_counts import WarningCounts

FILE_BYTES = 64 * 2**20
"""About how much decoded data a part should hold."""


@dataclass(frozen=True)
class PartContent:
    blocks: Sequence[tuple[EpisodeBlock, Locate]]
    """Each block becomes one file."""
    warning_counts: WarningCounts = field(default_factory=WarningCounts)


SourcePart = Callable[[], PartContent]
"""Reads some whole trajectories. It may run on a Ray worker."""


@dataclass(frozen=True)
class Source:
    parts: Sequence[SourcePart] = ()
    decoded_bytes: int = 0
    origin: dict[str, Any] = field(default_factory=dict)
    environment: EnvironmentSpec | None = None
    warnings: list[str] = field(default_factory=list)
    reference_scores: ReferenceScores | None = None
    unused_files: Collection[str] = ()
    """The names of the files that held no rows."""
    has_user_ids: bool = False
    """Whether the episodes' ids are the user's, not generated ones."""
    one_end_flag: bool = False
    """Whether the source has a single done flag, which does not tell terminations from time limits."""
    reward_parts: Sequence[SourcePart] = ()
    """The same episodes with only their rewards and ends, where that is much cheaper to read."""
    prefers_one_process: bool = False
    """Whether the `auto` engine stays local at any size, because every worker would hold an episode of images."""
    spaces: Mapping[str, AgentSpaces] = field(default_factory=dict)
    """The spaces of the blocks that the parts yield, by agent."""

    @property
    def bytes_for_engine(self) -> int:
        """The size by which the `auto` engine is chosen."""
        return 0 if self.prefers_one_process else self.decoded_bytes
