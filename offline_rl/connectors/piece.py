"""The kinds of piece. A piece is written once and serves both training and acting."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from torch import Tensor, nn

from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import Space
from offline_rl.references import Configured

PipelineName = Literal["env_to_module", "learner", "module_to_env"]

BUILT_IN: dict[str, type["Piece"]] = {}


@dataclass(frozen=True)
class Setup:
    """What a piece is told before its first window."""

    observation_space: Space
    """As the pieces before this one leave it."""
    action_space: Space
    """For input pieces the environment's. For action pieces, that of the actions that the piece must put out."""
    agents: Sequence[str] = ()
    discount: float = 0.99
    columns: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each info and extra column that some piece reads."""
    one_hot_up_to: int | None = None
    """A category with more values than this is to stay an index, which the network embeds."""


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
        return next((name for name, known in BUILT_IN.items() if known is cls), None) or super().type_name()

    @property
    def name(self) -> str:
        return self.type_name().rpartition(":")[2].rpartition(".")[2]

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments().items() if value is not None)
        return f"{self.name}({arguments})" if arguments else self.name

    def fit(self, windows: Callable[[], Iterable[Window]]) -> None:
        """Learns from the training data, once. `windows()` goes over every step, as the earlier pieces leave it."""

    def forward(self, window: Window) -> None:
        """Reads columns of the window and sets others."""


class InputPiece(Piece):
    """Shapes the network's input, in the learner and env-to-module pipelines alike. It may only look back."""

    pipeline = "env_to_module"

    def build(self, setup: Setup) -> Space:
        """Prepares the piece and returns the space of the observations that it puts out."""
        return setup.observation_space


class TargetPiece(Piece):
    """Makes what the losses need. It runs in the learner only, after the input pieces, and may look ahead."""

    pipeline = "learner"
    serves: ClassVar[frozenset[str]] = frozenset()
    """If set, the piece is left out for algorithms that need none of these keys."""

    def build(self, setup: Setup) -> None:
        """Prepares the piece."""


class EpisodePiece(TargetPiece):
    """A target piece that needs whole trajectories. It runs once, when they enter the pool."""

    inputs: ClassVar[tuple[str, ...]] = ()

    def over_trajectories(self, columns: Mapping[str, Tensor], cut: Tensor) -> dict[str, Tensor]:
        """From the `inputs` columns, flat with trajectory after trajectory, to sums over the rest of each.

        A sum stops before a row that is `cut`. The column `onward` is the weight with which that row's would count.
        """
        raise NotImplementedError


class ActionPiece(Piece):
    """Runs forwards in module-to-env, and inverted on the recorded actions in the learner."""

    pipeline = "module_to_env"

    def build(self, setup: Setup) -> Space:
        """Prepares the piece and returns the space of the actions that it takes in."""
        return setup.action_space

    def inverse(self, window: Window) -> None:
        """Turns `window["action"]` back into what `forward` would have taken in."""
