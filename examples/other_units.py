"""Trains the strong preset on Pendulum with its observations or rewards in other units, and prints each return."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_td3x import TD3X, preset


def pendulum(observations: float, rewards: float) -> gym.Env:
    env = Monitor(gym.make("Pendulum-v1"))  # Innermost, so that it reports the usual returns.
    env = gym.wrappers.TransformReward(env, lambda reward: float(reward) * rewards)
    return gym.wrappers.TransformObservation(
        env, lambda seen: seen * observations, gym.spaces.Box(-np.inf, np.inf, (3,))
    )


for factors in [(1, 1), (100, 1), (0.01, 1), (1, 100), (1, 0.01)]:
    model = TD3X("MlpPolicy", pendulum(*factors), seed=0, **preset("strong")).learn(20_000)
    env = pendulum(*factors)
    env.reset(seed=1000)
    mean, _ = evaluate_policy(model, env, n_eval_episodes=100)
    print(f"Observations x{factors[0]}, rewards x{factors[1]}: {mean:.1f}")
