"""Means and deviations of the training data, for the pieces that standardise."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from offline_rl.connectors.window import Window
from offline_rl.episodes.placeholders import PlaceholderCounter, placeholder_mask
from offline_rl.episodes.spaces import Space, to_leaves


class Moments(nn.Module):
    """A mean and a population deviation, merged chunk by chunk in float64."""

    count: Tensor
    mean: Tensor
    squares: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, size in (("count", ()), ("mean", shape), ("squares", shape)):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))

    def add(self, rows: Tensor) -> None:
        if len(rows) == 0:
            return
        variance, mean = torch.var_mean(rows.double(), dim=0, correction=0)
        delta, total = mean - self.mean, self.count + len(rows)
        self.squares += variance * len(rows) + delta.square() * self.count * len(rows) / total
        self.mean += delta * len(rows) / total
        self.count.copy_(total)

    @property
    def deviation(self) -> Tensor:
        return (self.squares / self.count.clamp(min=1)).sqrt()


def fit_moments(
    by_leaf: nn.ModuleDict, windows: Callable[[], Iterable[Window]], space: Space, column: str, counted: str
) -> None:
    """Fits the moments of a column's leaves, which are keyed by their number, to the steps flagged as `counted`.

    Placeholders such as -9999 are left out.
    """
    if not (moments := cast(Mapping[str, Moments], by_leaf)):
        return

    def chunks() -> Iterator[dict[str, Tensor]]:
        for window in windows():
            tensors = list(to_leaves(space, window[column], column).values())
            yield {number: tensors[int(number)][window[counted]] for number in moments}

    tallies = {name: PlaceholderCounter() for name in moments}
    for chunk in chunks():
        for name, rows in chunk.items():
            moments[name].add(rows)
            tallies[name].add(rows.cpu().numpy(), str, str)
    placeholders = {name: found for name, tally in tallies.items() if (found := tally.placeholders())}
    if not placeholders:
        return
    means = {}
    for name, found in placeholders.items():
        count = moments[name].count.expand(moments[name].mean.numel()).clone()
        total = moments[name].mean.flatten() * count
        for sighting in found:
            total[sighting.element] -= sighting.value * sighting.count
            count[sighting.element] -= sighting.count
        means[name] = (total / count).view_as(moments[name].mean)
        for buffer in moments[name].buffers():
            buffer.zero_()
    for chunk in chunks():
        for name, found in placeholders.items():
            if len(rows := chunk[name]):
                mask = torch.from_numpy(placeholder_mask(rows.cpu().numpy(), found)).to(rows.device)
                moments[name].add(torch.where(mask, means[name], rows))
