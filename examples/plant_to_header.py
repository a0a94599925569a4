"""From a PI controller's log to a better controller in a C header, with a plot of the way. See docs/plants.md."""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from heater import LENGTH, SAMPLE, Heater, Pi, play

from sb3_td3x import TD3X, preset


class Learnt:
    def __init__(self):
        self.state = None

    def __call__(self, observation):
        valve, self.state = model.predict(observation, self.state)
        return valve


def error(log):
    return (log["temperature"] - log["set_point"]).abs()


def report(name, make_controller):
    trials[name] = play(make_controller, range(1000, 1020))
    print(f"{name}: {error(trials[name]).mean():.2f}")


trials = {}
play(Pi, range(60)).to_csv("heater.csv", index=False)
report("PI", Pi)

model = TD3X("MlpPolicy", Heater(), history=6, seed=int(sys.argv[1]) if sys.argv[1:] else 0, **preset("from_logs"))
model.add_log("heater.csv", ["temperature", "set_point"], ["valve"], lambda log: -error(log).shift(-1), episode="run")
model.learn_offline(8000)
report("Offline", Learnt)
model.learn(30_000)
report("Online", Learnt)
model.export("heater.h")

_, (course, response) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
errors = -pd.Series(model.env.envs[0].get_episode_rewards()) / LENGTH
hours, logged = (errors.index + 1) * LENGTH * SAMPLE / 3600, error(pd.read_csv("heater.csv")).mean()
course.axhline(logged, color="C0", label="The PI's log")
course.plot(hours, errors, ".", color="C2", alpha=0.4, label="A run while learning")
course.plot(hours, errors.rolling(20, center=True).mean(), color="C2", label="The mean of 20")
course.set(xlabel="Hours on the plant", ylabel="Mean error (°C)", ylim=0)
minutes = np.arange(LENGTH) * SAMPLE / 60
for name, trial in trials.items():
    response.plot(minutes, trial["temperature"][:LENGTH], label=name)
response.plot(minutes, trials["PI"]["set_point"][:LENGTH], "k:", label="Set-point")
response.set(xlabel="Minutes", ylabel="Temperature (°C)")
for axes in (course, response):
    axes.legend(frameon=False)
plt.savefig("heater.png", dpi=110)
