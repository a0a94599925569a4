"""Runs the file from logs_to_onnx.py. This needs neither torch nor TD3X."""

import gymnasium as gym
import onnxruntime

session = onnxruntime.InferenceSession("pendulum.onnx")
env, seeds, total = gym.make("Pendulum-v1"), range(1000, 1030), 0.0
for seed in seeds:
    (observation, _), ended = env.reset(seed=seed), False
    while not ended:
        (actions,) = session.run(["action"], {"observation": observation[None]})
        observation, reward, terminated, truncated, _ = env.step(actions[0])
        total, ended = total + reward, terminated or truncated
print(f"Exported: {total / len(seeds):.0f}")
