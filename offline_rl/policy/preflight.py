"""Finds out before training, not after, that a policy could not act."""

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor

from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.episodes.spaces import categories, from_leaves, leaves, shape_of
from offline_rl.errors import InputError
from offline_rl.policy.decision import ActorInput
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import Snapshot


def check_can_act(policy: Policy) -> None:
    """Has every module act once on a made-up observation."""
    for module in policy.modules.values():
        space = module.spaces.observation
        values = {
            name: np.ones(shape_of(leaf)) if isinstance(leaf, Box) else categories(leaf)[1].reshape(shape_of(leaf))
            for name, leaf in leaves(space, "obs").items()
        }
        allowed = np.ones(sum(module.connectors.layout.choices), bool)
        situation = ActorInput(
            module.agents[0], from_leaves(space, values, "obs"), np.random.default_rng(0), info={}, action_mask=allowed
        )
        module.decide([situation], None)


def check_saved_form(modules: dict[str, ModulePolicy], mapping: AgentToModule) -> None:
    """Refuses a fitted piece that would not come back from the saved policy as it is now."""
    advice = "Keep what fit() learns in buffers, registered with their final shapes in build()."
    try:
        restored = Snapshot.take(modules, mapping, 0).restore()
    except RuntimeError as error:
        raise InputError(f"The fitted pieces cannot be saved and loaded again. {advice}\n{error}") from None
    for name, module in modules.items():
        for pipeline in ("env_to_module", "module_to_env"):
            pieces = (getattr(own.connectors, pipeline) for own in (module, restored.modules[name]))
            for fitted, loaded in zip(*pieces, strict=True):
                for key, value in vars(fitted).items():
                    if key != "training" and not _same_numbers(value, vars(loaded).get(key)):
                        raise InputError(f"{fitted.name}.{key} would not be saved with the policy. {advice}")


def _same_numbers(fitted: object, loaded: object) -> bool:
    if not isinstance(fitted, Tensor | np.ndarray | np.number | int | float):
        return True
    left, right = (own.cpu() if isinstance(own, Tensor) else own for own in (fitted, loaded))
    return loaded is not None and np.array_equal(np.asarray(left), np.asarray(right), equal_nan=True)
