"""Runs each page's examples in order, in a folder of their own and with the training cut short."""

import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import yaml
from distributed import LocalCluster
from markdown_it import MarkdownIt
from minari.data_collector import EpisodeBuffer

from docs import tables
from sb3_td3x import TD3X, __version__
from sb3_td3x.offline.transitions import Log
from tests.support import ROOT, python

MOST_STEPS, WARM_UP = 210, 190  # Just over an episode, and enough less for some updates.
SHORTER = {
    "steps: 2e4": "steps: 20",
    "seeds: [0, 1, 2]": "seeds: [0]",
    "{learning_starts: 1000}": "{learning_starts: 10}",
    "eval_every: 2000": "eval_episodes: 1",
    "eval_freq=2000, n_episodes=5": "eval_freq=200, n_episodes=1",
    "--n-trials 50": "--n-trials 1 --eval-episodes 1",
    "record_video": "record_video -n 5",
    "-w 10": "-w 1",
    "--nworkers auto": "--no-nanny --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0",
}
PROGRAMS = {"rl_zoo3": "python -m rl_zoo3.cli", "dask": "python -m dask"}
NOT_EXAMPLES = ("text", "{toctree}", "{include}", "{eval-rst}")


def examples(page):
    blocks = [token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence"]
    return [(block.info, block.content) for block in blocks if not block.info.startswith(NOT_EXAMPLES)]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if examples(page)]


def provide_logs():
    """What offline.md supposes that its reader has."""
    states, actions, zeros = np.random.default_rng(0).uniform(-1, 1, (51, 3)), np.ones((50, 1)), np.zeros(50)
    np.savez("log.npz", **Log(states[:-1], actions, zeros, states[1:], zeros, zeros)._asdict())
    episode = EpisodeBuffer(observations=states, actions=actions, rewards=zeros, terminations=zeros, truncations=zeros)
    minari.create_dataset_from_buffers("pendulum/mine-v0", [episode], env=gym.make("Pendulum-v1"))


class Reader(ExitStack):
    """Does as a page says. Python's commands run in this process, where the training is short."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.variables = monkeypatch, {"__name__": "example"}

    def c(self, code):
        subprocess.run(["gcc", "-std=c99", "-Werror", "-fsyntax-only", "-xc", "-"], input=code, text=True, check=True)

    def python(self, code):
        if named := re.match(r"# (\w+\.py)\n", code):  # The reader is to save it.
            Path(named[1]).write_text(code)
        exec(code, self.variables)

    def yaml(self, text):
        Path("mine.yml").write_text(text)

    def sh(self, lines):
        if "SCHEDULER" in lines:
            Path("mine_runs.json").unlink()  # Or there would be nothing left to run.
            options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
            lines = lines.replace("tcp://SCHEDULER:8786", self.enter_context(LocalCluster(**options)).scheduler_address)
        for line in lines.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            self.command(*PROGRAMS.get(program, program).split(), *arguments)

    def command(self, *words):
        match words:
            case ("make", target):  # This is running under one of them, and test_cli runs the demo.
                subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
            case ("pip", "install", "."):  # test_zoo installs the package.
                assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["name"] == "sb3-td3x"
            case ("python", "-m", "dask", *_):
                worker = self.enter_context(subprocess.Popen([sys.executable, *words[1:]]))
                self.callback(worker.kill)
            case ("python", "-m", module, *arguments):
                self.monkeypatch.setattr(sys, "argv", [module, *arguments])
                runpy.run_module(module, run_name="__main__")
            case _:
                pytest.fail(f"No test runs {words}")


@pytest.mark.filterwarnings("ignore", "error::UserWarning:sb3_td3x.*", "error::UserWarning:example")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_train_without_a_warning(page, tmp_path, monkeypatch):
    def cut_short(learn):
        def short(model, steps, *arguments, **options):
            before, model.learning_starts = model._n_updates, min(model.learning_starts, WARM_UP)
            learn(model, min(steps, MOST_STEPS), *arguments, **options)
            assert model._n_updates > before
            return model

        return short

    monkeypatch.chdir(tmp_path)
    for name in ("learn", "learn_offline"):
        monkeypatch.setattr(TD3X, name, cut_short(getattr(TD3X, name)))
    for name, value in {"MINARI_DATASETS_PATH": str(tmp_path), "SDL_VIDEODRIVER": "dummy"}.items():
        monkeypatch.setenv(name, value)
    provide_logs()
    with Reader(monkeypatch) as reader:
        for language, text in examples(page):
            for long, short in SHORTER.items():
                text = text.replace(long, short)
            getattr(reader, language)(text)


def test_whole_way_from_logs_to_an_onnx_file_that_runs_without_torch(tmp_path):
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    output = python(ROOT / "examples/logs_to_onnx.py", cwd=tmp_path, env=env).stdout
    for module in ("torch", "sb3_td3x", "stable_baselines3"):
        (tmp_path / f"{module}.py").write_text("raise ImportError")
    output += python(ROOT / "examples/run_onnx.py", cwd=tmp_path, env=env | {"PYTHONPATH": str(tmp_path)}).stdout
    returns = {name: float(value) for name, value in re.findall(r"(\S+): (\S+)", output)}
    assert returns["Hand-written"] < returns["Offline"] < returns["Online"]
    assert returns["Online"] > -200
    assert returns["Exported"] == pytest.approx(returns["Online"], abs=2)


def test_readme_links_to_every_page_and_to_nothing_that_is_missing():
    linked = {ROOT / name for name in re.findall(r"\]\((?!https:)([^)#]+)", (ROOT / "README.md").read_text())}
    assert [path for path in linked if not path.exists()] == []
    assert {page.stem for page in set(ROOT.glob("docs/*.md")) - linked} == {"api", "changelog", "index"}


def test_tables_in_the_pages_are_current():
    stale = [page.name for page in tables.PAGES if (text := page.read_text()) != tables.refreshed(text)]
    assert not stale, "Run make tables"
    assert "| Hopper-v4 |" in tables.refreshed("<!-- results/paper_table.md -->\n<!-- end -->").replace("  ", "")


def test_citation_and_changelog_have_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == __version__
    assert f"## {__version__}" in (ROOT / "CHANGELOG.md").read_text()
