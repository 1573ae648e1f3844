"""Carries fitted input pieces over to spaces with more categories, and says where each feature has moved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offline_rl.connectors.angles import SinCosAngles
from offline_rl.connectors.feature_kinds import vector_size
from offline_rl.connectors.feature_labels import Label, leaf_labels
from offline_rl.connectors.history_pieces import FrameStacking, PreviousActionsAndRewards
from offline_rl.connectors.module_pipelines import Connectors
from offline_rl.connectors.observation_pieces import FlattenObservations, InfoToObservation, MeanStdFilter
from offline_rl.connectors.piece import Piece
from offline_rl.episodes.source_table_naming import OTHER, TableNaming
from offline_rl.episodes.spaces import Space, from_leaves, leaves, to_leaves
from offline_rl.errors import InputError

_REARRANGING = (FlattenObservations, FrameStacking, InfoToObservation, PreviousActionsAndRewards, SinCosAngles)


def _sizes(space: Space) -> dict[str, tuple[type, int]]:
    return {name: (type(leaf), vector_size(leaf)) for name, leaf in leaves(space, "obs").items()}


def opaque_piece(connectors: Connectors) -> Piece | None:
    """The first of the user's input pieces that reshapes the observation, so that its features cannot be followed."""
    spaces = connectors.observation_spaces
    for piece, before, after in zip(connectors.env_to_module, spaces, spaces[1:], strict=False):
        if type(piece) not in _REARRANGING and _sizes(before) != _sizes(after):
            return piece
    return None


def _labels_by_stage(connectors: Connectors, naming: TableNaming) -> list[dict[str, list[Label]]]:
    """Each leaf's labels before each input piece, and after the last."""
    spaces = connectors.observation_spaces
    recorded = leaves(spaces[0], "obs")
    stages = [{name: leaf_labels(name, leaf, naming.vocabularies.get(name)) for name, leaf in recorded.items()}]
    for piece, before, after in zip(connectors.env_to_module, spaces, spaces[1:], strict=False):
        labels: Any = from_leaves(before, stages[-1], "obs")
        if isinstance(piece, _REARRANGING) and type(piece) in _REARRANGING:
            labels = piece.rearrange(labels)
        stages.append(to_leaves(after, labels, "obs"))
    return stages


def _origins(source: Sequence[Label], grown: Sequence[Label], *, like_other: bool) -> Tensor:
    """Each grown label's position in `source`. A new one has that of its column's "other" if `like_other`, or -1."""
    positions = {label: position for position, label in enumerate(source)}
    defaults = {label.slot: position for label, position in positions.items() if like_other and label.value == OTHER}
    return torch.tensor([positions.get(label, defaults.get(label.slot, -1)) for label in grown], dtype=torch.long)


def load_input_pieces(
    source: Connectors, source_naming: TableNaming, grown: Connectors, naming: TableNaming
) -> list[tuple[Tensor, int]] | None:
    """Gives the input pieces of `grown` the state of those of `source`.

    Returns, for each leaf of the network's input, where its features were in the source's (-1 for nowhere), and how
    many that had. None if nothing has grown.
    """
    state = source.env_to_module.state_dict()
    if [*map(_sizes, source.observation_spaces)] == [*map(_sizes, grown.observation_spaces)]:
        grown.env_to_module.load_state_dict(state)
        return None
    if (piece := opaque_piece(source)) is not None:
        raise InputError(f"its piece {piece.name} reshapes the observation")
    source_stages, stages = _labels_by_stage(source, source_naming), _labels_by_stage(grown, naming)
    if list(source_stages[-1]) != list(stages[-1]):
        raise InputError("a category that it has one-hot would have to be embedded")
    for index, piece in enumerate(grown.env_to_module):
        if not isinstance(piece, MeanStdFilter):
            continue
        for position, (name, labels) in enumerate(stages[index].items()):
            prefix = f"pieces.{index}.moments.{position}."
            if prefix + "mean" in state and len(labels) != len(source_stages[index][name]):
                origins = _origins(source_stages[index][name], labels, like_other=False)
                # A new feature is left as it is, so that it stays zero for every known value.
                for key, unscaled in (("mean", 0), ("squares", state[prefix + "count"])):
                    state[prefix + key] = torch.where(origins >= 0, state[prefix + key][origins], unscaled)
    grown.env_to_module.load_state_dict(state)
    return [
        (_origins(source_stages[-1][name], labels, like_other=True), len(source_stages[-1][name]))
        for name, labels in stages[-1].items()
    ]
