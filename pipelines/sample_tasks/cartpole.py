"""Variations on Gymnasium's CartPole."""

import gymnasium as gym

import offline_rl as orl


class HiddenVelocity(gym.ObservationWrapper):
    """Shows only the cart's position and the pole's angle. The whole state goes into `info`, for a teacher."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        full_space = self.env.observation_space
        self.observation_space = gym.spaces.Box(full_space.low[::2], full_space.high[::2])

    def observation(self, observation):
        return observation[::2]

    def reset(self, **arguments):
        observation, _ = super().reset(**arguments)
        return observation, {"state": self.unwrapped.state}

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"state": self.unwrapped.state}


class PoleLengths(orl.Callback):
    """Gives the episodes each of the pole's lengths in turn, and tags them with it."""

    def __init__(self, metres):
        self.metres = metres

    def on_episode_created(self, context):
        metres = self.metres[context.episode.index % len(self.metres)]
        physics = context.env.unwrapped
        physics.length = metres / 2
        physics.polemass_length = physics.masspole * physics.length
        context.episode.tags["pole length (m)"] = metres

    def on_episode_end(self, context):
        context.log("final distance from the centre", abs(context.env.unwrapped.state[0]))
