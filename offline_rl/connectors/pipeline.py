"""An editable list of pieces, and the defaults of the three pipelines."""

from collections.abc import Iterable, Iterator
from typing import Any, Self, cast

from torch import nn

from offline_rl.code_references import create
from offline_rl.connectors import angles, image_shift, relative_actions  # noqa: F401 (they register their names)
from offline_rl.connectors.action_pieces import ChooseAction, ClipActions, UnsquashActions
from offline_rl.connectors.history_pieces import FrameStacking
from offline_rl.connectors.observation_pieces import FlattenObservations, MeanStdFilter
from offline_rl.connectors.piece import BUILT_IN, Piece, PipelineName
from offline_rl.connectors.target_pieces import NStep, Returns
from offline_rl.errors import InputError, suggestion

DEFAULTS: dict[PipelineName, tuple[list[type[Piece]], list[type[Piece]]]] = {
    "env_to_module": ([], [MeanStdFilter, FlattenObservations]),
    "learner": ([], [Returns, NStep]),
    "module_to_env": ([ChooseAction, UnsquashActions], [ClipActions]),
}
"""The default pieces before and after the user's own."""


def as_piece(supplied: Any) -> Piece:
    """Accepts a piece, its name or its spec."""
    piece: Piece = supplied if isinstance(supplied, Piece) else create(supplied, Piece, BUILT_IN, "connector piece")
    if not hasattr(piece, "pipeline"):
        raise InputError(f"{piece.name} must derive from InputPiece, TargetPiece or ActionPiece.")
    return piece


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
        """The default pipeline with `pieces` inserted. A piece of the same class as a default replaces it."""
        pipeline = cls(name, pieces)
        before, after = DEFAULTS[name]
        stacking_positions, filter_positions = (
            pipeline._positions([FrameStacking]),
            pipeline._positions([MeanStdFilter]),
        )
        if stacking_positions and not filter_positions:
            # The zeros that pad a stack would dominate the standard deviation of values that are far from zero.
            if stacking_positions[0] < len(pipeline) - 1:
                pipeline._insert(
                    min(pipeline._positions([FlattenObservations]), default=len(pipeline)), MeanStdFilter()
                )
            pipeline._insert(stacking_positions[0], MeanStdFilter())
        for index, default in enumerate(before):
            if not pipeline._positions([default]):
                pipeline._insert(max(pipeline._positions(before[:index]), default=-1) + 1, default())
        for index, default in enumerate(after):
            if not pipeline._positions([default]):
                pipeline._insert(min(pipeline._positions(after[index:]), default=len(pipeline)), default())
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

    def _insert(self, position: int, supplied: Any) -> Self:
        piece = as_piece(supplied)
        if piece.pipeline != self.name:
            hint = " The learner runs that pipeline's pieces too." if self.name == "learner" else ""
            raise InputError(f"{piece.name} belongs in the {piece.pipeline} pipeline, not in {self.name}.{hint}")
        self.pieces.insert(position, piece)
        return self

    def _positions(self, classes: list[type[Piece]]) -> list[int]:
        return [position for position, piece in enumerate(self) if isinstance(piece, tuple(classes))]

    def _find(self, which: str | type[Piece]) -> int:
        for position, piece in enumerate(self):
            if piece.name == which or (isinstance(which, type) and isinstance(piece, which)):
                return position
        piece_name = which if isinstance(which, str) else which.__name__
        hint = suggestion(piece_name, (piece.name for piece in self))
        raise InputError(f"The {self.name} pipeline has no piece {piece_name!r}. {hint}")
