"""Toy envs and checks that many tests share."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import strategies as st
from stable_baselines3 import TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_td3x import TD3X
from sb3_td3x.observations.parts import each, parts

ROOT = Path(__file__).parent.parent
NETWORKS = ("actor", "critic", "actor_target", "critic_target")

boxes = st.lists(st.integers(1, 9), min_size=1, max_size=2).map(lambda shape: spaces.Box(-5, 5, tuple(shape)))
observation_spaces = boxes | st.dictionaries(st.sampled_from("abc"), boxes, min_size=1).map(spaces.Dict)


class Ledger(gym.Env):
    """Shows (name, episode, step), so that no observation repeats, and writes down every step that it serves."""

    def __init__(self, name=0, length=5, terminates=False, as_dict=False, action_space=None, dtype=np.float32):
        box = spaces.Box(-np.inf, np.inf, (3,), dtype)
        keys = ("achieved_goal", "desired_goal", "observation")
        self.observation_space = spaces.Dict(dict.fromkeys(keys, box)) if as_dict else box
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.name, self.length, self.terminates, self.dtype = name, length, terminates, dtype
        self.episode = self.time = 0
        self.served = []

    def look(self):
        seen = np.array([self.name, self.episode, self.time], self.dtype)
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return {key: seen.copy() for key in self.observation_space} if is_dict else seen

    def reward(self):
        return self.time + self.episode / 8

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.look(), {}

    def step(self, action):
        before = self.look()
        self.time += 1
        ended = self.time >= self.length
        self.served.append((before, np.array(action), self.reward(), self.look(), ended and self.terminates))
        return self.look(), self.reward(), ended and self.terminates, ended and not self.terminates, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)


class Spaces(gym.Env):
    """Random observations from any space."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Box(-1, 1, (2,))
        self.observation_space.seed(0)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(action)
        return self.observation_space.sample(), 1.0, False, len(self.actions) % 7 == 0, {}


class At(BaseCallback):
    """Calls ``action(model)`` during the given timestep. Training stops if that returns False."""

    def __init__(self, timestep, action):
        super().__init__()
        self.timestep, self.action = timestep, action

    def _on_step(self):
        return self.num_timesteps != self.timestep or self.action(self.model) is not False


def vector(*envs):
    return DummyVecEnv([lambda env=env: env for env in envs])


def small(env="Pendulum-v1", policy=None, algo=TD3X, policy_kwargs=None, **settings):
    """A seeded model that takes milliseconds to train."""
    is_dict = isinstance(getattr(env, "observation_space", None), spaces.Dict)
    settings = {"buffer_size": 400, "learning_starts": 10, "batch_size": 8, "seed": 0, "device": "cpu"} | settings
    policy = policy or ("MultiInputPolicy" if is_dict else "MlpPolicy")
    return algo(policy, env, policy_kwargs={"net_arch": [12, 9]} | (policy_kwargs or {}), **settings)


def weights(module):
    return torch.cat([parameter.detach().reshape(-1) for parameter in module.parameters()])


def same_weights(first, second):
    return torch.equal(weights(first.policy), weights(second.policy))


def joined(observation):
    return np.concatenate(
        [np.ravel(part) for _, part in sorted(parts(observation).items(), key=lambda item: str(item[0]))]
    )


def as_row(*fields):
    return np.concatenate([joined(field) for field in fields]).astype(np.float64)


def stored(model):
    """Every transition as the buffer would hand it to an update: (obs, action, return, next obs, ended, discount)."""
    buffer = model.replay_buffer
    count = buffer.size() * buffer.n_envs
    batch = buffer.gather(np.arange(count))
    fields = (*batch[:2], batch.rewards, batch.next_observations, batch.terminated, np.resize(batch.discounts, count))
    return [as_row(*(each(lambda part, index=index: part[index], field) for field in fields)) for index in range(count)]


def returns(steps, gamma=0.99, n_steps=1):
    """The rows that ``stored`` should give for an unbroken run of served steps."""
    rows = []
    for start, (observation, action, *_) in enumerate(steps):
        total, count = 0.0, 0
        for before, _, reward, after, terminated in steps[start : start + n_steps]:
            if count and not np.array_equal(joined(before), joined(last)):  # noqa: F821
                break
            total, count, last, ended = total + gamma**count * reward, count + 1, after, terminated
        rows.append(as_row(observation, action, total, last, ended, gamma**count))
    return rows


