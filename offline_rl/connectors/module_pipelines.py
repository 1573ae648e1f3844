"""The three connector pipelines of one module: building them from the user's input, and running their pieces."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, cast

from torch import nn

from offline_rl.code_references import Spec, resolve
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.action_pieces import UnsquashActions
from offline_rl.connectors.angles import SinCosAngles
from offline_rl.connectors.history_pieces import FrameStacking
from offline_rl.connectors.observation_pieces import MeanStdFilter
from offline_rl.connectors.piece import ActionPiece, InputPiece, Piece, PipelineName, Setup, TargetPiece
from offline_rl.connectors.pipeline import DEFAULTS, Pipeline, as_piece
from offline_rl.connectors.relative_actions import RelativeActions
from offline_rl.connectors.target_pieces import NStep, Returns
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import AgentSpaces, Space
from offline_rl.errors import InputError, warn

Description = list[Spec] | dict[PipelineName, list[Spec]]
"""Specs of pieces to insert among the defaults, or of whole pipelines by name."""

_ACCEPTED_FORMS = (
    "a piece, a list of pieces, a Pipeline, a Connectors, or a function of the two spaces that returns one of these"
)


@dataclass(frozen=True)
class Stage:
    """A piece and how to run it: its effective look-back and, for an action piece, whether it is inverted."""

    piece: Piece
    look_back: int
    inverted: bool = False
    after_returns: bool = False

    def focus(self, window: Window) -> Window:
        past_only = ("action", "reward") if isinstance(self.piece, InputPiece) else ()
        return window.focus(self.look_back, self.piece.look_ahead, self.piece.name, past_only)


def total_context(stages: Sequence[Stage]) -> tuple[int, int]:
    """The total look-back and look-ahead of these stages: the steps that they trim from each end of a window."""
    return sum(stage.look_back for stage in stages), sum(stage.piece.look_ahead for stage in stages)


def run_stages(stages: Sequence[Stage], window: Window) -> Window:
    for stage in stages:
        window = stage.focus(window)
        rewards = window.columns.get("reward")
        if isinstance(stage.piece, ActionPiece) and stage.inverted:
            stage.piece.inverse(window)
        else:
            stage.piece.forward(window)
        if stage.after_returns and window.columns.get("reward") is not rewards:
            raise InputError(
                f"{stage.piece.name} changes the rewards after the returns piece has summed them, so it would have no "
                "effect on the returns. Put it earlier: before n_step in a list, or with insert_before('returns', ...)."
            )
    return window


class Connectors(nn.Module):
    """`env_to_module`, `learner` and `module_to_env`: the default pieces, with those supplied in their places.

    The learner runs `env_to_module`, then `module_to_env` backwards on the recorded actions, then its own pieces.
    """

    env_to_module: Pipeline
    learner: Pipeline
    module_to_env: Pipeline

    def __init__(self, pieces: Any = (), *, defaults: Collection[PipelineName] = tuple(DEFAULTS)) -> None:
        super().__init__()
        description = describe(pieces)
        user_pieces = [] if isinstance(description, dict) else [as_piece(spec) for spec in description]
        for name in DEFAULTS:
            if isinstance(description, dict) and name in description:
                pipeline = Pipeline(name, description[name])
            else:
                pipeline_pieces = [piece for piece in user_pieces if piece.pipeline == name]
                pipeline = (
                    Pipeline.default(name, pipeline_pieces) if name in defaults else Pipeline(name, pipeline_pieces)
                )
            setattr(self, name, pipeline)

    def __repr__(self) -> str:
        return "\n".join(repr(getattr(self, name)) for name in DEFAULTS)

    @property
    def reads(self) -> list[str]:
        return sorted({column for name in DEFAULTS for piece in getattr(self, name) for column in piece.reads})

    def drop_unneeded_targets(self, needs: Collection[str]) -> None:
        """Drops the target pieces whose output the algorithm does not need, and warns of any that the user added."""
        defaults = [piece.spec() for piece in Pipeline.default("learner")]
        needed_pieces = []
        for piece in self.learner:
            needed_for = cast(TargetPiece, piece).needed_for
            if not needed_for or not needed_for.isdisjoint(needs):
                needed_pieces.append(piece)
            elif piece.spec() not in defaults:
                warn(f"The connector piece {piece!r} is left out: this algorithm does not use what it makes.")
        self.learner = Pipeline("learner", needed_pieces)
        for key, piece_class in (("returns", Returns), ("next_obs", NStep)):
            if key in needs and not any(isinstance(piece, piece_class) for piece in needed_pieces):
                raise InputError(
                    f"The algorithm needs {key!r}, but the learner pipeline has no {piece_class.type_name()} piece."
                )

    def build(self, setup: Setup, look_back: int = 0, input_action_space: Space | None = None) -> None:
        """Builds each piece with its spaces. Every input and target piece may look at least `look_back` steps back.

        `input_action_space` is the one that the input pieces were trained with, if `setup` has more choices.
        """
        self.input_action_space = setup.action_space if input_action_space is None else input_action_space
        self.observation_spaces = [setup.observation_space]
        """Before each input piece, and after the last."""
        self.setup, self.look_back = setup, look_back
        observation_space, action_space = setup.observation_space, setup.action_space
        for piece in self.env_to_module:
            if piece.look_ahead or any(not name.startswith("info.") for name in piece.reads):
                raise InputError(f"{piece.name} is an input piece, so it can read only the past and the present info.")
            piece_setup = replace(setup, observation_space=observation_space, action_space=self.input_action_space)
            observation_space = _build_piece(cast(InputPiece, piece), piece_setup)
            self.observation_spaces.append(observation_space)
        for piece in reversed(list(self.module_to_env)):
            if piece.look_back or piece.look_ahead or piece.reads:
                raise InputError(f"{piece.name} is an action piece, so it can read only the present step.")
            if type(piece).inverse is ActionPiece.inverse:  # type: ignore[attr-defined]
                raise InputError(f"{piece.name} needs inverse(self, window), to undo it on the recorded actions.")
            action_space = _build_piece(cast(ActionPiece, piece), replace(setup, action_space=action_space))
        self.network_spaces = AgentSpaces(observation_space, action_space)
        self.layout = ActionLayout(action_space)
        setup.chunk.check_actions(self.layout)
        self.chunk_layout = self.layout.repeated(setup.chunk.length)
        """That of all the actions that the network predicts at once."""
        for index, piece in enumerate(self.learner):
            if isinstance(piece, Returns) and any(
                isinstance(earlier, NStep) for earlier in self.learner.pieces[:index]
            ):
                raise InputError("The returns piece must come before n_step, or it would count each reward many times.")
            cast(TargetPiece, piece).build(
                replace(setup, observation_space=observation_space, action_space=action_space)
            )

        self.input_stages = [Stage(piece, max(piece.look_back, look_back)) for piece in self.env_to_module]
        self.target_stages = [Stage(piece, 0, inverted=True) for piece in reversed(list(self.module_to_env))]
        returns_computed = False
        for piece in self.learner:
            after_returns = returns_computed and not isinstance(piece, NStep)
            self.target_stages.append(Stage(piece, max(piece.look_back, look_back), after_returns=after_returns))
            returns_computed |= isinstance(piece, Returns)


def _build_piece(piece: InputPiece | ActionPiece, setup: Setup) -> Space:
    space = piece.build(setup)
    if not hasattr(space, "contains"):
        raise InputError(f"{piece.name}.build must return a Gymnasium space, got {space!r}.")
    return space


def as_function(supplied: Any) -> Callable[[Space, Space], Any] | None:
    """The user's function of the two spaces, passed directly or as `module:name`. None for any other input."""
    if isinstance(supplied, str) and ":" in supplied:
        supplied = resolve(supplied)
    return supplied if callable(supplied) and not isinstance(supplied, type | nn.Module) else None


