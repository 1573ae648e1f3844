"""Finds out before training, not after, that a policy could not act."""

import numpy as np
from gymnasium.spaces import Box

from offline_rl.episodes.spaces import categories, from_leaves, leaves, shape_of
from offline_rl.policy.acting import Situation
from offline_rl.policy.policy import Policy


def rehearse(policy: Policy) -> None:
    """Has every module act once on a made-up observation."""
    for module in policy.modules.values():
        space = module.spaces.observation
        values = {
            name: np.ones(shape_of(leaf)) if isinstance(leaf, Box) else categories(leaf)[1].reshape(shape_of(leaf))
            for name, leaf in leaves(space, "obs").items()
        }
        allowed = np.ones(sum(module.connectors.layout.choices), bool)
        situation = Situation(
            module.agents[0], from_leaves(space, values, "obs"), np.random.default_rng(0), info={}, action_mask=allowed
        )
        module.decide([situation], None)
