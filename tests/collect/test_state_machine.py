"""Whatever happens to a run, the buffer hands out just the transitions that the envs served, and the engines agree."""

import contextlib
import copy
import io
import tempfile
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_td3x import TD3X
from sb3_td3x.collect.position import Position
from sb3_td3x.collect.source import EnvByEnv
from sb3_td3x.collect.stream import Stream
from sb3_td3x.collect.usage import Usage
from sb3_td3x.engines.watch import Watch
from sb3_td3x.observations.window import Window
from tests.collect.envs import OneArray
from tests.support import At, Ledger, assert_same_rows, joined, returns, small, stored, vector, weights

GAMMA = 0.9
steps, when = st.integers(1, 9), st.none() | st.integers(1, 6)


def interrupt(_model):
    raise KeyboardInterrupt


def transitions(model):
    """What is stored, without the windows of a history."""
    buffer = model.replay_buffer
    with patch.object(buffer, "window", None):
        return stored(model)


def flat(windows):
    return np.hstack([windows["observation"], windows["past_actions"]]) if isinstance(windows, dict) else windows


def window(observation, earlier, length):
    """The window that ends on an observation, given the unbroken steps that led to it."""
    earlier = earlier[max(len(earlier) - length + 1, 0) :]
    seen, padding = [*(joined(step[0])[:3] for step in earlier), observation], length - 1 - len(earlier)
    return np.concatenate([*seen[:1] * padding, *seen, np.zeros(padding), *(step[1] for step in earlier)])


class Run:
    """One model, and the truth about the envs that it has met."""

    def __init__(self, engine, n_envs, reuses_array, kind, **options):
        self.env_class, self.kind = OneArray if reuses_array else Ledger, kind
        self.met = []
        self.cut = False  # Whether regrouping has cut episodes, which shortens their returns.
        self.has_lost_steps = False  # Whether the buffer has dropped or parted steps, which shortens windows.
        # A large epsilon keeps Adam from magnifying the engines' rounding.
        options |= {"learning_starts": 2, "gamma": GAMMA, "policy_kwargs": {"optimizer_kwargs": {"eps": 0.01}}}
        self.model = small(self.new_envs(n_envs), engine=engine, **options)

    def new_envs(self, count):
        self.envs = [self.env_class(len(self.met) + index, **self.kind) for index in range(count)]
        self.met += self.envs
        return vector(*self.envs)

    def do(self, action, after):
        """At once, or from a callback after that many more steps."""
        if after is None:
            action(self.model)
        else:
            callback = At(self.model.num_timesteps + after * len(self.envs), action)
            self.model.learn((after + 2) * len(self.envs), callback, reset_num_timesteps=False)

    @contextlib.contextmanager
    def unrecorded(self):
        lengths = [len(env.served) for env in self.envs]
        yield
        for env, length in zip(self.envs, lengths, strict=True):
            del env.served[length:]

    def reload(self, n_envs, lean, checkpoint):
        before, self.cut = transitions(self.model), self.cut or n_envs != len(self.envs)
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
        assert {tuple(row[:3]) for row in transitions(self.model)} == {tuple(row[:3]) for row in before}

    def assert_buffer_is_true(self):
        found, places = transitions(self.model), {}
        for env in self.met:
            places |= {tuple(joined(step[0])[:3]): env.served[place:] for place, step in enumerate(env.served)}
        for row in found:
            assert tuple(row[:3]) in places
            length = round(np.log(row[-1]) / np.log(GAMMA)) if self.cut else self.model.n_steps
            assert_same_rows([row], returns(places[tuple(row[:3])][:length], GAMMA, length)[:1])
        starts = {tuple(row[:3]) for row in found}
        if not self.model.replay_buffer.full:
            assert len(starts) == len(places) or (self.cut and self.model.buffer_size < 600)
        assert all(tuple(joined(env.served[-1][0])[:3]) in starts for env in self.envs if env.served)

    def assert_windows_are_true(self):
        model, buffer, leading_to = self.model, self.model.replay_buffer, {}
        for step in (step for env in self.met for step in env.served):
            leading_to[tuple(joined(step[3])[:3])] = [*leading_to.get(tuple(joined(step[0])[:3]), []), step]

        def check(windows, may_be_short):
            for found in flat(windows):
                newest = found[3 * model.history - 3 : 3 * model.history]
                earlier = leading_to.get(tuple(newest), [])
                starts = range(len(earlier) + 1 if may_be_short else 1)
                assert any(np.allclose(found, window(newest, earlier[at:], model.history), atol=1e-6) for at in starts)

        if buffer.size():
            batch = buffer.gather(np.arange(buffer.size() * buffer.n_envs))
            self.has_lost_steps = self.has_lost_steps or buffer.full or self.cut
            check(batch.observations, self.has_lost_steps)
            check(batch.next_observations, self.has_lost_steps)
        if model._last_obs is not None:
            check(model._state.collector.inputs(), may_be_short=False)


USES_OF_THE_ENV = {
    "reset all": lambda model, env: model.env.reset(),
    "reset by name": lambda model, env: model.env.env_method("reset", indices=model.n_envs - 1),
    "reset the bare env": lambda model, env: env.reset(),
    "step the bare env": lambda model, env: env.step(np.zeros(1, np.float32)),
    "evaluate": lambda model, env: evaluate_policy(model, model.env, 1, warn=False),
    "evaluate on the bare env": lambda model, env: evaluate_policy(model, gym.Wrapper(env), 1, warn=False),
}


