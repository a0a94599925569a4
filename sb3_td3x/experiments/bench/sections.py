"""The benchmark's sections. Each yields rows of measurements. docs/performance.md gives the method."""

import importlib.util
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any

from sb3_td3x.experiments.bench import cases
from sb3_td3x.experiments.bench.arena import Arena, Process, ask_all
from sb3_td3x.experiments.bench.cases import Case
from sb3_td3x.experiments.bench.results import EARLIER, Row
from sb3_td3x.experiments.bench.workers.setups import ALGORITHMS

PAIR, TRIO = ("TD3X", "SB3"), ("TD3X", "SB3", "SBX")
OURS = ("TD3X", EARLIER)
LATE_STEPS = 20_000
ZOO_STEPS = {"small": 6000, "large": 2000}
FIRST_STEPS = "The first steps of a run"


def _field(arena: Arena, case: Case, libraries: Sequence[str], cores: Sequence[int] = (2,)) -> list[Process]:
    """Contestants with the case's model: ours on each number of cores, and peers also on fewer, which may be faster."""
    counts = {library: cores if library in OURS else range(1, max(cores) + 1) for library in libraries}
    field = [arena.contestant(library, count) for library in libraries for count in counts[library]]
    ask_all(field, "build", *case)
    return field


def _pair(arena: Arena, case: Case) -> list[Process]:
    """TD3X and SB3, each with all the cores."""
    field = [arena.contestant(library, 2) for library in PAIR]
    ask_all(field, "build", *case)
    return field


def _best(samples: dict[Process, list[float]], cores: int = 2) -> dict[str, list[float]]:
    """By library: ours as it runs by default on that many cores, and each peer at its fastest."""
    best: dict[str, list[float]] = {}
    for one, values in samples.items():
        if one.cores == cores or (one.cores < cores and one.library not in OURS):
            best[one.library] = min(best.get(one.library, values), values, key=median)
    return best


def _learn(arena: Arena, case: Case, libraries: Sequence[str] = PAIR, cores: Sequence[int] = (2,)) -> Iterator[Row]:
    field = _field(arena, case, libraries, cores)
    samples = arena.race(field, "learn", case.steps_per_round())
    for count in cores:
        name = case.name if cores == (2,) else f"{case.name}, {count} core{'s' * (count > 1)}"
        yield Row(name, "ms", _best(samples, count), field[0].ask("engine"))


def default(arena: Arena) -> Iterator[Row]:
    ours, theirs = field = _pair(arena, cases.DEFAULT)
    ask_all(field, "learn", 2)
    yield Row(FIRST_STEPS, "ms", _best(arena.interleave(field, lambda one: one.ask("learn", 600))), ours.ask("engine"))
    ours.ask("learn", LATE_STEPS)
    ours.ask("give_networks", str(arena.folder / "networks.pt"))
    theirs.ask("take_networks", str(arena.folder / "networks.pt"))
    yield Row(f"After {LATE_STEPS:,} more steps", "ms", _best(arena.race(field, "learn", 100)), ours.ask("engine"))


def mlps(arena: Arena) -> Iterator[Row]:
    for case in (*cases.MLPS, *cases.random_cases(2)):
        yield from _learn(arena, case, TRIO, (1, 2))


def tiny(arena: Arena) -> Iterator[Row]:
    field = _field(arena, cases.TINY, (*TRIO, "RLtools") if importlib.util.find_spec("rltools") else TRIO, (1,))
    yield Row(cases.TINY.name, "ms", _best(arena.race(field, "learn", 400), 1), field[0].ask("engine"))


def strong(arena: Arena) -> Iterator[Row]:
    for case in cases.STRONG:
        yield from _learn(arena, case, arena.with_earlier(*PAIR))


def rules(arena: Arena) -> Iterator[Row]:
    for case in cases.RULES:
        yield from _learn(arena, case)


def networks(arena: Arena) -> Iterator[Row]:
    for case in cases.NETWORKS:
        yield from _learn(arena, case)


def uses(arena: Arena) -> Iterator[Row]:
    for case in cases.USES:
        yield from _learn(arena, case)


def interfaces(arena: Arena) -> Iterator[Row]:
    for size, case in cases.SIZES.items():
        field, steps, folder = _field(arena, case, PAIR), case.steps_per_round(), str(arena.folder)
        ask_all(field, "export", str(arena.folder / "policy.onnx"))
        calls: list[tuple[str, str, list[Any]]] = [
            ("`learn`, one step", "ms", ["learn", steps]),
            ("`train`, one update", "ms", ["train", steps]),
            ("`learn_offline`, one update", "ms", ["learn_offline", steps]),
            ("`predict`, one observation", "us", ["predict", 1]),
            ("`predict`, 1,000 observations", "us", ["predict", 1000]),
            ("An ONNX file, one observation", "us", ["run_exported"]),
        ]
        for name, unit, call in calls:
            yield Row(f"{name}, {size}", unit, _best(arena.race(field, *call)))
        for method in ("save", "load"):
            pair = [one for one in field if one.cores == 2]  # Each library has one file.
            yield Row(f"`{method}`, {size}", "ms", _best(arena.race(pair, method, folder)))


