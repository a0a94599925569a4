"""Whatever happens to a run, the buffer hands out just the transitions that the envs served."""

import contextlib
import copy
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_td3x import TD3X
from tests.support import At, Ledger, assert_same_rows, returns, small, stored, vector

steps = st.integers(1, 9)


def interrupt(_model):
    raise KeyboardInterrupt


class Run(RuleBasedStateMachine):
    @initialize(
        n_envs=st.integers(1, 3),
        n_steps=st.integers(1, 4),
        size=st.sampled_from([6, 24, 600]),
        lean=st.booleans(),
        kind=st.fixed_dictionaries(
            {"length": st.integers(1, 7), "terminates": st.booleans(), "as_dict": st.booleans()}
        ),
    )
    def build(self, n_envs, n_steps, size, lean, kind):
        self.kind, self.names, self.size = kind, iter(range(1000)), size
        self.history = []  # For each env that ever served the model, its steps.
        self.cut = False  # Whether regrouping has cut episodes, which shortens their returns.
        env = self.new_envs(n_envs)
        self.model = small(env, n_steps=n_steps, buffer_size=size, optimize_memory_usage=lean, gamma=0.9)

    def new_envs(self, count):
        self.envs = [Ledger(next(self.names), **self.kind) for _ in range(count)]
        self.history += [env.served for env in self.envs]
        return vector(*self.envs)

    @rule(count=steps, reset=st.booleans())
    def learn(self, count, reset):
        self.model.learn(count, reset_num_timesteps=reset)

    def learn_until(self, count, action):
        timestep = self.model.num_timesteps + count * len(self.envs)
        self.model.learn((count + 2) * len(self.envs), At(timestep, action), reset_num_timesteps=False)

    @rule(count=steps)
    def stop_by_callback(self, count):
        self.learn_until(count, lambda _: False)

    @rule(count=steps)
    def interrupt_a_callback(self, count):
        with pytest.raises(KeyboardInterrupt):
            self.learn_until(count, interrupt)

    @contextlib.contextmanager
    def unrecorded(self):
        lengths = [len(env.served) for env in self.envs]
        yield
        for env, length in zip(self.envs, lengths, strict=True):
            del env.served[length:]

    def evaluate(self, model):
        with self.unrecorded():
            evaluate_policy(model, model.get_env(), n_eval_episodes=1, warn=False)

    @rule(count=steps, inside=st.booleans())
    def evaluate_on_the_training_env(self, count, inside):
        self.learn_until(count, self.evaluate) if inside else self.evaluate(self.model)

    @rule()
    def interrupt_the_env(self):
        last = self.envs[-1]
        last.step = lambda action: interrupt(Ledger.step(last, action))
        with self.unrecorded(), pytest.raises(KeyboardInterrupt):
            self.model.learn(5, reset_num_timesteps=False)
        del last.step

    @rule(force_reset=st.booleans())
    def set_env(self, force_reset):
        self.model.set_env(self.new_envs(len(self.envs)), force_reset)

    @rule(n_envs=st.integers(1, 3), lean=st.booleans(), checkpoint=st.booleans())
    def reload(self, n_envs, lean, checkpoint):
        before, self.cut = stored(self.model), self.cut or n_envs != len(self.envs)
        options = {"env": self.new_envs(n_envs), "optimize_memory_usage": lean}
        if checkpoint:
            with tempfile.TemporaryDirectory() as folder:
                self.model.save_checkpoint(Path(folder, "run"))
                self.model = TD3X.load_checkpoint(Path(folder, "run"), **options)
        else:
            model, buffer = io.BytesIO(), io.BytesIO()
            self.model.save(model)
            self.model.save_replay_buffer(buffer)
            self.model = TD3X.load(model, **options)
            self.model.load_replay_buffer(io.BytesIO(buffer.getvalue()))
        assert {tuple(row[:3]) for row in stored(self.model)} == {tuple(row[:3]) for row in before}

    @rule()
    def carry_on_with_a_copy(self):
        self.model = copy.deepcopy(self.model)
        twins = self.model.env.envs
        self.history = [served for served in self.history if all(served is not env.served for env in self.envs)]
        self.envs = twins
        self.history += [env.served for env in twins]

    @invariant()
    def buffer_holds_what_was_served(self):
        n_steps, found = self.model.n_steps, stored(self.model)
        for row in found:
            length = round(np.log(row[-1]) / np.log(0.9)) if self.cut else n_steps
            served = next(served for served in self.history if served and returns(served[:1])[0][0] == row[0])
            assert_same_rows([row], [true for true in returns(served, 0.9, length) if (true[:3] == row[:3]).all()])
        starts = {tuple(row[:3]) for row in found}
        if not self.model.replay_buffer.full:
            assert len(starts) == sum(map(len, self.history)) or (self.cut and self.size < 600)
        assert all(tuple(returns(env.served[-1:])[0][:3]) in starts for env in self.envs if env.served)


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=60, stateful_step_count=12)


@pytest.mark.parametrize("lean", [False, True])
def test_ctrl_c_on_any_line_loses_that_step_at_most(lean):
    def learn_with_interrupt(model, at_line):
        lines = 0

        def trace(frame, event, _):
            nonlocal lines
            lines += event == "line"
            if lines == at_line:
                raise KeyboardInterrupt
            return trace if "sb3_td3x" in frame.f_code.co_filename or "vec_env" in frame.f_code.co_filename else None

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            model.learn(1, reset_num_timesteps=False)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(earlier)
        return False

    # Training is left out, as it stores nothing. The ring is full, and every other traced step ends an episode.
    env = Ledger(length=4)
    model = small(vector(env), n_steps=3, buffer_size=8, gradient_steps=0, optimize_memory_usage=lean).learn(8)
    for line in range(2, 5000):
        model.learn(2 + line % 2)
        served = len(env.served)
        interrupted = learn_with_interrupt(model, line // 2)
        if env.served[served:] and not any((row[:3] == env.served[-1][0]).all() for row in stored(model)):
            assert interrupted
            del env.served[-1]
        assert_same_rows(stored(model), returns(env.served[-8:], n_steps=3))
        model.learn(2, reset_num_timesteps=False)
        assert_same_rows(stored(model), returns(env.served[-8:], n_steps=3))
        if not interrupted:
            break
    assert 400 < line < 4999
