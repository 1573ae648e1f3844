"""Distributions over packed actions."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.connectors.action_layout import ActionLayout

FORBIDDEN = -1e9
"""The score of a masked action: finite, so that it can be multiplied by zero."""
_LOG_SQRT_TAU = 0.5 * math.log(math.tau)


def per_choice(scores: Tensor, counts: list[int], mask: Tensor | None = None) -> Tensor:
    """[rows, sum(counts)] to [rows, choices, max(counts)], with masked and missing values at FORBIDDEN."""
    if mask is not None:
        scores = scores.masked_fill(~mask, FORBIDDEN)
    if len(set(counts)) == 1:
        return scores.reshape(-1, len(counts), counts[0])
    parts = [
        functional.pad(part, (0, max(counts) - part.shape[1]), value=FORBIDDEN) for part in scores.split(counts, 1)
    ]
    return torch.stack(parts, dim=1)


def chosen(scores: Tensor, choices: Tensor) -> Tensor:
    """Sums the scores [rows, choices, values] of the given choices, [rows, choices] or [rows], to [rows]."""
    return scores.gather(2, choices.reshape(scores.shape[0], -1, 1)).sum(dim=(1, 2))


class ActionDistribution:
    """Independent parts: a categorical per choice, and a Gaussian per real number, squashed by tanh if asked."""

    def __init__(
        self, layout: ActionLayout, logits: Tensor | None, mean: Tensor | None, log_std: Tensor | None, squashed: bool
    ) -> None:
        self._layout, self._squashed = layout, squashed
        self._logits = logits
        self._gaussian = None if mean is None or log_std is None else (mean, log_std)

    @property
    def logits(self) -> Tensor:
        """[rows, choices, values], masked and not normalised. A Q-learning policy keeps its Q-values here."""
        if self._logits is None:
            raise AttributeError("Only a distribution over discrete actions has logits.")
        return self._logits

    def greedy(self) -> Tensor:
        choices = None if self._logits is None else self._logits.argmax(dim=2)
        return self._layout.join(choices, None if self._gaussian is None else self._squash(self._gaussian[0]))

    def log_prob(self, actions: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """[rows], for packed actions.

        Given the `bounds` [dimensions] to which numbers are clipped, one at a bound has the mass beyond it.
        """
        choices, numbers = (None, actions) if self._logits is None else self._layout.split(actions)
        if self._squashed:
            return self._log_prob(choices, numbers.clamp(-0.999, 0.999).atanh())
        return self._log_prob(choices, numbers, bounds)

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities from standard normal noise, [rows, action width].

        Real numbers are differentiable, and for them alone the noise may be [rows, samples, width].
        """
        count, choices, numbers = len(self._layout.choices), None, None
        if self._logits is not None:
            below = self._logits.softmax(dim=2).cumsum(dim=2)
            point = (torch.erf(noise[:, :count, None] / math.sqrt(2)) / 2 + 0.5).clamp(1e-7, 1 - 1e-6) * below[..., -1:]
            choices = (below < point).sum(dim=2)
        if self._gaussian is not None:
            mean, log_std = self._parameters_like(noise)
            numbers = mean + log_std.exp() * noise[..., count:]
        packed = self._layout.join(choices, None if numbers is None else self._squash(numbers))
        return packed, self._log_prob(choices, numbers)

    def _squash(self, numbers: Tensor) -> Tensor:
        return numbers.tanh() if self._squashed else numbers

    def _parameters_like(self, values: Tensor) -> tuple[Tensor, Tensor]:
        assert self._gaussian is not None
        mean, log_std = self._gaussian
        return (mean, log_std) if values.ndim == 2 else (mean[:, None], log_std[:, None])

    def _log_prob(
        self, choices: Tensor | None, numbers: Tensor | None, bounds: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`numbers` are those before squashing."""
        terms = []
        if self._logits is not None and choices is not None:
            terms.append(chosen(self._logits.log_softmax(dim=2), choices))
        if self._gaussian is not None and numbers is not None:
            mean, log_std = self._parameters_like(numbers)
            deviations = (numbers - mean) / log_std.exp()
            density = torch.addcmul(-_LOG_SQRT_TAU - log_std, deviations, deviations, value=-0.5)
            if self._squashed:
                density = density - 2 * (math.log(2) - numbers - functional.softplus(-2 * numbers))
            elif bounds is not None:
                density = torch.where(numbers <= bounds[0], torch.special.log_ndtr(deviations), density)
                density = torch.where(numbers >= bounds[1], torch.special.log_ndtr(-deviations), density)
            terms.append(density.sum(dim=-1))
        return terms[0] if len(terms) == 1 else terms[0] + terms[1]
