"""Distributions over packed actions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.errors import InputError

MASKED_SCORE = -1e9
"""The score of a masked action: finite, so that it can be multiplied by zero."""
_LOG_PROBABILITY_FLOOR = math.log(1e-6)
_BOUND_TOLERANCE = 1e-4
_LOG_SQRT_TAU = 0.5 * math.log(math.tau)


def per_choice(scores: Tensor, counts: list[int], mask: Tensor | None = None) -> Tensor:
    """[rows, sum(counts)] to [rows, choices, max(counts)], with masked and padded entries at MASKED_SCORE."""
    if mask is not None:
        scores = scores.masked_fill(~mask, MASKED_SCORE)
    if len(set(counts)) == 1:
        return scores.reshape(-1, len(counts), counts[0])
    padded = [
        functional.pad(choice_scores, (0, max(counts) - choice_scores.shape[1]), value=MASKED_SCORE)
        for choice_scores in scores.split(counts, 1)
    ]
    return torch.stack(padded, dim=1)


def gather_choices(scores: Tensor, choices: Tensor) -> Tensor:
    """Sums the scores [rows, choices, values] of the given choices, [rows, choices] or [rows], to [rows]."""
    return scores.gather(2, choices.reshape(scores.shape[0], -1, 1)).sum(dim=(1, 2))


class ActionDistribution:
    """Independent components: a categorical per choice, and a Gaussian per dimension, optionally tanh-squashed."""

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
        """The log-probabilities [rows] of packed actions.

        If continuous values are clipped to `bounds` [dimensions], a value at a bound gets the tail mass beyond it.
        """
        choices, continuous = (None, actions) if self._logits is None else self._layout.split(actions)
        if self._squashed:
            return self._log_prob(choices, continuous.clamp(-0.999, 0.999).atanh())
        return self._log_prob(choices, continuous, bounds)

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities from standard normal noise, [rows, action width].

        Continuous values are reparameterised. Without choices, the noise may also be [rows, samples, width].
        """
        choice_count = len(self._layout.choices)
        choices = continuous = None
        if self._logits is not None:
            # Inverse-CDF sampling, with the normal noise mapped to uniform.
            cdf = self._logits.softmax(dim=2).cumsum(dim=2)
            uniform = (torch.erf(noise[:, :choice_count, None] / math.sqrt(2)) / 2 + 0.5).clamp(1e-7, 1 - 1e-6)
            choices = (cdf < uniform * cdf[..., -1:]).sum(dim=2)
        if self._gaussian is not None:
            mean, log_std = self._parameters_like(noise)
            continuous = mean + log_std.exp() * noise[..., choice_count:]
        packed = self._layout.join(choices, None if continuous is None else self._squash(continuous))
        return packed, self._log_prob(choices, continuous)

    def _squash(self, continuous: Tensor) -> Tensor:
        return continuous.tanh() if self._squashed else continuous

    def _parameters_like(self, values: Tensor) -> tuple[Tensor, Tensor]:
        assert self._gaussian is not None
        mean, log_std = self._gaussian
        return (mean, log_std) if values.ndim == 2 else (mean[:, None], log_std[:, None])

    def _log_prob(
        self, choices: Tensor | None, continuous: Tensor | None, bounds: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """`continuous` holds the values before squashing."""
        terms = []
        if self._logits is not None and choices is not None:
            terms.append(gather_choices(self._logits.log_softmax(dim=2), choices))
        if self._gaussian is not None and continuous is not None:
            terms.append(self.log_densities(continuous, bounds).sum(dim=-1))
        return terms[0] if len(terms) == 1 else terms[0] + terms[1]

    def log_densities(self, continuous: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """One for each of the continuous values [rows, dimensions], which are given before any squashing."""
        mean, log_std = self._parameters_like(continuous)
        z_scores = (continuous - mean) / log_std.exp()
        log_density = torch.addcmul(-_LOG_SQRT_TAU - log_std, z_scores, z_scores, value=-0.5)
        if self._squashed:
            log_density = log_density - 2 * (math.log(2) - continuous - functional.softplus(-2 * continuous))
        elif bounds is not None:
            log_density = torch.where(continuous <= bounds[0], torch.special.log_ndtr(z_scores), log_density)
            log_density = torch.where(continuous >= bounds[1], torch.special.log_ndtr(-z_scores), log_density)
        return log_density


class ImplicitDistribution(ActionDistribution):
    """Continuous actions that are a function of noise. It can be sampled, but has no density to evaluate."""

    def __init__(self, layout: ActionLayout, features: Tensor, generate: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`generate` takes the features and the noise."""
        super().__init__(layout, None, None, None, squashed=False)
        self._features, self._generate = features, generate

    def greedy(self) -> Tensor:
        """The action of the likeliest noise, zero. It need not be a likely action: it can lie between two modes."""
        return self._generate(self._features, self._features.new_zeros(self._features.shape[0], self._layout.width))

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities are NaN."""
        return self._generate(self._features, noise), torch.full_like(noise[:, 0], math.nan)

    def log_prob(self, actions: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> Tensor:
        raise InputError("A flow policy has no density, so it gives no log-probabilities.")


class RestrictedDistribution(ActionDistribution):
    """A policy's distribution in a wider action space than its own."""

    def __init__(self, known: ActionDistribution, layout: ActionLayout, added: list[tuple[int, int]]) -> None:
        """`added` says for each choice how many values come before the known ones, and how many after."""
        logits = None
        if layout.choices:
            padded = [
                functional.pad(known.logits[:, index, :count], added[index], value=MASKED_SCORE)
                for index, count in enumerate(known._layout.choices)
            ]
            logits = per_choice(torch.cat(padded, dim=1), layout.choices)
        mean, log_std = known._gaussian or (None, None)
        super().__init__(layout, logits, mean, log_std, known._squashed)

    def log_prob(self, actions: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """With `bounds`, -inf for an action that the policy cannot take. Without, finite, as a loss must be."""
        log_probabilities = super().log_prob(actions, bounds)
        impossible = log_probabilities < MASKED_SCORE / 2
        if bounds is None:
            return log_probabilities.masked_fill(impossible, _LOG_PROBABILITY_FLOOR)
        continuous = self._layout.split(actions)[1]
        beyond = (continuous < bounds[0] - _BOUND_TOLERANCE) | (continuous > bounds[1] + _BOUND_TOLERANCE)
        return log_probabilities.masked_fill(impossible | beyond.any(dim=1), -math.inf)
