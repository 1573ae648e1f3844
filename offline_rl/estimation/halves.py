"""Random halves of the episodes, so that a model can be asked about episodes that it has not seen."""

import numpy as np
import torch
from torch import Tensor


def halves(episodes: int, pairs: int) -> Tensor:
    """bool [2 * pairs, episodes]: who trains on what. Members m and m + pairs have the two halves of one split."""
    rng = np.random.default_rng(0)
    first = np.stack([rng.permutation(episodes) % 2 == 0 for _ in range(pairs)])
    return torch.from_numpy(np.concatenate([first, ~first]))
