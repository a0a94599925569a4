import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from tests.support import At, Ledger, Spaces, assert_same_rows, returns, small, stored, vector, weights


class Doubled(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, 2 * rewards, dones, infos


class Log(VecEnvWrapper):
    """Writes down the transitions that pass through it."""

    def reset(self):
        self.last, self.served = self.venv.reset().copy(), []
        return self.last

    def step_async(self, actions):
        self.action = actions[0]
        self.venv.step_async(actions)

    def step_wait(self):
        observations, rewards, dones, infos = result = self.venv.step_wait()
        after = infos[0]["terminal_observation"] if dones[0] else observations[0]
        self.served.append((self.last[0], self.action, rewards[0], after.copy(), False))
        self.last = observations.copy()
        return result


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("wrap", [lambda env: env, VecMonitor])
def test_raw_values_are_stored_even_beyond_the_clip(wrap, as_dict):
    env = Ledger(as_dict=as_dict, dtype=np.float64)
    model = small(wrap(VecNormalize(wrap(vector(env)), clip_obs=0.1, clip_reward=0.1))).learn(23)
    assert_same_rows(stored(model), returns(env.served))
    batch = model.replay_buffer.sample(50, model._vec_normalize_env)
    assert batch.rewards.max() == pytest.approx(0.1)


def test_frame_stack_inside_the_normaliser_is_stored_raw():
    log = Log(VecFrameStack(vector(Ledger()), 2))
    model = small(VecNormalize(log, clip_obs=0.5)).learn(23)
    np.testing.assert_allclose(stored(model), returns(log.served), rtol=1e-6)


def test_frame_stack_outside_the_normaliser_stores_what_the_policy_saw_and_raw_rewards():
    env, twin = Ledger(), Log(VecFrameStack(VecNormalize(vector(Ledger()), norm_reward=False), 2))
    normalizer = VecNormalize(vector(env))
    model = small(VecFrameStack(normalizer, 2)).learn(23)
    twin.reset()
    for _, action, *_ in env.served:
        twin.step(action[None])
    np.testing.assert_allclose(stored(model), returns(twin.served), rtol=1e-6)
    batch = model.replay_buffer.gather(np.arange(23), model._vec_normalize_env)
    np.testing.assert_array_equal(batch.observations, model.replay_buffer.observations[:23, 0])
    np.testing.assert_array_equal(batch.rewards, normalizer.normalize_reward(model.replay_buffer.rewards[:23, 0]))
    assert model.get_vec_normalize_env() is normalizer


def test_unknown_wrapper_outside_the_normaliser_is_not_bypassed():
    log = Log(Doubled(VecNormalize(vector(Ledger()))))
    model = small(log).learn(23)
    np.testing.assert_allclose(stored(model), returns(log.served), rtol=1e-6)
    assert model._vec_normalize_env is None


def test_images_are_stored_transposed_beside_raw_vectors():
    space = spaces.Dict(image=spaces.Box(0, 255, (36, 36, 3), np.uint8), joints=spaces.Box(50, 60, (2,)))
    model = small(VecNormalize(vector(Spaces(space)), norm_obs_keys=["joints"], clip_obs=0.1)).learn(15)
    for observations in (model.replay_buffer.observations, model.replay_buffer.next_observations):
        assert observations["image"].shape[2:] == (3, 36, 36)
        assert observations["joints"][:15].min() >= 50


def test_reward_normalisation_works_with_channels_last_images():
    env = VecNormalize(vector(FakeImageEnv(screen_height=36, screen_width=36, discrete=False)), norm_obs=False)
    model = small(env, "CnnPolicy").learn(14)
    assert model._n_updates == 4
    assert model.replay_buffer.observations.dtype == np.uint8


def test_evaluation_env_is_still_synchronised():
    training, evaluation = VecNormalize(vector(Ledger())), VecNormalize(vector(Ledger()), training=False)
    small(training).learn(20, EvalCallback(evaluation, eval_freq=20, n_eval_episodes=1, warn=False, verbose=0))
    np.testing.assert_array_equal(evaluation.obs_rms.mean, training.obs_rms.mean)


def test_env_that_reuses_its_array_is_stored_truly():
    class Reusing(DummyVecEnv):
        def _obs_from_buf(self):
            return self.buf_obs[None]

    env = Ledger()
    assert_same_rows(stored(small(Reusing([lambda: env])).learn(14)), returns(env.served))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("timestep", [7, 200])
def test_evaluating_on_the_bare_training_env_stores_nothing_false(timestep, inside):
    env = gym.make("Pendulum-v1")
    model = small(env, gradient_steps=0)

    def evaluate(model):
        evaluate_policy(model, env, n_eval_episodes=1, warn=False)

    if inside:
        model.learn(timestep + 5, At(timestep, evaluate))
    else:
        evaluate(model.learn(timestep))
        model.learn(5, reset_num_timesteps=False)
    rows = np.array(stored(model))  # A step changes the speed by 1.05 at most, and the angle by a twentieth of it.
    turn = np.angle((rows[:, 5] + 1j * rows[:, 6]) / (rows[:, 0] + 1j * rows[:, 1]))
    np.testing.assert_allclose(turn, rows[:, 7] / 20, atol=1e-5)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
@pytest.mark.parametrize(("field", "time"), [("observation", 3), ("terminal observation", 5), ("reward", 3)])
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_non_finite_number_is_named_and_never_stored(field, time, value, normalize):
    class Faulty(Ledger):
        def look(self):
            seen = super().look()
            seen["observation"][1] += value if self.time == time and field != "reward" else 0
            return seen

        def reward(self):
            return value if self.time == time and field == "reward" else 0.0

    envs = [Ledger(0, as_dict=True, dtype=np.float64), Faulty(1, as_dict=True, dtype=np.float64)]
    model = small(VecNormalize(vector(*envs)) if normalize else vector(*envs), learning_starts=2)
    place = "" if field == "reward" else r" 'observation' at index \[1\]"
    with pytest.raises(ValueError, match=f"Env 1 returned .* as its {field}{place} at step {2 * time}"):
        model.learn(20)
    assert_same_rows(stored(model), [row for env in envs for row in returns(env.served[: time - 1])])
    assert weights(model.policy).isfinite().all()
    assert not normalize or np.isfinite(model.env.obs_rms["observation"].var + model.env.ret_rms.var).all()


def test_non_finite_first_observation_is_refused():
    env = Spaces(spaces.Box(0, 1, (100,)))
    env.reset = lambda **_: (np.full(100, np.nan, np.float32), {})
    with pytest.raises(ValueError, match=r"Env 0 returned nan as its observation at index \[0\] at step 0"):
        small(env).learn(5)


def test_callback_that_resets_a_frame_stack_does_not_spoil_the_step():
    env = Ledger()
    model = small(VecFrameStack(vector(env), 2)).learn(3, At(3, lambda model: model.env.reset()))
    assert model.replay_buffer.next_observations[2, 0].tolist() == [0, 1, 2, 0, 1, 3]


def test_env_with_an_old_style_generator_trains():
    class Old(Ledger):
        def reset(self, **_):
            self.np_random = np.random.RandomState(0)
            return super().reset()

    env = Old()
    assert_same_rows(stored(small(gym.wrappers.TimeLimit(env, 5)).learn(14)), returns(env.served))


def test_adapter_around_another_librarys_vector_env_trains():
    class Adapter(VecEnvWrapper):
        def __init__(self, venv):
            self.venv, self.num_envs, self.render_mode = venv, 1, None
            self.observation_space, self.action_space = venv.single_observation_space, venv.single_action_space

        def reset(self):
            return self.venv.reset()[0]

        def step(self, actions):
            observations, rewards, terminated, truncated, _ = self.venv.step(actions)
            return observations, rewards, terminated | truncated, [{}]

        step_wait = None

    env = Ledger(length=99)
    model = (
        small(Adapter(gym.vector.SyncVectorEnv([lambda: env])), seed=None).learn(7).learn(7, reset_num_timesteps=False)
    )
    assert env.episode == 1
    assert_same_rows(stored(model), returns(env.served))
