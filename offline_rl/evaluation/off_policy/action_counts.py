"""The policy's actions against the log's, counted for the report."""

import numpy as np
from gymnasium.spaces import Box

from offline_rl.connectors.action_pieces import ChooseAction, ClipActions, UnsquashActions
from offline_rl.episodes.spaces import categories, leaves
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.replay.step_matrices import element_names
from offline_rl.evaluation.off_policy.results import ActionCounts
from offline_rl.policy.module_policy import ModulePolicy

_MOST_ACTIONS, _BINS = 4, 30


def action_counts(module: ModulePolicy, log: LoggedEpisodes, survey: PolicyOutputs) -> list[ActionCounts]:
    """For the action's first few elements, in the log's units and words. A user's action piece may hide those."""
    if not all(
        type(piece) in (ChooseAction, UnsquashActions, ClipActions) for piece in module.connectors.module_to_env
    ):
        return []
    both = [log.environment_actions(actions) for actions in (survey.steps["logged"], survey.steps["deployed"][:, 0])]
    sizes = {name: actions[0].numel() for name, actions in both[0].items()}
    names = iter(element_names(sizes, module.spaces.naming.columns.get("action"), "action"))
    found: list[ActionCounts] = []
    for name, leaf in leaves(module.spaces.action, "action").items():
        logged, policy = (actions[name].reshape(-1, sizes[name]).numpy() for actions in both)
        for at in range(sizes[name]):
            title, labels = next(names), None
            if len(found) == _MOST_ACTIONS:
                return found
            if isinstance(leaf, Box):
                edges = np.histogram_bin_edges(np.concatenate([logged[:, at], policy[:, at]]).astype(float), _BINS)
            else:
                count, start = (int(part[at]) for part in categories(leaf))
                edges = np.arange(start, start + count + 1) - 0.5
                labels = module.spaces.naming.vocabularies.get(name) or list(map(str, range(start, start + count)))
            of_log, of_policy = (np.histogram(values[:, at], edges)[0].tolist() for values in (logged, policy))
            shown = None if labels else edges.tolist()
            found.append(ActionCounts(name=title, labels=labels, edges=shown, logged=of_log, policy=of_policy))
    return found
