"""``history`` and ``critic_only_keys``: what the networks see, in rollouts, in replay and in ``predict``."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X, MlpPolicy
from sb3_td3x.observations.parts import each, parts
from tests.support import At, Ledger, Spaces, as_log, logged, same_weights, small, vector, weights

IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
SPACES = {
    "vector": spaces.Box(-1, 1, (3,)),
    "float64": spaces.Box(-1, 1, (3,), np.float64),
    "matrix": spaces.Box(-1, 1, (2, 3)),
    "bits": spaces.MultiBinary(3),
    "discrete": spaces.Discrete(4),
    "image": IMAGE,
    "mixed": spaces.Dict(picture=IMAGE, gear=spaces.MultiDiscrete([2, 3]), speed=spaces.Box(-1, 1, (2,))),
}
SIMULATED = spaces.Dict(sensor=spaces.Box(-1, 1, (2,)), truth=spaces.Box(5, 9, (3,)))


def window_of(steps, length):
    """The window after some unbroken steps of a Ledger's episode, written out in full."""
    observations = [steps[0][0]] * length + [step[3] for step in steps]
    actions = [np.zeros(1)] * length + [step[1] for step in steps]
    return np.concatenate([*observations[-length:], *actions[len(actions) - length + 1 :]])


def windows(served, length):
    """By a step's first observation, the windows before and after it."""
    found, run = {}, []
    for step in served:
        run = [*run, step] if run and np.array_equal(run[-1][3], step[0]) else [step]
        before = window_of(run[:-1], length) if run[1:] else np.r_[np.tile(step[0], length), np.zeros(length - 1)]
        found[tuple(step[0])] = before, window_of(run, length)
    return found


def everything(model):
    buffer = model.replay_buffer
    return buffer.gather(np.arange(buffer.size() * buffer.n_envs), with_successors=True)


@given(
    length=st.integers(2, 7),
    n_envs=st.integers(1, 3),
    n_steps=st.integers(1, 3),
    compact=st.booleans(),
    pieces=st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=3),
)
def test_windows_stop_at_episode_starts_and_breaks(length, n_envs, n_steps, compact, pieces):
    envs = [Ledger(name, length=4 + name, terminates=name == 1) for name in range(n_envs)]
    model = small(vector(*envs), history=length, n_steps=n_steps, optimize_memory_usage=compact, learning_starts=999)
    for steps, resets in pieces:
        model.learn(steps, reset_num_timesteps=resets)
    expected = {start: pair for env in envs for start, pair in windows(env.served, length).items()}
    ends = {tuple(after[3 * length - 3 : 3 * length]): after for _, after in expected.values()}
    batch, newest = everything(model), slice(3 * length - 3, 3 * length)
    assert len(batch.rewards) == len(expected)
    successors = batch.next_observations if n_steps == 1 else batch.successors
    for before, following, last in zip(batch.observations, successors, batch.next_observations, strict=True):
        np.testing.assert_allclose([before, following], expected[tuple(before[newest])], atol=1e-6)
        np.testing.assert_allclose(last, ends[tuple(last[newest])], atol=1e-6)


def test_window_does_not_reach_round_the_ring():
    model = small(Ledger(length=99), history=4, buffer_size=6, learning_starts=999).learn(15)
    times = everything(model).observations[:, 2:12:3]
    assert sorted(times.tolist())[:4] == [[9, 9, 9, 9], [9, 9, 9, 10], [9, 9, 10, 11], [9, 10, 11, 12]]


def test_windows_of_a_log_stop_at_its_gaps():
    steps = logged(Ledger(), 12)
    del steps[7]
    model = small(Ledger(), history=3, policy_kwargs={"normalize_observations": True})
    model.add_transitions(*as_log(steps))
    expected = np.array([before for before, _ in windows(steps, 3).values()])
    np.testing.assert_allclose(everything(model).observations, expected, atol=1e-6)
    np.testing.assert_allclose(model.policy.normalizer.mean, expected.mean(axis=0), atol=1e-6)


def gymnasium_vector():
    return gym.vector.SyncVectorEnv([lambda name=name: Ledger(name, length=4 + name) for name in range(2)])


def frozen_normalize():
    env = VecNormalize(vector(Ledger()), training=False)
    env.obs_rms.mean, env.obs_rms.var = np.array([1.0, 2, 3]), np.array([4.0, 9, 16])
    return env


ENVS = {name: lambda space=space: Spaces(copy.deepcopy(space)) for name, space in SPACES.items()}
ENVS |= {"gymnasium": gymnasium_vector, "normalized": frozen_normalize}


@pytest.mark.parametrize("engine", ["auto", "autograd"])
@pytest.mark.parametrize("name", ENVS)
def test_rollouts_act_on_the_windows_that_are_replayed(name, engine):
    model = small(ENVS[name](), history=3, engine=engine, learning_starts=0, exploration_noise=0, learning_rate=0.0)
    model.learn(2).replay_buffer.reset()  # The warm-up is over.
    model.learn(24, At(9, lambda model: model.env.reset()))
    buffer = model.replay_buffer
    is_real = ~(buffer.dones.astype(bool) & np.roll(buffer.dones.astype(bool), 1, axis=0))[: buffer.size()]
    batch = buffer.gather(np.flatnonzero(is_real), model._vec_normalize_env)
    np.testing.assert_allclose(model.policy.act_on_windows(batch.observations), batch.actions, atol=1e-5)


