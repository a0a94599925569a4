"""The training runs that the benchmark times."""

import random
from itertools import pairwise
from typing import NamedTuple

PENDULUM, CHEETAH, HUMANOID = "Pendulum-v1", "HalfCheetah-v5", "Humanoid-v5"


class Case(NamedTuple):
    task: str
    layers: tuple[int, ...] = (400, 300)
    batch: int = 256
    variant: str = ""  # See ``setups.arguments``.

    @property
    def name(self) -> str:
        shape = f"{'x'.join(map(str, self.layers))}, batch {self.batch}" if self.variant != "strong" else ""
        return ", ".join(filter(None, (self.task.split("-")[0], shape, self.variant)))

    def steps_per_round(self) -> int:
        """An even number, the same for every library, that takes SB3 about half a second."""
        if self.variant.endswith("envs"):
            return 64
        work = self.batch * sum(a * b for a, b in pairwise(self.layers))
        return 10 if self.variant == "CnnPolicy" else 2 * min(max(750_000_000 // work, 1), 80)


DEFAULT = Case(CHEETAH)
TINY = Case(PENDULUM, (64, 64), 100)
MLPS = (
    Case(PENDULUM, (64, 64), 64),
    Case(PENDULUM, (256, 256)),
    Case(PENDULUM, batch=128),
    Case(CHEETAH, (64, 64)),
    Case(CHEETAH, (256, 256), 512),
    DEFAULT,
    Case(CHEETAH, (256, 256, 256), 128),
    Case(HUMANOID, (256, 256)),
    Case(HUMANOID, batch=64),
)
STRONG = tuple(Case(task, variant="strong") for task in (PENDULUM, CHEETAH, HUMANOID))
REPLAYED, CALL_BY_CALL = (Case(CHEETAH, variant=f"Smooth, {way}") for way in ("replayed", "call by call"))
RULES = (REPLAYED, CALL_BY_CALL, *(TINY._replace(variant=case.variant) for case in (REPLAYED, CALL_BY_CALL)))
EXTRACTOR, CNN = Case(CHEETAH, variant="custom extractor"), Case("Images", (256, 256), 64, "CnnPolicy")
NETWORKS = (EXTRACTOR, CNN, Case(CHEETAH, variant="Tanh"), Case(CHEETAH, (1024, 512), 2048))
USES = (
    *(Case(CHEETAH, variant=name) for name in ("8 envs", "64 envs", "VecNormalize", "n_steps=3", "Dict")),
    Case("BitFlipping", variant="HER"),
    *(Case(CHEETAH, variant=name) for name in ("normalize_observations", "lap", "pal")),
)
SIZES = {"small": Case(PENDULUM, (32, 32), 32), "large": Case(HUMANOID, (512, 512))}


def random_cases(count: int) -> list[Case]:
    """Other shapes in each run, so that the speed cannot be tied to the listed ones."""
    return [
        Case(
            random.choice((PENDULUM, CHEETAH, HUMANOID)),
            tuple(random.randint(64, 400) for _ in range(random.randint(2, 3))),
            random.randint(64, 512),
        )
        for _ in range(count)
    ]
