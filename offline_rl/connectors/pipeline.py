"""An editable list of pieces, and the defaults of the three pipelines."""

from collections.abc import Iterable, Iterator
from typing import Any, Self, cast

from torch import nn

from offline_rl.connectors.action_pieces import ChooseAction, ClipActions, UnsquashActions
from offline_rl.connectors.history_pieces import FrameStacking
from offline_rl.connectors.observation_pieces import FlattenObservations, MeanStdFilter
from offline_rl.connectors.piece import BUILT_IN, Piece, PipelineName
from offline_rl.connectors.target_pieces import NStep, Returns
from offline_rl.errors import InputError, suggestion
from offline_rl.references import create

DEFAULTS: dict[PipelineName, tuple[list[type[Piece]], list[type[Piece]]]] = {
    "env_to_module": ([], [MeanStdFilter, FlattenObservations]),
    "learner": ([], [Returns, NStep]),
    "module_to_env": ([ChooseAction, UnsquashActions], [ClipActions]),
}
"""The default pieces before and after the user's own."""


def as_piece(piece: Any) -> Piece:
    """A piece, from itself, its name or its spec."""
    made: Piece = piece if isinstance(piece, Piece) else create(piece, Piece, BUILT_IN, "connector piece")
    if not hasattr(made, "pipeline"):
        raise InputError(f"{made.name} must derive from InputPiece, TargetPiece or ActionPiece.")
    return made


class Pipeline(nn.Module):
    """The pieces of one pipeline, in order. The editing methods find a piece by its name or class."""

    def __init__(self, name: PipelineName, pieces: Iterable[Any] = ()) -> None:
        super().__init__()
        if name not in DEFAULTS:
            raise InputError(f"There is no pipeline called {name!r}. {suggestion(str(name), DEFAULTS)}")
        self.name = name
        self.pieces = nn.ModuleList()
        for piece in pieces:
            self.append(piece)

    @classmethod
    def default(cls, name: PipelineName, pieces: Iterable[Any] = ()) -> Self:
        """The given pieces among the default ones. A piece of a default's class stands in for that default."""
        pipeline = cls(name, pieces)
        before, after = DEFAULTS[name]
        stacking, filtered = pipeline._positions([FrameStacking]), pipeline._positions([MeanStdFilter])
        if stacking and not filtered:
            # The zeros that pad a stack would swamp the deviation of values that are far from zero.
            if stacking[0] < len(pipeline) - 1:
                pipeline._insert(
                    min(pipeline._positions([FlattenObservations]), default=len(pipeline)), MeanStdFilter()
                )
            pipeline._insert(stacking[0], MeanStdFilter())
        for number, default in enumerate(before):
            if not pipeline._positions([default]):
                pipeline._insert(max(pipeline._positions(before[:number]), default=-1) + 1, default())
        for number, default in enumerate(after):
            if not pipeline._positions([default]):
                pipeline._insert(min(pipeline._positions(after[number:]), default=len(pipeline)), default())
        return pipeline

    def __iter__(self) -> Iterator[Piece]:
        return cast(Iterator[Piece], iter(self.pieces))

    def __len__(self) -> int:
        return len(self.pieces)

    def __repr__(self) -> str:
        return f"{self.name}: {' -> '.join(map(repr, self)) or '(empty)'}"

    def append(self, piece: Any) -> Self:
        return self._insert(len(self), piece)

    def prepend(self, piece: Any) -> Self:
        return self._insert(0, piece)

    def insert_before(self, which: str | type[Piece], piece: Any) -> Self:
        return self._insert(self._find(which), piece)

    def insert_after(self, which: str | type[Piece], piece: Any) -> Self:
        return self._insert(self._find(which) + 1, piece)

    def remove(self, which: str | type[Piece]) -> Self:
        del self.pieces[self._find(which)]
        return self

    def _insert(self, position: int, piece: Any) -> Self:
        made = as_piece(piece)
        if made.pipeline != self.name:
            shared = " The learner runs that pipeline's pieces too." * (self.name == "learner")
            raise InputError(f"{made.name} belongs in the {made.pipeline} pipeline, not in {self.name}.{shared}")
        self.pieces.insert(position, made)
        return self

    def _positions(self, classes: list[type[Piece]]) -> list[int]:
        return [position for position, piece in enumerate(self) if isinstance(piece, tuple(classes))]

    def _find(self, which: str | type[Piece]) -> int:
        for position, piece in enumerate(self):
            if piece.name == which or (isinstance(which, type) and isinstance(piece, which)):
                return position
        wanted = which if isinstance(which, str) else which.__name__
        hint = suggestion(wanted, (piece.name for piece in self))
        raise InputError(f"The {self.name} pipeline has no piece {wanted!r}. {hint}")