@pytest.mark.parametrize("name", SPACES)
def test_predict_carries_the_window_in_its_state(name):
    env = ENVS[name]()
    model = small(env, "CnnPolicy" if name == "image" else None, history=3, learning_starts=0, exploration_noise=0)
    model.learn(4).replay_buffer.reset()
    model.gradient_steps, env.actions[:] = 0, []
    model.learn(10)
    for predictor in (model, model.policy):
        state = None
        for step, action in enumerate(env.actions):
            seen = each(lambda part, step=step: part[step, 0], model.replay_buffer.observations)
            seen = seen[0] if name == "discrete" else seen
            predicted, state = predictor.predict(seen, state, np.array([step == 7]))
            np.testing.assert_allclose(predicted, action, atol=1e-5)


def test_evaluate_policy_earns_what_a_plain_loop_does():
    model, env = small(history=4).learn(40), gym.make("Pendulum-v1", max_episode_steps=15)
    totals = []
    for episode in range(2):
        (observation, _), state = env.reset(seed=None if episode else 3), None
        totals.append(0)
        for _ in range(15):
            action, state = model.predict(observation, state)
            observation, reward, *_ = env.step(action)
            totals[-1] += reward
    wrapped = model._wrap_env(env)
    wrapped.seed(3)
    assert evaluate_policy(model, wrapped, 2, return_episode_rewards=True)[0] == pytest.approx(totals, abs=1e-4)


def test_engines_agree_and_replay_with_a_history():
    options = {"history": 3, "n_steps": 2, "policy_kwargs": {"normalize_observations": True, "critic_forecasts": True}}
    compiled, autograd = (small(engine=engine, **options).learn(40) for engine in ("compiled", "autograd"))
    assert compiled.engine_reason.endswith("is replayed")
    torch.testing.assert_close(weights(compiled.policy), weights(autograd.policy), rtol=0, atol=2e-4)


def test_resuming_and_copying_keep_the_window(tmp_path):
    model = small(history=3, policy_kwargs={"normalize_observations": True}).learn(25)
    model.save_checkpoint(tmp_path / "run")
    others = [TD3X.load_checkpoint(tmp_path / "run", "Pendulum-v1"), copy.deepcopy(model)]
    assert all(one.replay_buffer.sample(2).observations.shape == (2, 11) for one in others)
    model.learn(10, reset_num_timesteps=False)
    assert all(same_weights(model, one.learn(10, reset_num_timesteps=False)) for one in others)


def test_buffer_holds_each_step_once_and_serves_any_history(tmp_path):
    model = small(history=5).learn(20)
    assert model.replay_buffer.observations.shape == (400, 1, 3)
    model.save_replay_buffer(tmp_path / "buffer")
    for length, width in ((1, 3), (2, 7)):
        other = small(history=length)
        other.load_replay_buffer(tmp_path / "buffer")
        assert other.replay_buffer.sample(2).observations.shape == (2, width)


def test_loop_that_drops_the_state_is_warned():
    model = small(history=2)
    with pytest.warns(UserWarning, match="each predict.. without a state begins an episode"):
        for _ in range(20):
            model.predict(np.zeros(3))


MISUSES = {
    "Take it out of policy_kwargs": lambda: small(policy_kwargs={"history": 2}),
    "needs the default buffer": lambda: small(Ledger(as_dict=True), history=2, replay_buffer_class=HerReplayBuffer),
    "history must be a whole number": lambda: small(history=0),
    "the newest observation alone": lambda: small(history=2).predict(np.zeros(7)),
    "what the last predict.. returned": lambda: small(history=2).predict(np.zeros((2, 3)), (np.zeros((1, 5)),)),
    "Rename it": lambda: small(Spaces(spaces.Dict(past_actions=SPACES["vector"])), history=2),
    "some, but not all": lambda: small(Spaces(SIMULATED), policy_kwargs={"critic_only_keys": ["turth"]}),
    r"keys \(\[\]\)": lambda: small(policy_kwargs={"critic_only_keys": ["truth"]}),
    "cannot share": lambda: small(
        Spaces(SIMULATED), policy_kwargs={"critic_only_keys": ["truth"], "share_features_extractor": True}
    ),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(message):
    with pytest.raises(ValueError, match=message):
        MISUSES[message]()


@pytest.mark.parametrize("length", [1, 3])
def test_only_the_critics_see_their_keys(length, tmp_path):
    options = {"critic_only_keys": ["truth"], "normalize_observations": True}
    compiled, autograd = (
        small(Spaces(copy.deepcopy(SIMULATED)), history=length, engine=engine, policy_kwargs=options).learn(30)
        for engine in ("compiled", "autograd")
    )
    assert compiled.engine_reason.endswith("is replayed")
    torch.testing.assert_close(weights(compiled.policy), weights(autograd.policy), rtol=0, atol=2e-4)
    assert compiled.critic.qf0[0].in_features - compiled.actor.mu[0].in_features == 3 + 2
    assert compiled.actor.features_extractor.normalizer.scale.min() > 1

    compiled.save(tmp_path / "model")
    compiled.policy.save(tmp_path / "policy")
    seen = SIMULATED.sample()
    expected = compiled.predict(seen)[0]
    for one in (compiled, autograd, TD3X.load(tmp_path / "model"), MlpPolicy.load(tmp_path / "policy")):
        np.testing.assert_allclose(one.predict({"sensor": seen["sensor"]})[0], expected, atol=1e-3)

    batch = compiled.replay_buffer.sample(4)
    moved = parts(batch.observations) | {"truth": batch.observations["truth"] + 1}
    assert not torch.equal(*(compiled.critic.q1_forward(one, batch.actions) for one in (batch.observations, moved)))
