"""From the logs of a hand-written controller to an ONNX file, on Pendulum."""

import gymnasium as gym
import numpy as np

from sb3_td3x import TD3X

env, rng = gym.make("Pendulum-v1"), np.random.default_rng(0)


def noisy_controller(observation):
    """Pumps energy in, too gently, until the pendulum is near the top, and then holds it there."""
    cosine, sine, speed = observation
    energy = speed**2 / 2 + 15 * (cosine - 1)
    torque = -10 * np.arctan2(sine, cosine) - 2 * speed if cosine > 0.85 else -0.01 * energy * speed
    return np.clip([torque + rng.normal(0, 1)], -2, 2)


def play(controller, seeds):
    """The steps of some episodes, as the columns that add_transitions takes."""
    steps = []
    for seed in seeds:
        (observation, _), ended = env.reset(seed=seed), False
        while not ended:
            action = controller(observation)
            next_observation, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, next_observation, terminated, truncated))
            observation, ended = next_observation, terminated or truncated
    return [np.array(column) for column in zip(*steps, strict=True)]


def report(name, controller, seeds=range(1000, 1030)):
    rewards = play(controller, seeds)[2]
    print(f"{name}: {rewards.sum() / len(seeds):.0f}")


report("Hand-written", noisy_controller)

network = {"net_arch": [64, 64], "normalize_observations": True}
model = TD3X("MlpPolicy", "Pendulum-v1", gamma=0.98, n_steps=3, policy_kwargs=network, seed=0)
model.add_transitions(*play(noisy_controller, range(100)))
model.learn_offline(5000)
report("Offline", lambda observation: model.predict(observation)[0])

model.learn(6000)
report("Online", lambda observation: model.predict(observation)[0])

model.export("pendulum.onnx")
