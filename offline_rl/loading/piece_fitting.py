"""Fits a module's connector pieces to its data, one after another."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from offline_rl.connectors.module_pipelines import Connectors
from offline_rl.connectors.piece import EpisodePiece
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.data_spec import DataSpec
from offline_rl.loading.mixed_loader import loader_for


def fit_pieces(
    spec: DataSpec,
    device: torch.device,
    fitted: Connectors | None = None,
    target_state: Mapping[str, torch.Tensor] | None = None,
) -> DataLoader:
    """Returns a loader of all the data. Its `spec` is the one from which other learners' loaders are made.

    If given, `fitted` supplies the state of the input and action pieces, and `target_state` that of the others.
    """
    loader = loader_for(spec, device)
    connectors = spec.connectors
    if fitted is not None:
        connectors.env_to_module.load_state_dict(fitted.env_to_module.state_dict())
        connectors.module_to_env.load_state_dict(fitted.module_to_env.state_dict())
    if target_state is not None:
        connectors.learner.load_state_dict(target_state)
    for index, stage in enumerate(spec.batch_maker.stages):
        existing_state = target_state if stage.piece.pipeline == "learner" else fitted
        if existing_state is None:
            sees_chunks = stage.inverted and spec.batch_maker.chunk_length > 1
            stage.piece.fit(partial(loader.every_action_chunk if sees_chunks else loader.every_step, index))
        if isinstance(stage.piece, EpisodePiece) and any(part.reader.has_segments for part in spec.parts()):
            spec = spec.map_parts(partial(_with_cuts, index, device))
            loader = loader_for(spec, device)
    return loader


def _with_cuts(stage: int, device: torch.device, spec: DataSpec) -> DataSpec:
    if not spec.reader.has_segments:
        return spec
    return replace(spec, sums=spec.sums.with_cuts_of(stage, spec.reader.segment_pools(device)))
