"""Feeds the reader of format 2 files that are damaged behind valid checksums, under caps on memory and time.

Run ``python -m tests.persistence.fuzz COUNT [SEED]``. It prints each case that gives anything but a model or a
ValueError that names the file, and then fails.
"""

import collections
import copy
import io
import json
import random
import resource
import signal
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_td3x import TD3X, preset
from tests.persistence.archives import members_of, write_zip
from tests.support import Ledger, small

MORE_MEMORY, SECONDS = 2**30, 10  # Of resident memory beyond that at the start, and of processor time for a case.
ODD = [None, True, False, 0, 1, -1, 2, 7, 10**4, 10**7, 10**9, 10**30, 0.5, 1e300, "", "x", [], {}, [[]], [10**9] * 3]
ODD += [{"$": "float", "value": "nan"}, {"$": "tuple", "items": []}, {"$": "x"}, [1] * 5000]


class TooSlow(BaseException):
    """The reader must not take it for one of the file's faults."""


def originals():
    strong = preset("strong") | {"learning_starts": 10, "batch_size": 8, "buffer_size": 30, "prioritized_replay": "lap"}
    strong["policy_kwargs"]["net_arch"] = [4]
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))
    for model in (
        small(VecNormalize(make_vec_env("Pendulum-v1", 2)), **strong),
        small(Ledger(as_dict=True), replay_buffer_class=HerReplayBuffer, action_noise=noise, buffer_size=30),
        small(learning_rate=lambda left: left / 1000, optimize_memory_usage=True, buffer_size=12),
    ):
        model.learn(16).save_checkpoint(file := io.BytesIO())
        yield members_of(file)


def places(node, path=()):
    """The path of every value. A long list counts as its first few items."""
    yield path
    items = node.items() if isinstance(node, dict) else enumerate(node[:4]) if isinstance(node, list) else ()
    for key, item in items:
        yield from places(item, (*path, key))


def at(node, path):
    return at(node[path[0]], path[1:]) if path else node


def damage_index(members, rng):
    index, notes = json.loads(members["data"]), []
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        everywhere = [*places(index)][1:]
        field = rng.choice(sorted({path[:2] for path in everywhere}))  # Or nearly all would be among the weights.
        *parents, key = rng.choice([path for path in everywhere if path[: len(field)] == field])
        holder, way = at(index, parents), rng.random()
        if way < 0.15:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice(ODD) if way < 0.7 else at(index, rng.choice(everywhere)))
        notes.append(f"{[*parents, key]}: {'deleted' if way < 0.15 else repr(holder[key])[:100]}")
    return {"data": json.dumps(index)}, notes


def damage_array(members, rng):
    name = rng.choice([name for name in members if name.endswith(".npy")])
    content, array, file = bytearray(members[name]), np.load(io.BytesIO(members[name])), io.BytesIO()
    if rng.random() < 0.4:
        content[place := rng.randrange(len(content))] = rng.randrange(256)
        return {name: bytes(content)}, [f"byte {place} of {name}"]
    dtype = rng.choice([array.dtype, array.dtype, "?", "i8", "f2", ">f4", "U2", "O"])
    shape = rng.choice([array.shape, array.shape[::-1], array.shape[1:], (0,), (*array.shape, 2)])
    np.save(file, np.full(shape, rng.choice([0, -1, 2**31, 2**62])).astype(dtype))
    return {name: file.getvalue()}, [f"{name}: {dtype} {shape}"]


def outcome(path, rng):
    try:
        model = rng.choice([TD3X.load, TD3X.load_checkpoint, TD3X.load_checkpoint])(path)
    except ValueError as error:
        if path.name not in str(error) or "MemoryError" in str(error):
            raise
        return "refused"
    with suppress(Exception):  # Its values may be nonsense, but they must not crash the kernels.
        model.predict(model.observation_space.sample())
        model.train(2, 4)
    return "opened"


def too_slow(*_):
    raise TooSlow


def main(count, seed=0):
    warnings.simplefilter("ignore")
    files, counts, process = [*originals()], collections.Counter(), psutil.Process()
    most_memory = process.memory_info().rss + MORE_MEMORY
    room = process.memory_info().vms + psutil.virtual_memory().total * 2  # Empty buffers are reserved, not touched.
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    signal.signal(signal.SIGPROF, too_slow)
    with tempfile.TemporaryDirectory() as folder:
        for case in range(count):
            members = (rng := random.Random(f"{seed} {case}")).choice(files)
            changes, notes = rng.choices([damage_index, damage_array], [4, 1])[0](members, rng)
            write_zip(path := Path(folder, "case.zip"), members | changes)
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            try:
                counts[outcome(path, rng)] += 1
            except (Exception, TooSlow) as error:
                counts["failed"] += 1
                print(f"Case {case}: {error!r:.300} from {notes}", flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
            if (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024) > most_memory:
                sys.exit(f"Case {case} took {peak / 1e9:.1f} GB: {notes}")
    print(json.dumps(counts))  # The last line.
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