def change_activations(model, _layer):
    for network in (one for one in model.policy.modules() if type(one) is torch.nn.Sequential):
        network[1] = torch.nn.Tanh() if type(network[1]) is torch.nn.ReLU else torch.nn.ReLU()


EDITS = {
    "other activations": change_activations,
    "in place": lambda model, layer: layer.weight.mul_(0.5),
    "new memory": lambda model, layer: setattr(layer.weight, "data", layer.weight * 0.5),
    "load": lambda model, layer: layer.load_state_dict({name: -value for name, value in layer.state_dict().items()}),
    "share": lambda model, layer: model.policy.share_memory(),
    "forget the moments": lambda model, layer: model.critic.optimizer.state.clear(),
    "set parameters": lambda model, layer: model.set_parameters(copy.deepcopy(model.get_parameters())),
}


class BothEngines(RuleBasedStateMachine):
    @initialize(
        n_envs=st.integers(1, 3),
        n_steps=st.integers(1, 4),
        history=st.sampled_from([1, 3]),
        buffer_size=st.sampled_from([600, 24, 6]),
        optimize_memory_usage=st.booleans(),
        reuses_array=st.booleans(),
        kind=st.fixed_dictionaries(
            {"length": st.integers(1, 7), "terminates": st.booleans(), "as_dict": st.booleans()}
        ),
    )
    def build(self, **options):
        self.runs = [Run(engine, **options) for engine in ("compiled", "autograd")]

    @rule(count=steps, reset=st.booleans())
    def learn(self, count, reset):
        for run in self.runs:
            run.model.learn(count, reset_num_timesteps=reset)

    @rule(after=steps)
    def stop_by_callback(self, after):
        for run in self.runs:
            run.do(lambda _: False, after)

    @rule(after=steps)
    def interrupt_a_callback(self, after):
        for run in self.runs:
            with pytest.raises(KeyboardInterrupt):
                run.do(interrupt, after)

    @rule()
    def interrupt_the_env(self):
        for run in self.runs:
            last = run.envs[-1]
            last.reward = lambda: interrupt(None)  # It has moved by the time that it asks for this.
            with run.unrecorded(), pytest.raises(KeyboardInterrupt):
                run.model.learn(5, reset_num_timesteps=False)
            del last.reward

    @rule(use=st.sampled_from(list(USES_OF_THE_ENV)), after=when)
    def use_the_training_env(self, use, after):
        for run in self.runs:

            def action(model, run=run):
                with run.unrecorded():
                    USES_OF_THE_ENV[use](model, run.envs[0])

            run.do(action, after)

    @rule(edit=st.sampled_from(list(EDITS)), network=st.sampled_from(["actor", "critic", "critic_target"]), after=when)
    def edit_or_share_weights(self, edit, network, after):
        @torch.no_grad()
        def action(model):
            EDITS[edit](model, next(one for one in getattr(model, network).modules() if type(one) is torch.nn.Linear))

        for run in self.runs:  # The engine is in use before the edit, and after it.
            run.model.learn(4, reset_num_timesteps=False)
            run.do(action, after)
            run.model.learn(2, reset_num_timesteps=False)

    @rule(force_reset=st.booleans(), after=when)
    def swap_the_env(self, force_reset, after):
        for run in self.runs:
            run.do(lambda model, run=run: model.set_env(run.new_envs(len(run.envs)), force_reset), after)

    @rule(n_envs=st.integers(1, 3), lean=st.booleans(), checkpoint=st.booleans())
    def reload(self, **options):
        for run in self.runs:
            run.reload(**options)

    @rule()
    def carry_on_with_a_copy(self):
        for run in self.runs:
            run.model = copy.deepcopy(run.model)
            run.met[-len(run.envs) :] = run.envs = run.model.env.envs

    @invariant()
    def buffers_hold_what_was_served(self):
        for run in self.runs:
            run.assert_buffer_is_true()
            if run.model.history > 1:
                run.assert_windows_are_true()

    @invariant()
    def engines_agree(self):
        compiled, autograd = (run.model for run in self.runs)
        assert compiled._n_updates == autograd._n_updates
        torch.testing.assert_close(weights(compiled.policy), weights(autograd.policy), rtol=0, atol=1e-5)


SEARCH = settings(max_examples=40, stateful_step_count=12, phases=[Phase.generate], report_multiple_bugs=False)
TestBothEngines = BothEngines.TestCase
TestBothEngines.settings = SEARCH


def compare_only_the_number_of_envs(position, stream, _may_replay):
    return None if len(position.episodes) == stream.base.num_envs else "the number differs"


GUARDS = {
    "noticing a callback's use of the env": (Stream, "was_used_elsewhere", lambda _: False),
    "counting steps and resets": (Usage, "total", lambda _: 0),
    "checking where a call left the env": (Position, "reach", compare_only_the_number_of_envs),
    "copying an observation before the reset": (EnvByEnv, "_final", lambda _, observation, index: observation),
    "forgetting the history at a break": (Window, "blank", lambda window, rows: np.ones((rows, window.state_size))),
    "noticing edited weights": (Watch, "unchanged", lambda _: True),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_machine_fails_without(guard, monkeypatch):
    monkeypatch.setattr(*GUARDS[guard])
    with pytest.raises(AssertionError):
        run_state_machine_as_test(BothEngines, settings=settings(SEARCH, max_examples=300))