def logged(env, count):
    """A Ledger's next steps, under random actions."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        if env.time % env.length == 0:
            env.reset()
        env.step(rng.uniform(-1, 1, 1).astype(np.float32))
    return env.served[-count:]


def as_log(steps):
    """Served steps, as the arguments of ``add_transitions``. Ledgers end their episodes after five steps by default."""
    columns = [each(lambda *rows: np.array(rows), *column) for column in zip(*steps, strict=True)]
    return [*columns, np.array([joined(step[3])[-1] == 5 and not step[4] for step in steps])]


def exported(path):
    """An exported file, as a function from NumPy observations to actions."""
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda observations: module(each(torch.from_numpy, observations)).numpy()
    onnxruntime = pytest.importorskip("onnxruntime")

    session = onnxruntime.InferenceSession(path)
    return lambda seen: session.run(None, seen if isinstance(seen, dict) else {"observation": seen})[0]


def assert_same_rows(found, expected):
    """Equal as sets. No two transitions of a Ledger start from the same observation."""
    found, expected = ({tuple(row[:3]): row for row in rows} for rows in (found, expected))
    assert found.keys() == expected.keys()
    for key, row in expected.items():
        np.testing.assert_allclose(found[key], row, rtol=1e-5, atol=1e-6)


def feed(model, size, seed=0):
    """Make the model's buffer hand out a fixed stream of random batches, whichever library the model is from."""
    rng = np.random.default_rng(seed)
    space = model.observation_space
    shapes = each(lambda part: part.shape, space.spaces if isinstance(space, spaces.Dict) else space)

    def normal(shape):
        return torch.from_numpy(rng.standard_normal((size, *shape), np.float32))

    def sample(batch_size, env=None):
        kind = DictReplayBufferSamples if isinstance(shapes, dict) else ReplayBufferSamples
        actions, dones = normal((model.replay_buffer.action_dim,)).tanh(), (normal((1,)) > 1).float()
        return kind(each(normal, shapes), actions, each(normal, shapes), dones, normal((1,)))

    model.replay_buffer.sample = sample


def twins(env, size=16, engine="auto", **settings):
    """TD3X and SB3's TD3 with the same weights and batches. Smoothing is off, since their generators differ."""
    settings = {"target_policy_noise": 0.0} | settings
    ours, theirs = small(env, engine=engine, **settings), small(env, algo=TD3, **settings)
    with torch.no_grad():  # Targets that differ from their networks show which of the two is used.
        for parameter in (*theirs.actor_target.parameters(), *theirs.critic_target.parameters()):
            parameter.mul_(0.8)
    ours.policy.load_state_dict(theirs.policy.state_dict())
    for model in (ours, theirs):
        model.set_logger(Logger(None, []))
        feed(model, size)
    return ours, theirs


def assert_train_alike(ours, theirs, updates, size=16):
    """After the same updates, each network is within 2% of the distance that SB3's moved."""
    before = {name: weights(getattr(theirs, name)) for name in NETWORKS}
    for model in (ours, theirs):
        model.train(updates, size)
    for name in NETWORKS:
        expected = weights(getattr(theirs, name))
        gap, moved = (weights(getattr(ours, name)) - expected).norm(), (expected - before[name]).norm()
        assert gap <= 0.02 * moved + 1e-7 * expected.norm(), name


def python(*arguments, env=None, cwd=ROOT, interpreter=sys.executable):
    """Run Python, require success, and give the finished process."""
    process = subprocess.run([interpreter, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process


def set_layer(network, weight, bias):
    """Set the first layer, which has one unit."""
    network[0].load_state_dict({"weight": torch.tensor([weight]), "bias": torch.tensor([bias])})


class Draws:
    """A generator whose normal draws are given."""

    def __init__(self, *values):
        self.values = values

    def standard_normal(self, shape, dtype):
        return np.array(self.values, dtype).reshape(shape)
