"""The textbook example: swing a pendulum up and balance it."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_td3x import TD3X

TASK, EPISODE_STEPS, WINDOW = "Pendulum-v1", 200, 10


def plot_returns(returns: list[float], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title=f"TD3X on {TASK}", xlabel="Episode", ylabel="Return, with exploration noise")
    episodes = range(1, len(returns) + 1)
    axes.plot(episodes, returns, alpha=0.35, color="C0", label="Each episode")
    means = [np.mean(returns[max(0, episode - WINDOW) : episode]) for episode in episodes]
    axes.plot(episodes, means, color="C0", label=f"Mean of the last {WINDOW}")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def run(folder: Path, episodes: int, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    env = Monitor(gym.make(TASK))
    model = TD3X(
        "MlpPolicy",
        env,
        learning_rate=3e-4,
        buffer_size=10_000,
        learning_starts=1_000,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
    )
    print(f"Training on the {model.engine_name} engine. The first run also compiles its kernels.")
    start = time.perf_counter()
    model.learn(episodes * EPISODE_STEPS, progress_bar=True)
    print(f"Trained for {episodes} episodes in {time.perf_counter() - start:.0f} s.")

    test_env = Monitor(gym.make(TASK))
    test_env.reset(seed=seed + 1)
    mean, deviation = evaluate_policy(model, test_env, n_eval_episodes=20)
    print(f"Return over 20 new episodes: {mean:.0f} +/- {deviation:.0f}")
    model.save(folder / "model.zip")
    plot_returns(env.get_episode_rewards(), folder / "learning_curve.png")
    print(f"Wrote {folder / 'model.zip'} and {folder / 'learning_curve.png'}")
