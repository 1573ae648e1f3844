"""What users write outside the package: an algorithm, pieces, an encoder, callbacks and a behaviour."""

import torch
from gymnasium.spaces import Box, flatdim
from torch import nn

import offline_rl as orl


class SmoothedCloning(orl.Algorithm):
    needs = frozenset()
    smoothing: float = 0.1

    def build(self, networks):
        return Smoothed(self.smoothing, networks)


class Smoothed(orl.Objective):
    def __init__(self, smoothing, networks):
        super().__init__()
        self.smoothing, self.policy = smoothing, networks.policy()

    def losses(self, batch, step):
        distribution = self.policy(batch["obs"], batch.get("action_mask"))
        drawn, _ = distribution.sample(step.normal(self.policy.layout.width))
        step.log("smoothing", torch.tensor(self.smoothing))
        return {
            "imitation": orl.Loss(-distribution.log_prob(batch["action"])),
            "spread": orl.Loss(self.smoothing * distribution.log_prob(drawn.detach())),
        }


class Explodes(orl.Algorithm):
    """Clones until update `at`, whose loss is NaN."""

    needs = frozenset()
    at: int

    def build(self, networks):
        return Exploding(self.at, networks)


class Exploding(orl.Objective):
    def __init__(self, at, networks):
        super().__init__()
        self.at, self.policy = at, networks.policy()

    def losses(self, batch, step):
        factor = torch.nan if step.update + 1 == self.at else 1
        return {"policy": orl.Loss(-factor * self.policy(batch["obs"]).log_prob(batch["action"]))}


class Difference(orl.InputPiece):
    """The change of the observation over `steps` steps."""

    def __init__(self, steps=1):
        super().__init__()
        self.steps = self.look_back = steps

    def build(self, setup):
        return Box(-torch.inf, torch.inf, setup.observation_space.shape)

    def forward(self, window):
        window["obs"] = window["obs"] - window.view("obs", -self.steps)


def stack_vectors(observation_space, action_space):
    return [orl.FrameStacking(2)] if isinstance(observation_space, Box) else []


class Projection(nn.Module):
    def __init__(self, space, size):
        super().__init__()
        self.linear = nn.Linear(flatdim(space), size)

    def forward(self, observations):
        return self.linear(observations).tanh()


class Dropping(nn.Dropout):
    def __init__(self, space):
        super().__init__(0.5)


class Events(orl.Callback):
    """Keeps each call, with what the episode looked like at that moment."""

    def __init__(self):
        self.calls = []

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda context: self.calls.append((name.removeprefix("on_"), context))
        return super().__getattribute__(name)

    def contexts(self, hook):
        return [context for name, context in self.calls if name == hook]


class Sweep(orl.Callback):
    """Gives each episode of a Countdown one of the lengths in turn."""

    def __init__(self, lengths):
        self.lengths = lengths

    def on_episode_created(self, context):
        length = self.lengths[context.episode.index % len(self.lengths)]
        context.env.unwrapped.length = context.episode.tags["length"] = length

    def on_episode_end(self, context):
        context.log("steps", context.episode.steps)


def lean_with_the_pole(observation):
    return int(observation[2] + observation[3] > 0)
