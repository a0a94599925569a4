"""A water heater, and the PI controller that runs it today. ``plant_to_header.py`` learns a better one from its log."""

from collections import deque

import gymnasium as gym
import numpy as np
import pandas as pd

SAMPLE, LENGTH = 5.0, 240  # Seconds, and the samples in an episode.


class Heater(gym.Env):
    """A valve (0 to 100%) heats a coil, which heats flowing water. A sensor 15 s downstream reads its temperature.

    The observation is that reading and the set-point, in degrees Celsius. Nothing measures the coil or the flow.
    """

    observation_space = gym.spaces.Box(0, 120, (2,), np.float32)
    action_space = gym.spaces.Box(0, 100, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.flow, self.set_point = 0, 1.0, self.np_random.uniform(40, 70)
        self.water = self.np_random.uniform(40, 70)
        self.coil, self.pipe = self.water - 15, deque([self.water] * 4, maxlen=4)
        return self.observe(), {}

    def step(self, action):
        self.coil += SAMPLE / 20 * (0.8 * float(action[0]) - self.coil)
        self.water += SAMPLE / 60 * (self.coil - self.flow * (self.water - 15))
        self.flow += 0.02 * (1 - self.flow) + self.np_random.normal(0, 0.01)
        self.pipe.append(self.water)
        self.steps += 1
        observation = self.observe()
        if self.steps % 80 == 0:
            observation[1] = self.set_point = self.np_random.uniform(40, 70)
        return observation, -abs(self.set_point - self.pipe[0]), False, self.steps == LENGTH, {}

    def observe(self):
        return np.float32([self.pipe[0] + self.np_random.normal(0, 0.05), self.set_point])


class Pi:
    """Tuned with care never to overshoot. Make a new one for each episode."""

    def __init__(self):
        self.valve, self.error = 50.0, 0.0

    def __call__(self, observation):
        error = observation[1] - observation[0]
        self.valve = np.clip(self.valve + 0.8 * (error - self.error) + 0.012 * SAMPLE * error, 0, 100)
        self.error = error
        return np.float32([self.valve])


def play(make_controller, seeds):
    """A row for each sample, as a historian would keep it."""
    plant, rows = Heater(), []
    for run in seeds:
        (observation, _), controller = plant.reset(seed=run), make_controller()
        for _ in range(LENGTH):
            valve = controller(observation)
            rows.append((run, *observation, *valve))
            observation, *_ = plant.step(valve)
    return pd.DataFrame(rows, columns=["run", "temperature", "set_point", "valve"])
