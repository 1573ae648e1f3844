"""Replays logged episodes under another policy, to see what it would have earned and where it would have gone.

The model adds only the difference that the other state and action make to each logged step. So the log's own weather
and noise are kept, and the logged actions give the log back.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from offline_rl.episodes.spaces import leaves
from offline_rl.evaluation.off_policy.replay.dynamics_model import DynamicsModel, counterfactual
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.step_graph import NEXT_STATE, STATE, StepGraph


@dataclass(frozen=True)
class ReplayState:
    """Of each replayed trajectory, all [members, trajectories, ...]."""

    numbers: Tensor
    levels: Tensor
    rows: Tensor
    """The logged step beside it."""
    restarted: Tensor
    """Whether an episode or a period begins here."""
    last_reward: Tensor
    """In the log's units."""


ReplayActor = Callable[[ReplayState], Tensor]
"""Gives packed actions [members * trajectories, ...]."""


@dataclass(frozen=True)
class ReplayedStep:
    position: ReplayState
    actions: Tensor
    inputs: Tensor
    extra_reward: Tensor
    """Beyond that of the logged step, in deviations of the rewards."""
    ends: Tensor


class PolicyActor:
    """A saved policy as it is deployed: with its pieces, its memory and its fallback."""

    def __init__(self, module: ModulePolicy, dynamics: DynamicsModel, masks: Tensor | None) -> None:
        self._graph, self._dynamics, self._masks = StepGraph(module), dynamics, masks
        self._outputs, self._action_names = self._graph.output_names(), list(leaves(module.spaces.action, "action"))
        self._given: dict[str, Tensor] = {}

    def __call__(self, position: ReplayState) -> Tensor:
        rows, restarted = position.rows.flatten(), position.restarted.flatten()
        given = self._given = self._given or self._graph.examples(len(rows))
        present = self._dynamics.states.columns(position.numbers, position.levels)
        present |= {"reward": position.last_reward.flatten().float()}
        if "noise" in given:
            present["noise"] = torch.randn_like(given["noise"])
        if self._masks is not None:
            present["action_mask"] = self._masks[rows]
        for name, tensor in given.items():
            if name.startswith(STATE):
                given[name] = tensor.masked_fill(restarted.view(-1, *[1] * (tensor.ndim - 1)), 0)
            elif name in present:
                given[name] = present[name].to(tensor.dtype)
        outputs = dict(zip(self._outputs, self._graph(*given.values()), strict=True))
        for name, tensor in outputs.items():
            if name.startswith(NEXT_STATE):
                given[STATE + name.removeprefix(NEXT_STATE)] = tensor
        return self._dynamics.actions.pack({name: outputs[name] for name in self._action_names})


def logging_actor(dynamics: DynamicsModel) -> ReplayActor:
    """A clone of the policy that made the log."""
    return lambda position: dynamics.logging_actions(
        dynamics.states.vectors(position.numbers, position.levels).flatten(0, 1)
    )


def start_at(dynamics: DynamicsModel, rows: Tensor) -> ReplayState:
    states = dynamics.states
    return ReplayState(states.numbers[rows], states.levels[rows], rows, torch.ones_like(rows).bool(), rows * 0.0)


def replay_step(
    dynamics: DynamicsModel, actor: ReplayActor, position: ReplayState, next_rows: Tensor, borrowed: Tensor
) -> tuple[ReplayedStep, ReplayState]:
    """`next_rows` are the logged steps that come next. Where they are `borrowed`, they lend nothing but noise."""
    states, rows, count = dynamics.states, position.rows, position.rows.shape[1]
    actions = actor(position).unflatten(0, rows.shape)
    inputs = torch.cat([states.vectors(position.numbers, position.levels), dynamics.actions.vectors(actions)], dim=2)
    both = dynamics.predict(torch.cat([inputs, dynamics.inputs[rows]], dim=1))
    (reward, logged_reward), (change, logged_change) = both.reward.split(count, 1), both.change.split(count, 1)
    known, moved, borrowed = dynamics.goes_on[rows], dynamics.moved_numbers, borrowed[..., None]

    numbers = torch.where(borrowed, position.numbers + dynamics.changes[rows], states.numbers[next_rows])
    noise = (dynamics.changes[rows][..., moved] - logged_change) * known[..., None]
    numbers[..., moved] = position.numbers[..., moved] + change + noise
    levels = torch.where(borrowed, position.levels, states.levels[next_rows])
    for at, logits in zip(dynamics.level_columns, both.logits, strict=True):
        chances, logged_chances = logits.softmax(dim=2).split(count, 1)
        drawn = (chances / torch.empty_like(chances).exponential_()).argmax(dim=2)
        levels[..., at] = torch.where(
            known, counterfactual(dynamics.next_levels(rows, at), logged_chances, chances), drawn
        )
    chances, logged_chances = torch.stack([-both.ending, both.ending], dim=2).sigmoid().split(count, 1)
    ends = counterfactual(dynamics.ends[rows].long(), logged_chances, chances).bool()

    extra = reward - logged_reward
    earned = torch.from_numpy(dynamics.episodes.rewards)[rows] + dynamics.reward_scale * extra
    following = ReplayState(
        numbers.clamp(states.low, states.high), levels, next_rows, ~known & ~borrowed[..., 0], earned
    )
    return ReplayedStep(position, actions, inputs, extra, ends), following