def describe(supplied: Any) -> Description:
    """Validates the user's connectors, and returns JSON specs from which new pieces can be created."""
    if isinstance(supplied, Connectors):
        supplied = {name: getattr(supplied, name) for name in DEFAULTS}
    elif isinstance(supplied, Pipeline):
        supplied = {supplied.name: supplied}
    if isinstance(supplied, Mapping) and "type" not in supplied:
        for name, pieces in supplied.items():
            if not isinstance(pieces, list | tuple | Pipeline):
                raise InputError(f"Expected {{type: NAME, ...}} or a list of pieces for each pipeline, got {name!r}.")
        return {name: [piece.spec() for piece in Pipeline(name, pieces)] for name, pieces in supplied.items()}
    if isinstance(supplied, Piece | Mapping | str):
        supplied = [supplied]
    if not isinstance(supplied, list | tuple):
        raise InputError(f"Connectors must be {_ACCEPTED_FORMS}, got {supplied!r}.")
    return [as_piece(piece).spec() for piece in supplied]


def make_connectors(supplied: Any, spaces: AgentSpaces, defaults: Collection[PipelineName]) -> Connectors:
    if (function := as_function(supplied)) is not None:
        try:
            inspect.signature(function).bind(spaces.observation, spaces.action)
        except TypeError as error:
            raise InputError(
                f"A function that makes connectors takes the observation space and the action space. This one: {error}."
            ) from None
        supplied = function(spaces.observation, spaces.action)
    connectors = Connectors(supplied, defaults=defaults)
    _check_order(connectors)
    return connectors


def _check_order(connectors: Connectors) -> None:
    """Refuses a piece that works in the environment's units at a place where the values are in others."""
    for earlier, later in combinations([*connectors.env_to_module, *connectors.module_to_env], 2):
        if isinstance(later, SinCosAngles) and isinstance(earlier, FrameStacking | MeanStdFilter):
            raise InputError(
                f"{later.name} needs the raw angles of one step, but here they are already standardised or stacked. "
                "Put it before frame_stacking and mean_std_filter."
            )
        if isinstance(earlier, RelativeActions) and isinstance(later, UnsquashActions):
            raise InputError(
                f"{earlier.name} adds the observed position in the environment's units, but here the action is still "
                "in the network's. Put it after unsquash_actions."
            )
