"""One rollout as a GIF."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image

from offline_rl.errors import InputError
from offline_rl.evaluation.rollouts.callbacks import Callback, Context
from offline_rl.evaluation.rollouts.rollout_spec import RolloutSpec
from offline_rl.policy.policy import Policy

_MAX_FRAMES = 200
_WIDTH = 360


class _FrameRecorder(Callback):
    """Keeps every n-th frame, and doubles n whenever it has too many."""

    def __init__(self) -> None:
        self.frames: list[Image.Image] = []
        self.stride = 1
        self.fps = 30

    def on_episode_start(self, context: Context) -> None:
        self.fps = getattr(context.env, "metadata", {}).get("render_fps") or self.fps
        self.on_episode_step(context)

    def on_episode_step(self, context: Context) -> None:
        assert context.episode is not None
        if context.episode.steps % self.stride:
            return
        pixels = context.env.render()
        if not isinstance(pixels, np.ndarray) or pixels.ndim != 3:
            raise InputError("The environment's render() gives no image, so there can be no animation.")
        frame = Image.fromarray(pixels.astype(np.uint8))
        frame.thumbnail((_WIDTH, _WIDTH))
        self.frames.append(frame)
        if len(self.frames) > _MAX_FRAMES:
            self.frames = self.frames[::2]
            self.stride *= 2


def animation(policy: Policy, rollouts: RolloutSpec, steps: int | None = None) -> bytes:
    """A real-time GIF of an evaluation's first episode, or of that episode's first `steps`."""
    recorder = _FrameRecorder()
    env_args = {**rollouts.env_args, "render_mode": "rgb_array"}
    with replace(rollouts, env_args=env_args, max_steps=steps or rollouts.max_steps).runner([recorder]) as runner:
        next(runner.run(policy, 1, rollouts.seed))
    gif = io.BytesIO()
    milliseconds = max(20, round(1000 * recorder.stride / recorder.fps))
    recorder.frames[0].save(gif, "GIF", save_all=True, append_images=recorder.frames[1:], duration=milliseconds, loop=0)
    return gif.getvalue()
