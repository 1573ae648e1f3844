"""One rollout as a GIF."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image

from offline_rl.errors import InputError
from offline_rl.evaluation.rollouts.callbacks import Callback, Context
from offline_rl.evaluation.rollouts.rollout_spec import RolloutSpec
from offline_rl.policy.policy import Policy

_MOST_FRAMES, _WIDTH = 200, 360


class _Camera(Callback):
    """Keeps every n-th frame, and doubles n whenever it has too many."""

    def __init__(self) -> None:
        self.frames: list[Image.Image] = []
        self.every, self.per_second = 1, 30

    def on_episode_start(self, context: Context) -> None:
        self.per_second = getattr(context.env, "metadata", {}).get("render_fps") or self.per_second
        self.on_episode_step(context)

    def on_episode_step(self, context: Context) -> None:
        assert context.episode is not None
        if context.episode.steps % self.every:
            return
        pixels = context.env.render()
        if not isinstance(pixels, np.ndarray) or pixels.ndim != 3:
            raise InputError("The environment's render() gives no image, so there can be no animation.")
        self.frames.append(frame := Image.fromarray(pixels.astype(np.uint8)))
        frame.thumbnail((_WIDTH, _WIDTH))
        if len(self.frames) > _MOST_FRAMES:
            self.frames, self.every = self.frames[::2], 2 * self.every


def animation(policy: Policy, rollouts: RolloutSpec, steps: int | None = None) -> bytes:
    """Of an evaluation's first episode, or of its first `steps`, in real time."""
    camera, arguments = _Camera(), {**rollouts.env_args, "render_mode": "rgb_array"}
    with replace(rollouts, env_args=arguments, max_steps=steps or rollouts.max_steps).runner([camera]) as runner:
        next(runner.run(policy, 1, rollouts.seed))
    gif, milliseconds = io.BytesIO(), max(20, round(1000 * camera.every / camera.per_second))
    camera.frames[0].save(gif, "GIF", save_all=True, append_images=camera.frames[1:], duration=milliseconds, loop=0)
    return gif.getvalue()
