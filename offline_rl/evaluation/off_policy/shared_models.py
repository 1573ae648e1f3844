"""The models of a log that do not depend on the policy. Each is fitted once for all policies that read it alike."""

import math
from collections.abc import Mapping

import torch

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.behaviour_model import BehaviourModel
from offline_rl.evaluation.off_policy.fqe import FittedQ
from offline_rl.evaluation.off_policy.importance_sampling import EpisodeSteps
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.model_replay.checked_estimate import ReplayEvaluator
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_and_deadline import ProgressMonitor
from offline_rl.learning.supervised import seeded
from offline_rl.policy.module_policy import ModulePolicy


class SharedModels:
    """For one set of episodes. A fit that ran out of time is not kept: a later policy may have time for a full one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._behaviour: BehaviourModel | None = None
        self._replay: ReplayEvaluator | None = None
        self._one_step_q: dict[str, FittedQ] = {}

    def behaviour(self, outputs: PolicyOutputs, lengths: Array, monitor: ProgressMonitor) -> BehaviourModel:
        if self._behaviour is None or not self._behaviour.serves(outputs):
            with seeded(0):
                behaviour = BehaviourModel(outputs, lengths)
                behaviour.fit(monitor.stage("cloning the log"), self._device)
            self._behaviour = behaviour
        return self._behaviour

    def has_replay_for(self, module: ModulePolicy, log: LoggedEpisodes) -> bool:
        return self._replay is not None and self._replay.serves(module, log)

    def replay(
        self,
        module: ModulePolicy,
        log: LoggedEpisodes,
        episodes: EpisodeSteps,
        running: bool,
        outcomes: Mapping[str, Array],
        monitor: ProgressMonitor,
    ) -> ReplayEvaluator:
        if self._replay is not None and self._replay.serves(module, log):
            return self._replay
        replay = ReplayEvaluator(module, log, episodes, running, outcomes)
        replay.fit(monitor, self._device)
        self._replay = None if replay.was_cut_short else replay
        return replay

    def fit_q(self, fqe: FittedQ, title: str, updates: int | None, monitor: ProgressMonitor) -> None:
        """Makes `updates` updates however long they take, or by default the usual number within the monitor's time."""
        if title in self._one_step_q and fqe.take_fit_of(self._one_step_q[title]):
            return
        planned = updates or fqe.default_updates
        fqe.fit(planned, math.inf if updates else monitor.seconds_left(), monitor.stage(title), self._device)
        if fqe.is_one_step and fqe.updates == planned:
            self._one_step_q[title] = fqe
