"""Means and standard deviations of the training data, for the pieces that standardise."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from offline_rl.connectors.window import Window
from offline_rl.episodes.sentinel_values import PlaceholderCounter, placeholder_mask
from offline_rl.episodes.spaces import Space, to_leaves


class Moments(nn.Module):
    """A running mean and population standard deviation, accumulated chunk by chunk in float64."""

    count: Tensor
    mean: Tensor
    squares: Tensor
    """The sum of squared differences from the mean."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, size in (("count", ()), ("mean", shape), ("squares", shape)):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))

    def add(self, rows: Tensor) -> None:
        if len(rows) == 0:
            return
        variance, mean = torch.var_mean(rows.double(), dim=0, correction=0)
        delta = mean - self.mean
        total = self.count + len(rows)
        self.squares += variance * len(rows) + delta.square() * self.count * len(rows) / total
        self.mean += delta * len(rows) / total
        self.count.copy_(total)

    @property
    def deviation(self) -> Tensor:
        return (self.squares / self.count.clamp(min=1)).sqrt()

    @property
    def varies(self) -> Tensor:
        """Which elements were not constant, up to rounding."""
        return self.deviation > 1e-12 * self.mean.abs()


def fit_moments(
    by_leaf: nn.ModuleDict, windows: Callable[[], Iterable[Window]], space: Space, column: str, mask_column: str
) -> None:
    """Fits the moments of a column's leaves, keyed by leaf index, to the steps where `mask_column` is true.

    Placeholders such as -9999 are left out.
    """
    moments = cast(Mapping[str, Moments], by_leaf)
    if not moments:
        return

    def chunks() -> Iterator[dict[str, Tensor]]:
        for window in windows():
            tensors = list(to_leaves(space, window[column], column).values())
            yield {key: tensors[int(key)][window[mask_column]] for key in moments}

    counters = {key: PlaceholderCounter() for key in moments}
    for chunk in chunks():
        for key, rows in chunk.items():
            moments[key].add(rows)
            counters[key].add(rows.cpu().numpy(), str, str)
    placeholders = {
        key: leaf_placeholders for key, counter in counters.items() if (leaf_placeholders := counter.placeholders())
    }
    if not placeholders:
        return
    # Fit again, with each placeholder replaced by the mean of the real values.
    means = {}
    for key, leaf_placeholders in placeholders.items():
        count = moments[key].count.expand(moments[key].mean.numel()).clone()
        total = moments[key].mean.flatten() * count
        for placeholder in leaf_placeholders:
            total[placeholder.element] -= placeholder.value * placeholder.count
            count[placeholder.element] -= placeholder.count
        means[key] = (total / count).view_as(moments[key].mean)
        for buffer in moments[key].buffers():
            buffer.zero_()
    for chunk in chunks():
        for key, leaf_placeholders in placeholders.items():
            rows = chunk[key]
            if len(rows):
                mask = torch.from_numpy(placeholder_mask(rows.cpu().numpy(), leaf_placeholders)).to(rows.device)
                moments[key].add(torch.where(mask, means[key], rows))
