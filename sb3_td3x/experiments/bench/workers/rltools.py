"""Times RLtools' TD3, which compiles itself for each shape."""

import gymnasium as gym
import rltools

from .timing import WARM_UP, seconds


class RLtoolsWorker:
    def build(self, task: str, layers: list[int], batch: int, variant: str) -> None:
        options = {"HIDDEN_DIM": layers[0], "NUM_LAYERS": len(layers) + 1, "BATCH_SIZE": batch}
        self.state = rltools.TD3(
            lambda: gym.wrappers.RescaleAction(gym.make(task), -1.0, 1.0),  # type: ignore[arg-type]
            enable_evaluation=False,
            N_WARMUP_STEPS=WARM_UP,
            STEP_LIMIT=100_000,
            **{f"{network}_{name}": value for network in ("ACTOR", "CRITIC") for name, value in options.items()},
        ).State(0)
        self.learn(WARM_UP)

    def learn(self, steps: int) -> float:
        return seconds(self.state.step, steps)
