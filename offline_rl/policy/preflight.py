"""Checks, before training starts, that the policy will be able to act and to be saved."""

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor

from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.episodes.spaces import categories, from_leaves, leaves, shape_of
from offline_rl.errors import InputError
from offline_rl.policy.actor_protocol import ActorInput
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.policy import Policy
from offline_rl.policy.saving import Snapshot


def check_can_act(policy: Policy) -> None:
    """Runs every module once on a dummy observation."""
    for module in policy.modules.values():
        space = module.spaces.observation
        values = {
            name: np.ones(shape_of(leaf)) if isinstance(leaf, Box) else categories(leaf)[1].reshape(shape_of(leaf))
            for name, leaf in leaves(space, "obs").items()
        }
        action_mask = np.ones(sum(module.connectors.layout.choices), bool)
        actor_input = ActorInput(
            module.agents[0],
            from_leaves(space, values, "obs"),
            np.random.default_rng(0),
            info={},
            action_mask=action_mask,
        )
        module.decide([actor_input], None)


def check_saved_form(modules: dict[str, ModulePolicy], mapping: AgentToModule) -> None:
    """Raises if a fitted piece's state would not survive saving and loading the policy."""
    advice = "Keep what fit() learns in buffers, registered with their final shapes in build()."
    try:
        restored = Snapshot.take(modules, mapping, 0).restore()
    except RuntimeError as error:
        raise InputError(f"The fitted pieces cannot be saved and loaded again. {advice}\n{error}") from None
    for name, module in modules.items():
        for pipeline in ("env_to_module", "module_to_env"):
            fitted_pieces = getattr(module.connectors, pipeline)
            loaded_pieces = getattr(restored.modules[name].connectors, pipeline)
            for fitted, loaded in zip(fitted_pieces, loaded_pieces, strict=True):
                for key, value in vars(fitted).items():
                    if key != "training" and not _same_numbers(value, vars(loaded).get(key)):
                        raise InputError(f"{fitted.name}.{key} would not be saved with the policy. {advice}")


def _same_numbers(fitted: object, loaded: object) -> bool:
    if not isinstance(fitted, Tensor | np.ndarray | np.number | int | float):
        return True
    left, right = (value.cpu() if isinstance(value, Tensor) else value for value in (fitted, loaded))
    return loaded is not None and np.array_equal(np.asarray(left), np.asarray(right), equal_nan=True)
