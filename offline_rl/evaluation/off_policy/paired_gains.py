"""One policy's gains minus another's, by the same estimator on the same episodes, so that shared error cancels."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box

from offline_rl.connectors.action_pieces import ChooseAction, ClipActions, UnsquashActions
from offline_rl.episodes.source_table_naming import column_key
from offline_rl.episodes.spaces import Array, leaves
from offline_rl.evaluation.off_policy import fqe, importance_sampling
from offline_rl.evaluation.off_policy.gain_verdict import Gains
from offline_rl.evaluation.off_policy.importance_sampling import WeightedTerms
from offline_rl.evaluation.off_policy.model_replay import checked_estimate
from offline_rl.evaluation.off_policy.policy_on_log import ColumnGains, PolicyOnLog
from offline_rl.evaluation.off_policy.results import Gain, Unavailable
from offline_rl.evaluation.statistics import SplitErrors, around, mean_interval, rare_event_margin, widened
from offline_rl.evaluation.verdict import as_clause

_BIAS_SHARES = {"fqe": fqe.BIAS_SHARE_OF_GAIN, "replay": checked_estimate.BIAS_SHARE_OF_GAIN}


def paired_gains(new: ColumnGains, old: ColumnGains, distance: float) -> Gains:
    """`distance` is the policies' `action_distance`. A doubt about either side is one about the difference."""
    gains: Gains = {}
    for name, first in new.gains.items():
        second = old.gains[name]
        if isinstance(first, Unavailable) or isinstance(second, Unavailable):
            gains[name] = first if isinstance(first, Unavailable) else second
            continue
        sampling = np.subtract(first.errors.sampling, second.errors.sampling).tolist()
        if name == "dr":
            assert new.doubly_robust is not None
            assert old.doubly_robust is not None
            errors = SplitErrors(sampling=sampling)
            interval = mean_interval(new.doubly_robust.values - old.doubly_robust.values)
            if distance:
                interval = widened(interval, _rarity_margin(new.doubly_robust, old.doubly_robust, new.episodes.returns))
        else:
            # A model errs alike for policies that act alike, so its bias cancels as far as they do.
            value = first.value - second.value
            bias = distance * math.hypot(first.errors.shared, second.errors.shared)
            errors = SplitErrors(sampling=sampling, shared=bias + _BIAS_SHARES[name] * abs(value))
            interval = around(value, errors.margin)
        doubts = doubts_by_side(first.doubts, second.doubts)
        gains[name] = Gain(**interval.model_dump(), on_log=first.on_log - second.on_log, errors=errors, doubts=doubts)
    return gains


def doubts_by_side(new: list[str], old: list[str]) -> list[str]:
    """Those that both sides have, and then the others, each saying which policy it is about."""
    return [
        *(doubt for doubt in new if doubt in old),
        *(f"For the new policy, {as_clause(doubt)}" for doubt in new if doubt not in old),
        *(f"For the old policy, {as_clause(doubt)}" for doubt in old if doubt not in new),
    ]


def _rarity_margin(new: WeightedTerms, old: WeightedTerms, returns: Array) -> float:
    """If few episodes tell the policies apart, their terms differ by Q alone, whose error resampling cannot show."""
    surprises = returns - np.median(returns)
    events = int(np.count_nonzero(surprises[~np.isclose(new.weights, old.weights)]))
    trials = min(importance_sampling.effective_sample_size(terms.weights) for terms in (new, old))
    return rare_event_margin(surprises, events, trials)


def action_distance(new: PolicyOnLog, old: PolicyOnLog) -> float:
    """From 0, if they act alike at every logged step, to 1 if they are as far apart as the further is from the log."""
    # A chunk's first action, which is all that is compared here, does not show what the policy does next.
    if new.module.chunk.executed > 1 or old.module.chunk.executed > 1:
        return 1.0
    first, second = _named_actions(new, "deployed"), _named_actions(old, "deployed")
    logged = _named_actions(new, "logged")
    if not first or {name: values.dtype.kind for name, values in first.items()} != {
        name: values.dtype.kind for name, values in second.items()
    }:
        return 1.0

    def squared_distance(left: dict[str, Array], right: dict[str, Array]) -> float:
        total = 0.0
        for name, values in left.items():
            if values.dtype.kind == "f":
                total += float(np.square(values - right[name]).mean() / (logged[name].var() or 1))
            else:
                total += float(np.mean(values != right[name]))
        return total

    apart = squared_distance(first, second)
    return math.sqrt(apart / max(apart, squared_distance(first, logged), squared_distance(second, logged), 1e-30))


def _named_actions(case: PolicyOnLog, key: str) -> dict[str, Array]:
    """Each element's values [steps] in the log's units and words. Empty if a piece of the user's own hides those."""
    module = case.module
    if any(
        type(piece) not in (ChooseAction, UnsquashActions, ClipActions) for piece in module.connectors.module_to_env
    ):
        return {}
    packed = case.outputs.steps[key]
    actions = case.log.environment_actions(packed if key == "logged" else packed[:, 0])
    naming, named = module.spaces.naming, {}
    for name, leaf in leaves(module.spaces.action, "action").items():
        values = actions[name].reshape(len(packed), -1).to(torch.float64 if isinstance(leaf, Box) else torch.int64)
        for index, column in enumerate(values.numpy().T):
            words = naming.vocabularies.get(name)
            named[column_key(naming.element_name(name, index, values.shape[1]))] = (
                column if words is None else np.array(words)[column]
            )
    return named
