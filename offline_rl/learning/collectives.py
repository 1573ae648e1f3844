"""The learners of one job, as each of them sees the others."""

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
    """Every learner must make the same calls in the same order. A lone one has nobody to wait for."""

    seat: RankInfo = field(default_factory=RankInfo)
    first_row: int = 0
    """Where this learner's rows start among those of the whole batch."""
    rows: int | None = None
    """Of the whole batch; by default this learner has them all."""

    def add_up(self, values: Tensor) -> Tensor:
        """In place."""
        if self.seat.learners > 1:
            try:
                torch.distributed.all_reduce(values)
            except RuntimeError as error:
                # A GPU reports its own earlier faults at whichever call comes next.
                if type(error).__name__ in ("AcceleratorError", "OutOfMemoryError"):
                    raise
                raise LearnerLost(f"Another learner stopped answering: {error}") from error
        return values

    def combine(self, added: Sequence[Tensor], copied: Sequence[Tensor]) -> None:
        """Sums some tensors and gives others the first learner's values, in place, with one exchange per type."""
        tensors = [*added, *copied]
        for tensor in copied if self.seat.rank else ():
            tensor.zero_()
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            sums = self.add_up(torch.cat([tensor.flatten() for tensor in alike])).split([own.numel() for own in alike])
            torch_private.foreach_copy_(
                alike, [own.view(tensor.shape) for own, tensor in zip(sums, alike, strict=True)]
            )
