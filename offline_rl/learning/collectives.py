"""Collective operations between the learners of one job, for data-parallel training."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed
from torch import Tensor

from offline_rl.errors import LearnerLost
from offline_rl.loading.read_plan import RankInfo
from offline_rl.private_apis import torch_private


@dataclass(frozen=True)
class Collectives:
    """Every rank must make the same calls in the same order. With one rank nothing is exchanged."""

    rank_info: RankInfo = field(default_factory=RankInfo)
    first_row: int = 0
    """The offset of this rank's rows in the global batch."""
    global_rows: int | None = None
    """The size of the global batch. If None, this rank has all of it."""

    @property
    def is_alone(self) -> bool:
        return self.rank_info.world_size == 1

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sums the tensor over all ranks, in place."""
        if not self.is_alone:
            try:
                torch.distributed.all_reduce(values)
            except RuntimeError as error:
                # CUDA errors are asynchronous, so these are this rank's own and no sign of a lost peer.
                if type(error).__name__ in ("AcceleratorError", "OutOfMemoryError"):
                    raise
                raise LearnerLost(f"Another learner stopped answering: {error}") from error
        return values

    def on_any_rank(self, flag: bool, device: torch.device) -> bool:
        return flag if self.is_alone else bool(self.all_reduce(torch.tensor([float(flag)], device=device)))

    def synchronise(self, summed: Sequence[Tensor], broadcast: Sequence[Tensor]) -> None:
        """Sums `summed` over ranks and gives `broadcast` rank 0's values, in place, with one all-reduce per dtype."""
        tensors = [*summed, *broadcast]
        if self.rank_info.rank != 0:
            for tensor in broadcast:
                tensor.zero_()
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            bucket = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = self.all_reduce(torch.cat([tensor.flatten() for tensor in bucket]))
            sums = flat.split([tensor.numel() for tensor in bucket])
            reshaped = [total.view(tensor.shape) for total, tensor in zip(sums, bucket, strict=True)]
            torch_private.foreach_copy_(bucket, reshaped)
