"""The base classes of connector pieces. A piece is written once and serves both training and acting."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from torch import Tensor, nn

from offline_rl.code_references import Configured
from offline_rl.connectors.action_chunk import SINGLE_ACTION, ActionChunk
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Space

PipelineName = Literal["env_to_module", "learner", "module_to_env"]

BUILT_IN: dict[str, type["Piece"]] = {}


@dataclass(frozen=True)
class Setup:
    """The spaces and settings that a piece's `build` receives."""

    observation_space: Space
    """The output space of the preceding pieces."""
    action_space: Space
    """For an input piece, the environment's action space. For an action piece, the space that it must output."""
    agents: Sequence[str] = ()
    discount: float = 0.99
    columns: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each info and extra column that some piece reads."""
    one_hot_up_to: int | None = None
    """A category with more values than this stays an index, for the network to embed."""
    chunk: ActionChunk = SINGLE_ACTION


class Piece(Configured, nn.Module):
    """Changes a window in place. Fitted state belongs in buffers, which are saved with the policy."""

    pipeline: ClassVar[PipelineName]
    look_back: int = 0
    look_ahead: int = 0
    reads: Sequence[str] = ()
    """Stored columns to load for this piece: `info.KEY` or `extra.NAME`."""

    def __init_subclass__(cls, *, built_in: str | None = None) -> None:
        super().__init_subclass__()
        if built_in is not None:
            BUILT_IN[built_in] = cls

    @classmethod
    def type_name(cls) -> str:
        for name, piece_class in BUILT_IN.items():
            if piece_class is cls:
                return name
        return super().type_name()

    @property
    def name(self) -> str:
        return self.type_name().rpartition(":")[2].rpartition(".")[2]

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments().items() if value is not None)
        return f"{self.name}({arguments})" if arguments else self.name

    def fit(self, windows: Callable[[], Iterable[Window]]) -> None:
        """Fits the piece to the training data, once. `windows()` yields every step, after the preceding pieces."""

    def forward(self, window: Window) -> None:
        """Reads columns of the window and sets others."""


class InputPiece(Piece):
    """Shapes the network's input, in the learner and env-to-module pipelines alike. It may only look back."""

    pipeline = "env_to_module"

    def build(self, setup: Setup) -> Space:
        """Prepares the piece and returns the space of its output observations."""
        return setup.observation_space


class TargetPiece(Piece):
    """Computes the losses' targets. It runs in the learner only, after the input pieces, and may look ahead."""

    pipeline = "learner"
    needed_for: ClassVar[frozenset[str]] = frozenset()
    """If not empty, the piece is dropped for algorithms that need none of these batch keys."""

    def build(self, setup: Setup) -> None:
        """Prepares the piece."""


class EpisodePiece(TargetPiece):
    """A target piece that needs whole trajectories. It runs once, when they enter the episode pool."""

    inputs: ClassVar[tuple[str, ...]] = ()

    def over_trajectories(self, columns: Mapping[str, Tensor], cut: Tensor) -> dict[str, Tensor]:
        """Sums over the rest of each trajectory, from the `inputs` columns with the trajectories concatenated.

        A sum stops before the first row where `cut` is true. The result's column `onward` is the discount to apply
        to the sum from that row on, which is computed separately.
        """
        raise NotImplementedError


class ActionPiece(Piece):
    """Runs forwards in module-to-env, and inverted on the recorded actions in the learner.

    A chunk's actions lie along the window's time axis. Every other column is that of the chunk's first step.
    """

    pipeline = "module_to_env"

    def build(self, setup: Setup) -> Space:
        """Prepares the piece and returns the space of its input actions."""
        return setup.action_space

    def inverse(self, window: Window) -> None:
        """Undoes `forward` on `window["action"]`."""
