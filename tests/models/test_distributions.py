import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from torch import distributions

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.models.distributions import ActionDistribution, per_choice


@pytest.mark.parametrize("squashed", [False, True])
def test_densities_agree_with_torchs(squashed):
    torch.manual_seed(0)
    mean, log_std = torch.randn(50, 2) / 2, torch.randn(50, 2) / 4 - 1
    distribution = ActionDistribution(ActionLayout(Box(-1, 1, (2,))), None, mean, log_std, squashed)
    transforms = [distributions.TanhTransform()] if squashed else []
    reference = distributions.TransformedDistribution(distributions.Normal(mean, log_std.exp()), transforms)
    actions, log_probabilities = distribution.sample(torch.randn(50, 2))
    for actual in (log_probabilities, distribution.log_prob(actions)):
        torch.testing.assert_close(actual, reference.log_prob(actions).sum(dim=1), atol=1e-4, rtol=1e-4)


def test_choices_are_drawn_as_often_as_their_probabilities_say_and_masked_ones_never():
    torch.manual_seed(0)
    layout = ActionLayout(Tuple([Discrete(2), MultiDiscrete([3])]))
    rows = 20_000
    scores = torch.tensor([0.2, 0.8, 0.1, 0.6, 0.3]).log().expand(rows, -1)
    logits = per_choice(scores, layout.choices, torch.tensor([1, 1, 1, 0, 1]).bool().expand(rows, -1))
    actions, log_probabilities = ActionDistribution(layout, logits, None, None, False).sample(torch.randn(rows, 2))
    pairs, first_rows, counts = np.unique(actions, axis=0, return_index=True, return_counts=True)
    assert pairs.tolist() == [[0, 0], [0, 2], [1, 0], [1, 2]]
    assert counts / rows == pytest.approx([0.05, 0.15, 0.2, 0.6], abs=0.01)
    assert log_probabilities[first_rows].exp().tolist() == pytest.approx([0.05, 0.15, 0.2, 0.6])
