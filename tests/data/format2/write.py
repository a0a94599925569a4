"""Wrote this folder, with version 0.2.0 under Python 3.14. It is kept as a record, and must not be run again."""

from pathlib import Path

import numpy as np

from tests.data.format1.runs import STEPS, facts
from tests.data.format2.runs import RUNS
from tests.support import small

if __name__ == "__main__":
    for name, (make_env, settings) in RUNS.items():
        folder = Path(__file__).with_name(name)
        layers = {"policy_kwargs": {"net_arch": [6]} | settings.get("policy_kwargs", {})}
        model = small(make_env(), **{"buffer_size": 50, "learning_starts": 14} | settings | layers).learn(STEPS)
        model.save(folder / "model.zip")
        model.save_replay_buffer(folder / "buffer.pkl")
        model.save_checkpoint(folder / "checkpoint.zip")
        expected = facts(model)
        model.learn(6, reset_num_timesteps=False)
        np.savez_compressed(folder / "expected.npz", **expected, later=facts(model)["actions"])
