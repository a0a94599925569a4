"""The training runs that the benchmark times."""

import random
from typing import NamedTuple

PENDULUM, CHEETAH, HUMANOID = "Pendulum-v1", "HalfCheetah-v5", "Humanoid-v5"


class Case(NamedTuple):
    task: str
    layers: tuple[int, ...] = (400, 300)
    batch: int = 256
    variant: str = ""  # See ``setups.arguments``.

    def __str__(self) -> str:
        text = f"{self.task.split('-')[0]}, {'x'.join(map(str, self.layers))}, batch {self.batch}"
        if self.variant == "strong":
            return f"{self.task.split('-')[0]}, the strong preset against SB3's defaults"
        return f"{text}, {self.variant}" if self.variant else text

    def steps_per_round(self) -> int:
        """An even number, the same for every library, that takes SB3 about a second."""
        if self.variant.endswith("envs"):
            return 128
        work = self.batch * sum(a * b for a, b in zip(self.layers, self.layers[1:], strict=False))
        return 16 if self.variant == "CnnPolicy" else 2 * min(max(1_200_000_000 // work, 1), 150)


DEFAULT = Case(CHEETAH)
TINY = Case(PENDULUM, (64, 64), 100)
EARLY = (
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
LATE = (Case(PENDULUM, (256, 256)), Case(CHEETAH, (64, 64)), DEFAULT, Case(HUMANOID, batch=64))
DENSE = (Case(CHEETAH, (1024, 512), 4096), Case(CHEETAH, variant="Tanh"))
USES = (
    *(Case(CHEETAH, variant=name) for name in ("8 envs", "64 envs", "VecNormalize", "n_steps=3", "Dict")),
    Case("BitFlipping", variant="HER"),
)
OPTIONS = tuple(Case(CHEETAH, variant=name) for name in ("normalize_observations", "lap", "pal"))
STRONG = tuple(Case(task, variant="strong") for task in (PENDULUM, CHEETAH, HUMANOID))
AUTOGRAD = (Case("Images", (256, 256), 64, "CnnPolicy"), Case(CHEETAH, variant="custom extractor"))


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