def _zoo_run(arena: Arena, case: Case, steps: int) -> Callable[[str], float]:
    settings = {"policy": "MlpPolicy", "n_timesteps": steps, "learning_starts": 100, "batch_size": case.batch}
    settings |= {"noise_type": "normal", "noise_std": 0.1, "policy_kwargs": {"net_arch": case.layers}}
    (arena.folder / "zoo.yml").write_text(json.dumps({case.task: settings}))
    options = ("--env", case.task, "--seed", "0", "--device", "cpu", "--conf-file", "zoo.yml")
    return lambda library: arena.time_command(
        library, "-m", "rl_zoo3.train", "--algo", ALGORITHMS[library][1].lower(), *options
    )


def zoo(arena: Arena) -> Iterator[Row]:
    _start_up(arena, "TD3X")
    for size, case in cases.SIZES.items():
        samples = arena.interleave(PAIR, _zoo_run(arena, case, ZOO_STEPS[size]), most=1)
        yield Row(f"`rl_zoo3.train`, {ZOO_STEPS[size]:,} steps, {size}", "s", samples)


def replay(arena: Arena) -> Iterator[Row]:
    with ExitStack() as stack:  # In a process that has freed memory before, a buffer may seem to take none.
        yield from _replay(arena, [stack.enter_context(arena.newcomer(library, 1)) for library in PAIR])


def _replay(arena: Arena, field: list[Process]) -> Iterator[Row]:
    folder = str(arena.folder)
    ask_all(field, "build", *cases.DEFAULT)
    yield Row("Memory", "MB", {one.library: [one.ask("fill", 1_000_000)] for one in field})
    yield Row("`add`", "us", _best(arena.race(field, "add"), 1))
    yield Row("`sample(256)`", "us", _best(arena.race(field, "sample"), 1))
    for method in ("save_replay_buffer", "load_replay_buffer"):
        yield Row(f"`{method}`", "ms", _best(arena.race(field, method, folder), 1))
    yield Row("`add_transitions`, 100,000 rows", "ms", _best(arena.race(field, "add_log", 100_000), 1))


def _start_up(arena: Arena, library: str, **env: str) -> float:
    module, name = ALGORITHMS["TD3X" if library in OURS else library]
    code = f"from {module} import {name}; {name}('MlpPolicy', 'Pendulum-v1', device='cpu').learn(102)"
    return arena.time_command(library, "-c", code, **env)


def _memory(arena: Arena, library: str) -> float:
    with arena.newcomer(library, 2) as worker:
        worker.ask("build", *cases.DEFAULT)
        worker.ask("learn", 200)
        return worker.ask("memory")


def processes(arena: Arena) -> Iterator[Row]:
    def with_nothing_cached(library: str) -> float:
        return _start_up(arena, library, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=arena.folder))

    libraries = arena.with_earlier(*PAIR)
    for library in arena.with_earlier("TD3X"):  # This fills the cache of its kernels.
        _start_up(arena, library)
    yield Row("Import to first update", "s", arena.interleave(libraries, lambda one: _start_up(arena, one), most=3))
    samples = arena.interleave(arena.with_earlier("TD3X"), with_nothing_cached, most=1)
    yield Row("The same, compiling the kernels", "s", samples)
    samples = arena.interleave(libraries, lambda one: _memory(arena, one), most=1)
    yield Row("Memory, after 200 updates at the defaults", "MB", samples)


def busy(arena: Arena) -> Iterator[Row]:
    def ratio(library: str) -> float:
        in_turn = sum(one.ask("learn", 30) for one in pairs[library])
        return max(ask_all(pairs[library], "learn", 30)) / in_turn

    with ExitStack() as stack:
        pairs = {name: [arena.contestant(name, 2), stack.enter_context(arena.newcomer(name, 2))] for name in PAIR}
        for pair in pairs.values():
            ask_all(pair, "build", *cases.DEFAULT)
            ask_all(pair, "learn", 2)
        yield Row("Side by side, over one after the other", "x", arena.interleave(PAIR, ratio, most=3))


SECTIONS = {
    section.__name__: section
    for section in (default, mlps, tiny, strong, rules, networks, uses, interfaces, zoo, replay, processes, busy)
}
