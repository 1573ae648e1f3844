"""A function's actions at each logged step."""

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.action_pieces import UnsquashActions
from offline_rl.connectors.batch import Batch
from offline_rl.connectors.window import Window
from offline_rl.episodes.spaces import from_leaves, leaves
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.functions.module import FunctionModule, Memory
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.policy_outputs import SAMPLES, PolicyOutputs, outside_logged_range
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick

_CHUNK_ROWS = 1024


class FunctionOutputs(PolicyOutputs):
    """A function gives no probabilities, so the share of its draws that equal the logged action stands in for one.

    That share is unbiased, and so are the importance weights that are made of it. Continuous actions have none.
    """

    def __init__(self, module: FunctionModule, log: LoggedEpisodes, tick: Tick) -> None:
        super().__init__(module, log, lambda share: tick(0))
        self._function, self._log, self._raw = module, log, log.raw_steps()
        self._infos = module.logged_infos(log.chosen)
        steps = int(log.lengths.sum())
        draws = [self._draw(0, steps, tick)]
        probe_rows = min(steps, _CHUNK_ROWS)
        self.deployed_is_stochastic = not self._draw(1, probe_rows, lambda share: None).equal(draws[0][:probe_rows])
        self.weighted_is_stochastic = self.deployed_is_stochastic or self.layout.dimensions > 0
        # A function may remember its own actions, and then only one draw can be followed through an episode.
        if self.deployed_is_stochastic and not self.layout.dimensions and "state" not in module.actor.parameters:
            draws += [self._draw(seed, steps, tick) for seed in range(1, SAMPLES)]
        self._in_log_units = draws[0]
        actions = torch.stack([self._to_network(draw) for draw in draws], dim=1)
        self._check_masks(actions)
        self.steps |= {"greedy": actions[:, 0], "deployed": actions, "weighted": actions}
        if not self.layout.dimensions:
            matches = (actions == self.steps["logged"][:, None]).reshape(steps, len(draws), -1).all(dim=2)
            self.steps["weighted_log_probability"] = matches.double().mean(dim=1).log()

    def _policy_outputs(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        return {}

    def _draw(self, seed: int, steps: int, tick: Tick) -> Tensor:
        """The packed actions, in the log's units, of one pass through the first `steps` steps."""
        lengths, rng = self._log.lengths, np.random.default_rng([seed, 1])
        trajectory_of = np.repeat(np.arange(len(lengths)), lengths).tolist()
        agents = self._log.trajectories["agent"].to_pylist()
        memories: list[Memory] = [{} for _ in lengths]
        rewards = self.steps["reward"].roll(1).tolist() if "reward" in self.steps else [None] * len(trajectory_of)
        for first_row in np.cumsum(lengths) - lengths:
            rewards[first_row] = None
        chunks = []
        for start in range(0, steps, _CHUNK_ROWS):
            rows = slice(start, min(start + _CHUNK_ROWS, steps))
            actions = self._function.call(
                {name: column[rows] for name, column in self._raw.items()},
                [agents[trajectory] for trajectory in trajectory_of[rows]],
                [memories[trajectory] for trajectory in trajectory_of[rows]],
                rewards[rows],
                None if self._infos is None else self._infos[rows],
                rng,
            )
            chunks.append(self._packed(actions))
            tick(rows.stop / steps)
        return torch.cat(chunks)

    def _packed(self, columns: dict[str, Tensor]) -> Tensor:
        space = self._function.spaces.action
        actions = {name: columns[name][:, None] for name in leaves(space, "action")}
        return ActionLayout(space).pack(from_leaves(space, actions, "action"))[:, 0]

    def _to_network(self, actions: Tensor) -> Tensor:
        """Nothing is clipped: a number beyond the log's range must be doubted, and not judged as another one."""
        window = Window({"mask": torch.ones(len(actions), 1), "action": self.layout.unpack(actions[:, None])})
        for piece in self._function.connectors.module_to_env:
            if isinstance(piece, UnsquashActions):
                piece.inverse(window)
        return self.layout.pack(window["action"])[:, 0]

    def _check_masks(self, actions: Tensor) -> None:
        if "action_mask" not in self.steps:
            return
        offsets = torch.tensor([0, *self.layout.choices[:-1]]).cumsum(dim=0)
        allowed = self.steps["action_mask"].gather(1, (self.layout.split(actions)[0] + offsets).flatten(1))
        if forbidden := int((~allowed).any(dim=1).sum()):
            raise InputError(
                f"At {forbidden:,} logged steps the policy function returned an action that the mask forbids. "
                "Give it an `info` parameter, and read info['action_mask']."
            )

    def _outside_range(self) -> Tensor:
        # The network's units hide any change to a number that the log held constant.
        return outside_logged_range(self.layout, self._in_log_units, self._packed(self._raw))
