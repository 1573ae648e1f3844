"""Push-T, scored as its papers score it. It needs gym-pusht."""

import gymnasium as gym


class HighestReward(gym.Wrapper):
    """Pays what a step adds to the episode's highest reward so far, so that the return is that highest reward."""

    def __init__(self):
        super().__init__(gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state"))

    def reset(self, **arguments):
        self.highest = 0.0
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        gain = max(reward - self.highest, 0.0)
        self.highest += gain
        return observation, gain, *rest
