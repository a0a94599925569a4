"""The benchmark's sections. Each yields rows of measurements."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from sb3_td3x.experiments.bench import cases
from sb3_td3x.experiments.bench.arena import Arena, Contestant, ask_all
from sb3_td3x.experiments.bench.cases import Case
from sb3_td3x.experiments.bench.worker import ALGORITHMS, seconds

Row = dict[str, Any]  # "name", "unit", "samples" by library, and perhaps "target" and "shares".
PAIR, TRIO = ("TD3X", "SB3"), ("TD3X", "SB3", "SBX")
LATE_STEPS = 50_000


def _field(arena: Arena, libraries: Sequence[str], cores: Sequence[int]) -> list[Contestant]:
    """TD3X on each number of cores, and the peers on fewer as well, since they may be faster there."""
    counts = {library: cores if library == "TD3X" else range(1, max(cores) + 1) for library in libraries}
    return [arena.contestant(library, count) for library in libraries for count in counts[library]]


def _best(samples: dict[Contestant, list[float]], cores: int) -> dict[str, list[float]]:
    """By library: TD3X as it runs by default on that many cores, and each peer at its fastest."""
    best: dict[str, list[float]] = {}
    for one, values in samples.items():
        if one.cores == cores or (one.cores < cores and one.library != "TD3X"):
            best[one.library] = min(best.get(one.library, values), values, key=median)
    return best


def _learn(
    arena: Arena, case: Case, libraries: Sequence[str], cores: Sequence[int], target: str = "", late: bool = False
) -> Iterator[Row]:
    field, steps = _field(arena, libraries, cores), case.steps_per_round()
    ask_all(field, "build", *case)
    if late:
        leader, path = arena.contestant("TD3X", max(cores)), str(Path(arena.folder, "late.zip"))
        leader.ask("learn", LATE_STEPS)
        leader.ask("save", path)
        ask_all([one for one in field if one.library in PAIR], "load", path)
    samples = arena.race(field, "learn", steps)
    for count in cores:
        shares = arena.contestant("TD3X", count).ask("profile", "shares", steps)
        name = f"{case}, {count} core{'s' * (count > 1)}"
        yield {"name": name, "unit": "ms", "samples": _best(samples, count), "target": target, "shares": shares}


def _learn_each(arena: Arena, chosen: Iterable[Case], *how: Any, **options: Any) -> Iterator[Row]:
    for case in chosen:
        yield from _learn(arena, case, *how, **options)


def _limit(arena: Arena, stage: str) -> Row:
    return {"name": stage, "limit": arena.contestant("TD3X", 2).ask("profile", "arithmetic", 50)}


def peak(_: Arena) -> Iterator[Row]:
    """The peak rate of one core"""
    from sb3_td3x.experiments.bench.profile import peak_flops

    yield {"name": "Multiply-adds in registers", "unit": "GFLOP/s", "samples": {"TD3X": [peak_flops()]}}


def default(arena: Arena) -> Iterator[Row]:
    """Default settings: the whole of a 10,000-step run"""
    field = [arena.contestant(library, 2) for library in PAIR]
    ask_all(field, "build", *cases.DEFAULT)
    ask_all(field, "learn", 2)
    samples = arena.interleave(field, lambda one: one.ask("learn", 1000), rounds=9)
    yield {"name": f"{cases.DEFAULT}, 2 cores", "unit": "ms", "samples": _best(samples, 2), "target": "4x SB3"}


def early(arena: Arena) -> Iterator[Row]:
    """MLPs, in the first updates"""
    for case in (*cases.EARLY, *cases.random_cases(3)):
        yield from _learn(arena, case, TRIO, (1, 2), "2x SBX")
        if case == cases.DEFAULT:
            yield _limit(arena, "In the first updates")


def late(arena: Arena) -> Iterator[Row]:
    """MLPs, after 50,000 steps"""
    for case in cases.LATE:
        yield from _learn(arena, case, TRIO, (1, 2), "2x SBX", late=True)
        if case == cases.DEFAULT:
            yield _limit(arena, "After 50,000 steps")


def tiny(arena: Arena) -> Iterator[Row]:
    """Tiny networks"""
    libraries = (*TRIO, "RLtools") if importlib.util.find_spec("rltools") else TRIO
    yield from _learn(arena, cases.TINY, libraries, (1,), "8x SB3")


def dense(arena: Arena) -> Iterator[Row]:
    """Wide or dense networks"""
    yield from _learn_each(arena, cases.DENSE, TRIO, (2,), "1.3x SB3, 1.3x SBX")


def uses(arena: Arena) -> Iterator[Row]:
    """Other shapes of use"""
    for case in cases.USES:
        yield from _learn(arena, case, PAIR, (2,), "2x SB3" if case.variant == "HER" else "3x SB3")


def options(arena: Arena) -> Iterator[Row]:
    """Options, against SB3 with `VecNormalize` or with uniform replay"""
    yield from _learn_each(arena, cases.OPTIONS, PAIR, (2,), "3x SB3")


def strong(arena: Arena) -> Iterator[Row]:
    """The strong preset, against SB3's defaults"""
    yield from _learn_each(arena, cases.STRONG, PAIR, (2,), "2x SB3")


