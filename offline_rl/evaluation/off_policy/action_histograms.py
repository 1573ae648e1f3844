"""Histograms of the policy's actions and the logged ones, for the report."""

import numpy as np
from gymnasium.spaces import Box

from offline_rl.connectors.action_pieces import ChooseAction, ClipActions, UnsquashActions
from offline_rl.episodes.spaces import categories, leaves
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.model_replay.step_matrices import element_names
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.results import ActionCounts
from offline_rl.policy.module_policy import ModulePolicy

_MAX_ACTIONS = 4
_BINS = 30


def action_counts(module: ModulePolicy, log: LoggedEpisodes, outputs: PolicyOutputs) -> list[ActionCounts]:
    """One for each of the action's first few elements, in the log's units and labels.

    Empty if the policy has a custom action piece, which may hide those units.
    """
    if not all(
        type(piece) in (ChooseAction, UnsquashActions, ClipActions) for piece in module.connectors.module_to_env
    ):
        return []
    logged_and_policy = [
        log.environment_actions(actions) for actions in (outputs.steps["logged"], outputs.steps["deployed"][:, 0])
    ]
    sizes = {name: actions[0].numel() for name, actions in logged_and_policy[0].items()}
    names = iter(element_names(sizes, module.spaces.naming.columns.get("action"), "action"))
    histograms: list[ActionCounts] = []
    for name, leaf in leaves(module.spaces.action, "action").items():
        logged, policy = (actions[name].reshape(-1, sizes[name]).numpy() for actions in logged_and_policy)
        for index in range(sizes[name]):
            title = next(names)
            labels = None
            if len(histograms) == _MAX_ACTIONS:
                return histograms
            if isinstance(leaf, Box):
                edges = np.histogram_bin_edges(
                    np.concatenate([logged[:, index], policy[:, index]]).astype(float), _BINS
                )
            else:
                count, start = (int(array[index]) for array in categories(leaf))
                edges = np.arange(start, start + count + 1) - 0.5
                labels = module.spaces.naming.vocabularies.get(name) or list(map(str, range(start, start + count)))
            logged_counts, policy_counts = (
                np.histogram(values[:, index], edges)[0].tolist() for values in (logged, policy)
            )
            shown_edges = None if labels else edges.tolist()
            histograms.append(
                ActionCounts(name=title, labels=labels, edges=shown_edges, logged=logged_counts, policy=policy_counts)
            )
    return histograms
