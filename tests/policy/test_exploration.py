"""The probability that comes with an action must be the one with which it was taken."""

from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import offline_rl as orl
from support.acting import untrained_policy
from support.data import NUMBER, random_dataset

ROWS = 3000


def acted(action_space, mask=None, pieces=(), **options):
    data = orl.OfflineData(random_dataset(orl.AgentSpaces(NUMBER, action_space)), connectors=list(pieces))
    masks = None if mask is None else [mask] * ROWS
    rng = np.random.default_rng(0)
    return untrained_policy(data).act_detailed(np.zeros((ROWS, 1)), action_masks=masks, rng=rng, **options)


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (Discrete(4, start=1), [1, 0, 1, 1], {(1,), (3,), (4,)}),
        (MultiDiscrete([2, 3]), [1, 1, 0, 1, 1], {(0, 1), (0, 2), (1, 1), (1, 2)}),
    ],
)
def test_each_allowed_choice_is_taken_as_often_as_its_probability_says(space, mask, allowed, sample):
    result = acted(space, mask, explore=0.3, sample=sample)
    actions = [tuple(np.ravel(action).tolist()) for action in result.actions]
    probabilities = dict(zip(actions, result.probabilities, strict=True))
    assert probabilities.keys() == allowed
    assert sum(probabilities.values()) == pytest.approx(1, rel=1e-5)
    assert {action: count / ROWS for action, count in Counter(actions).items()} == pytest.approx(
        probabilities, abs=0.03
    )
    if not sample:
        assert max(probabilities.values()) == pytest.approx(0.7 + 0.3 / len(allowed))


def test_a_drawn_continuous_action_has_its_density_in_the_logs_units():
    result = acted(Box(300, 500, (1,)), explore=0.5, sample=True)
    actions, densities = np.ravel(result.actions), np.array(result.probabilities)
    # Weighing by the inverse density measures the length of an interval.
    assert np.mean(((actions > 310) & (actions < 390)) / densities) == pytest.approx(80, rel=0.08)
    # At a bound it is the share of such actions, over half of the range.
    assert 100 * densities[actions == 500] == pytest.approx(np.mean(actions == 500), abs=0.015)


def test_a_greedy_continuous_action_has_no_density_with_or_without_exploring():
    greedy, exploring = (acted(Box(300, 500, (1,)), explore=share) for share in (0, 0.25))
    assert set(greedy.probabilities) == set(exploring.probabilities) == {None}
    random = np.ravel(exploring.actions)[np.ravel(exploring.actions) != greedy.actions[0]]
    assert len(random) / ROWS == pytest.approx(0.25, abs=0.03)
    assert np.quantile(random, [0, 0.5, 1]) == pytest.approx([300, 400, 500], abs=12)


@pytest.mark.parametrize(("space", "share", "message"), [(NUMBER, 0.1, "have none"), (Discrete(2), 1.5, "0 to 1")])
def test_exploring_without_bounds_or_with_a_wrong_share_is_refused(space, share, message):
    with pytest.raises(orl.InputError, match=message):
        acted(space, explore=share)
