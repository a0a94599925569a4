import sys

import pytest

from tests.support import Ledger, assert_same_rows, returns, small, stored, vector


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