def autograd(arena: Arena) -> Iterator[Row]:
    """The autograd engine"""
    yield from _learn_each(arena, cases.AUTOGRAD, PAIR, (2,), "1.2x SB3")


def predict(arena: Arena) -> Iterator[Row]:
    """`predict()` on HalfCheetah, 400x300, after 500 updates"""
    field = _field(arena, TRIO, (2,))
    ask_all(field, "build", *cases.DEFAULT)
    ask_all(field, "learn", 500)
    for rows, target in ((1, "4x SB3"), (1000, "2x SB3")):
        samples = _best(arena.race(field, "predict", rows), 2)
        yield {"name": f"{rows:,} observation{'s' * (rows > 1)}", "unit": "us", "samples": samples, "target": target}


def replay(arena: Arena) -> Iterator[Row]:
    """Replay of 1,000,000 HalfCheetah steps"""
    field, smaller = [arena.contestant(library, 1) for library in PAIR], arena.contestant("TD3X", 1, copy=1)
    ask_all([*field, smaller], "build", *Case(cases.CHEETAH, (64, 64)))
    smaller.ask("fill", 100_000)
    memory = {one.library: [size] for one, size in zip(field, ask_all(field, "fill", 1_000_000), strict=True)}
    yield {"name": "Memory", "unit": "MB", "samples": memory, "target": "1x SB3"}
    for name, unit, call in (
        ("`add`", "us", ["add"]),
        ("`sample(256)`", "us", ["sample"]),
        ("`save_replay_buffer`", "ms", ["save_buffer", arena.folder]),
        ("`load_replay_buffer`", "ms", ["load_buffer", arena.folder]),
    ):
        yield {"name": name, "unit": unit, "samples": _best(arena.race(field, *call), 1), "target": "1x SB3"}
    large, small = arena.race([field[0], smaller], "learn", 500).values()
    ratios = {"TD3X": [a / b for a, b in zip(large, small, strict=True)]}
    yield {"name": "A 64x64 step, over that at 100,000 rows", "unit": "x", "samples": ratios, "target": "at most 1.15"}


def offline(arena: Arena) -> Iterator[Row]:
    """Logged data and exported policies, on HalfCheetah at 400x300"""
    field = _field(arena, PAIR, (2,))
    ask_all(field, "build", *cases.DEFAULT)
    for rows in (1000, 1_000_000):
        samples = arena.interleave(field, lambda one, rows=rows: one.ask("add_log", rows))  # type: ignore[misc]
        name = f"`add_transitions`, {rows:,} rows, against a loop of `add`"
        yield {"name": name, "unit": "ms", "samples": _best(samples, 2)}
    samples = arena.race(field, "learn_offline", 200)
    yield {"name": "`learn_offline`, one update, against `train`", "unit": "ms", "samples": _best(samples, 2)}
    for suffix in (".onnx", ".pt2"):
        ask_all(field, "export", str(Path(arena.folder, f"policy{suffix}")))
        for rows in (1, 1000):
            name = f"A `{suffix}` file, batch {rows:,}, against `predict`"
            yield {"name": name, "unit": "us", "samples": _best(arena.race(field, "run_exported", rows), 2)}


def busy(arena: Arena) -> Iterator[Row]:
    """Two default runs on two cores"""
    pairs = {library: [arena.contestant(library, 2, copy) for copy in range(2)] for library in PAIR}
    for pair in pairs.values():
        ask_all(pair, "build", *cases.DEFAULT)
        pair[0].ask("learn", 50), pair[1].ask("learn", 50)

    def ratio(library: str) -> float:
        in_turn = sum(one.ask("learn", 100) for one in pairs[library])
        return max(ask_all(pairs[library], "learn", 100)) / in_turn

    samples = arena.interleave(PAIR, ratio)
    yield {"name": "Side by side, over one after the other", "unit": "x", "samples": samples, "target": "at most 1.3"}


def _process_seconds(arena: Arena, *arguments: str) -> float:
    command = [sys.executable, *arguments]
    return seconds(lambda: subprocess.run(command, cwd=arena.folder, check=True, capture_output=True))


def processes(arena: Arena) -> Iterator[Row]:
    """Whole processes on Pendulum"""

    def start_up(library: str) -> float:
        code = "from {} import {} as TD3; TD3('MlpPolicy', 'Pendulum-v1').learn(101)".format(*ALGORITHMS[library])
        return _process_seconds(arena, "-c", code)

    start_up("TD3X")
    yield {
        "name": "Import to first update",
        "unit": "s",
        "samples": arena.interleave(PAIR, start_up),
        "target": "SB3 + 2",
    }

    def train(library: str) -> float:
        settings = Path(importlib.import_module("rl_zoo3").__path__[0], "hyperparams", "td3.yml")
        options = ("--algo", ALGORITHMS[library][1].lower(), "--env", cases.PENDULUM, "--seed", "0", "-conf", settings)
        return _process_seconds(arena, "-m", "rl_zoo3.train", *map(str, options))

    samples = arena.interleave(PAIR, train, rounds=min(arena.rounds, 2))
    yield {"name": "`rl_zoo3.train` with its `td3.yml`", "unit": "s", "samples": samples, "target": "3x SB3"}
