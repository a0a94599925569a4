"""Ledgers with the habits of real envs."""

import gymnasium as gym
import numpy as np

from sb3_td3x.observations.parts import parts
from tests.support import Ledger, returns


class OneArray(Ledger):
    """Hands out the same array each time, or the same dict of them, and writes over it."""

    shown = None

    def _show(self, observation, *rest):
        self.shown = observation if self.shown is None else self.shown
        for key, part in parts(observation).items():
            parts(self.shown)[key][:] = part
        return self.shown, *rest

    def reset(self, **options):
        return self._show(*super().reset(**options))

    def step(self, action):
        return self._show(*super().step(action))


class Faulty(Ledger):
    """At its third step, one field of the result is replaced."""

    FIELDS = ("observation", "reward", "terminated", "truncated", "info")

    def __init__(self, name=0, as_dict=False, **faults):
        super().__init__(name, as_dict=as_dict)
        self.faults = faults

    def step(self, action):
        result = dict(zip(self.FIELDS, super().step(action), strict=True))
        return tuple((result | self.faults if self.time == 3 else result).values())


class Reshaped(gym.RewardWrapper):
    def reward(self, reward):
        return np.array([reward])


def all_served(envs):
    return [row for env in envs for row in returns(env.served)]
