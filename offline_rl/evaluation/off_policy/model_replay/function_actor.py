"""Lets a user's function act in a replay."""

import numpy as np
from torch import Tensor

from offline_rl.evaluation.off_policy.functions.module import FunctionModule, Memory
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.model_replay.dynamics_model import DynamicsModel
from offline_rl.evaluation.off_policy.model_replay.simulation import ReplayState


class FunctionReplayActor:
    """The function is not called where a trajectory has ended, since it need not cope with what comes after."""

    def __init__(self, module: FunctionModule, dynamics: DynamicsModel, log: LoggedEpisodes, is_running_log: bool):
        self._module, self._dynamics, self._is_running_log = module, dynamics, is_running_log
        self._agents = np.repeat(log.trajectories["agent"].to_numpy(), log.lengths)
        self._infos = module.logged_infos(log.chosen)
        self._memories: dict[int, Memory] = {}
        self._rng = np.random.default_rng(0)

    def __call__(self, state: ReplayState) -> Tensor:
        actions = self._dynamics.actions.logged[state.rows.flatten()]
        live = (~state.ended.flatten() | self._is_running_log).nonzero()[:, 0]
        rows, restarted = state.rows.flatten()[live].tolist(), state.restarted.flatten()[live].tolist()
        self._memories |= {index: {} for index, is_new in zip(live.tolist(), restarted, strict=True) if is_new}
        rewards = state.previous_reward.flatten()[live].tolist()
        columns = self._dynamics.states.columns(state.numbers, state.levels)
        chosen = self._module.call(
            {name: column[live] for name, column in columns.items()},
            self._agents[rows].tolist(),
            [self._memories[index] for index in live.tolist()],
            [None if is_new else reward for reward, is_new in zip(rewards, restarted, strict=True)],
            None if self._infos is None else [self._infos[row] for row in rows],
            self._rng,
        )
        actions[live] = self._dynamics.actions.pack(chosen)
        return actions
