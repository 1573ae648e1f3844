"""Replays logged episodes under another policy, to see what it would have earned and where it would have gone.

The model adds only the difference that the other state and action make to each logged step. So the log's exogenous
columns and noise are kept, and replaying the logged actions reproduces the log.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from offline_rl.episodes.spaces import leaves
from offline_rl.evaluation.off_policy.model_replay.dynamics_model import DynamicsModel, counterfactual_draw
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.step_graph import NEXT_STATE, STATE, StepGraph


@dataclass(frozen=True)
class ReplayState:
    """The current state of each replayed trajectory. All are [members, trajectories, ...]."""

    numbers: Tensor
    levels: Tensor
    rows: Tensor
    """The logged step that the replay is aligned with."""
    restarted: Tensor
    """Whether an episode or a period begins here."""
    previous_reward: Tensor
    """In the log's units."""
    ended: Tensor
    """Whether an earlier step terminated."""


ReplayActor = Callable[[ReplayState], Tensor]
"""Returns packed actions [members * trajectories, ...]."""


@dataclass(frozen=True)
class ReplayedStep:
    state: ReplayState
    actions: Tensor
    inputs: Tensor
    extra_reward: Tensor
    """The reward minus that of the logged step, in standard deviations of the rewards."""
    terminated: Tensor


class PolicyActor:
    """A saved policy as it is deployed: with its pieces, its memory and its fallback."""

    def __init__(self, module: ModulePolicy, dynamics: DynamicsModel, masks: Tensor | None) -> None:
        self._graph, self._dynamics, self._masks = StepGraph(module), dynamics, masks
        self._output_names = self._graph.output_names()
        self._action_names = list(leaves(module.spaces.action, "action"))
        self._inputs: dict[str, Tensor] = {}

    def __call__(self, state: ReplayState) -> Tensor:
        rows, restarted = state.rows.flatten(), state.restarted.flatten()
        if not self._inputs:
            self._inputs = self._graph.examples(len(rows))
        inputs = self._inputs
        current = self._dynamics.states.columns(state.numbers, state.levels)
        current |= {"reward": state.previous_reward.flatten().float()}
        if "noise" in inputs:
            current["noise"] = torch.randn_like(inputs["noise"])
        if self._masks is not None:
            current["action_mask"] = self._masks[rows]
        for name, tensor in inputs.items():
            if name.startswith(STATE):
                inputs[name] = tensor.masked_fill(restarted.view(-1, *[1] * (tensor.ndim - 1)), 0)
            elif name in current:
                inputs[name] = current[name].to(tensor.dtype)
        outputs = dict(zip(self._output_names, self._graph(*inputs.values()), strict=True))
        for name, tensor in outputs.items():
            if name.startswith(NEXT_STATE):
                inputs[STATE + name.removeprefix(NEXT_STATE)] = tensor
        return self._dynamics.actions.pack({name: outputs[name] for name in self._action_names})


def behaviour_actor(dynamics: DynamicsModel) -> ReplayActor:
    """An actor that samples from the cloned behaviour policy."""
    return lambda state: dynamics.behaviour_actions(dynamics.states.vectors(state.numbers, state.levels).flatten(0, 1))


def start_at(dynamics: DynamicsModel, rows: Tensor) -> ReplayState:
    states = dynamics.states
    everywhere = torch.ones_like(rows).bool()
    return ReplayState(states.numbers[rows], states.levels[rows], rows, everywhere, rows * 0.0, ~everywhere)


def replay_step(
    dynamics: DynamicsModel, actor: ReplayActor, state: ReplayState, next_rows: Tensor, past_end: Tensor
) -> tuple[ReplayedStep, ReplayState]:
    """`next_rows` are the logged steps that come next. `past_end` of the logged episode, they supply only noise."""
    states, rows = dynamics.states, state.rows
    count = rows.shape[1]
    actions = actor(state).unflatten(0, rows.shape)
    inputs = torch.cat([states.vectors(state.numbers, state.levels), dynamics.actions.vectors(actions)], dim=2)
    # One forward pass predicts the replayed steps and then the logged ones.
    predicted = dynamics.predict(torch.cat([inputs, dynamics.inputs[rows]], dim=1))
    reward, logged_reward = predicted.reward.split(count, 1)
    change, logged_change = predicted.change.split(count, 1)
    has_next = dynamics.has_next[rows]
    controlled = dynamics.controlled_numbers

    numbers = torch.where(past_end[..., None], state.numbers + dynamics.changes[rows], states.numbers[next_rows])
    noise = (dynamics.changes[rows][..., controlled] - logged_change) * has_next[..., None]
    numbers[..., controlled] = state.numbers[..., controlled] + change + noise
    levels = torch.where(past_end[..., None], state.levels, states.levels[next_rows])
    for column, logits in zip(dynamics.level_columns, predicted.logits, strict=True):
        probabilities, logged_probabilities = logits.softmax(dim=2).split(count, 1)
        independent = (probabilities / torch.empty_like(probabilities).exponential_()).argmax(dim=2)
        coupled = counterfactual_draw(dynamics.next_levels(rows, column), logged_probabilities, probabilities)
        levels[..., column] = torch.where(has_next, coupled, independent)
    termination_logits = torch.stack([-predicted.termination_logit, predicted.termination_logit], dim=2)
    probabilities, logged_probabilities = termination_logits.sigmoid().split(count, 1)
    terminated = counterfactual_draw(dynamics.terminal[rows].long(), logged_probabilities, probabilities).bool()

    extra_reward = reward - logged_reward
    earned = torch.from_numpy(dynamics.episodes.rewards)[rows] + dynamics.reward_scale * extra_reward
    ended = state.ended | (terminated & dynamics.terminal.any())
    numbers = numbers.clamp(states.low, states.high)
    next_state = ReplayState(numbers, levels, next_rows, ~has_next & ~past_end, earned, ended)
    return ReplayedStep(state, actions, inputs, extra_reward, terminated), next_state
