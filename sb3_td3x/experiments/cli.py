"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sb3_td3x import extras
from sb3_td3x.experiments import demo
from sb3_td3x.experiments.bench import run as bench
from sb3_td3x.experiments.bench.sections import SECTIONS


def _study(**options: Any) -> None:
    extras.require("sb3_td3x.experiments.study.run", "study").run(**options)


def _export(**options: Any) -> None:
    from sb3_td3x.experiments.export import run

    run(**options)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m sb3_td3x")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("demo", help="train on Pendulum, evaluate, and save the model and a learning curve")
    command.add_argument("--folder", type=Path, default=Path("runs/demo"), help="for the results (%(default)s)")
    command.add_argument("--episodes", type=int, default=200, help="of training (%(default)s)")
    command.add_argument("--seed", type=int, default=0)
    command.set_defaults(run=demo.run)

    command = commands.add_parser("bench", help="time TD3X against SB3, SBX and RLtools, in about 20 minutes")
    command.add_argument("--only", nargs="*", choices=SECTIONS, help="these sections; with none, only write tables")
    command.add_argument("--baseline", metavar="REF", help="a git ref or a checkout of this package, to time as well")
    command.add_argument("--output", type=Path, default=Path("docs/results/bench"), help="a folder (%(default)s)")
    command.add_argument("--rounds", type=int, default=5, help="timings of each library in a row (%(default)s)")
    command.set_defaults(run=bench.run)

    command = commands.add_parser("study", help="run variants x tasks x seeds, on this machine or on a Dask cluster")
    command.add_argument("file", type=Path, help="the study, in YAML")
    command.add_argument("--output", type=Path, help="the folder for the results (the file's own)")
    command.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler, in place of local workers")
    command.add_argument("--workers", type=int, default=torch.get_num_threads(), help="local ones (%(default)s)")
    command.add_argument(
        "--checkpoints", type=Path, default=Path("runs/checkpoints"), help="a folder on each worker (%(default)s)"
    )
    command.set_defaults(run=_study)

    command = commands.add_parser("export", help="write a saved policy as one file, with its normalisation")
    command.add_argument("source", type=Path, help="a model, a checkpoint or an rl-zoo3 run's folder")
    command.add_argument("output", type=Path, help="a name that ends in .onnx, .pt2 or .h")
    command.add_argument("--vec-normalize", metavar="FILE", help="a saved VecNormalize, or 'none' (found by itself)")
    command.add_argument(
        "--import", dest="modules", action="append", default=[], metavar="MODULE", help="one with classes of your own"
    )
    command.add_argument("--trust", action="store_true", help="unpickle what has no other form, which runs its code")
    command.set_defaults(run=_export)

    options = vars(parser.parse_args(arguments))
    for count in options.keys() & {"episodes", "rounds", "workers"}:
        if options[count] < 1:
            parser.error(f"--{count} must be at least 1, got {options[count]}")
    try:
        options.pop("run")(**options)
    except extras.MissingExtraError as error:
        raise SystemExit(str(error)) from None
