import json
import multiprocessing
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import SAC
from tqdm import tqdm

from sb3_td3x.experiments.cli import main
from sb3_td3x.experiments.study import document, factors, imports, plan, plots, process, report, trial
from sb3_td3x.experiments.study import run as runner
from sb3_td3x.experiments.study.errors import RunError, StudyError
from tests.support import ROOT

RESULTS = ROOT / "docs/results"
STUDY = """\
steps: 300
seeds: [3, 4]
eval_every: 120
eval_episodes: 1
settings: {learning_starts: 50, batch_size: 16, gamma: 0.9, policy_kwargs: {net_arch: [16]}}
tasks:
  Pendulum-v1: {value_episodes: 1, reference: 100}
variants:
  plain:
  slow ddpg:
    preset: ddpg
    settings: {learning_rate: 0.0001}
"""
FACTORS = """\
steps: 300
seeds: [3, 4]
settings: {policy_kwargs: {net_arch: [16]}}
tasks: {Pendulum-v1: {reference: 100}, MountainCarContinuous-v0: {reference: 10}}
variants: {plain: }
factors:
  fast: {tau: 0.5}
  alone: {policy_kwargs: {n_critics: 1}}
  far: {n_steps: 3}
"""


@pytest.fixture(autouse=True)
def forget_own_code(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("fragile", "mine", "parts", "parts.plant"):
        sys.modules.pop(name, None)


def write(folder, text=STUDY):
    (folder / "trial.yml").write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / "trial.yml"


def serial_returns(file):
    runs = plan.read(file)[1]
    return [point["return"] for run in runs for point in trial.execute(run, file.parent / "none", np.inf, id)]


def read_results(folder):
    return pd.read_csv(folder / "trial.csv")


def test_settings_are_layered_key_by_key(tmp_path):
    run = plan.read(write(tmp_path))[1][-1]
    assert (str(run), run.steps, run.settings["learning_rate"]) == ("slow ddpg on Pendulum-v1, seed 4", 300, 1e-4)
    assert (run.settings["policy_kwargs"], run.settings["policy_delay"]) == ({"net_arch": [16], "n_critics": 1}, 1)


def test_seeds_of_a_variant_or_a_task_replace_the_studys(tmp_path):
    text = STUDY.replace("value_episodes: 1", "seeds: [5, 6]").replace("preset: ddpg", "seeds: [7]")
    assert [run.seed for run in plan.read(write(tmp_path, text))[1]] == [5, 6, 7]


def test_every_variant_starts_before_any_second_seed(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(runner, "_connect", lambda *_: "a client")
    monkeypatch.setattr(runner, "_outcomes", lambda _client, runs, *_: started.extend(runs) or ())
    main(["study", str(write(tmp_path))])
    assert [run.seed for run in started] == [3, 3, 4, 4]


def test_runs_that_end_in_quick_succession_are_all_stored_and_share_a_report(tmp_path, monkeypatch):
    clock, reported = [0], []

    def write_slowly(_study, _runs, store, _stem):
        clock[0] += 1
        reported.append((len(store), len(json.loads((tmp_path / "trial_runs.json").read_text()))))

    def outcomes(_client, runs, *_):
        for run in runs:
            clock[0] += 5
            yield run, []

    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(runner, "_connect", lambda *_: "a client")
    monkeypatch.setattr(runner, "_outcomes", outcomes)
    monkeypatch.setattr(report, "write", write_slowly)
    main(["study", str(write(tmp_path))])
    assert reported == [(1, 1), (3, 3), (4, 4)]


@pytest.mark.parametrize(
    "text",
    [
        STUDY.replace("\n", "\r\n"),
        "\ufeff" + STUDY,
        STUDY.encode("utf-16"),
        STUDY.replace("0.0001", "1e-4").replace("300", "3e2").replace("50", "5e1"),
    ],
    ids=["CRLF", "BOM", "UTF-16", "exponents"],
)
def test_file_as_people_save_it_gives_the_same_runs(tmp_path, text):
    found, clean = ([run.digest() for run in plan.read(write(tmp_path, one))[1]] for one in (text, STUDY))
    assert found == clean


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("steps: 300", "step: 300", "step: Extra"),
        ("steps: 300", "steps: 0.5", "steps: "),
        ("steps: 300", "", "steps: not given"),
        ("[3, 4]", "[3, 3]", "seeds: .*twice"),
        ("Pendulum-v1", "Pendulu-v1", r"tasks\.Pendulu-v1"),
        ("Pendulum-v1", "CartPole-v1", r"tasks\.CartPole-v1.*Discrete"),
        ("reference: 100", "published: {100: 5}", r"tasks\.Pendulum-v1\.published\.100"),
        ("reference: 100", "published: {100: [5, -1]}", r"tasks\.Pendulum-v1\.published\.100"),
        ("preset: ddpg", "preset: ddgp", "variants.slow ddpg.*preset"),
        ("preset: ddpg", "preset:", "variants.slow ddpg.preset"),
        ("preset: ddpg", "tasks: [Hopper-v5]", "variants.slow ddpg.tasks"),
        ("learning_rate", "learning_rat", "variants.slow ddpg.*learning_rat"),
        ("learning_rate", "seed", "seed is decided"),
        ("0.0001", "{start: 1}", "variants.slow ddpg.*learning_rate needs"),
        ("0.0001", "{start: 1, end: fast}", "variants.slow ddpg.*learning_rate needs"),
        ("0.0001", "{start: 1, end: 0, end_fraction: 0}", "variants.slow ddpg.*end_fraction"),
        ("0.0001", "{start: 1, end: -1}", "variants.slow ddpg.*learning_rate at progress_remaining=0"),
        ("preset: ddpg", "seeds: [1, 1]", "variants.slow ddpg.seeds: .*twice"),
        ("0.0001", "-1", "variants.slow ddpg.*learning_rate"),
        ("slow ddpg", "plain", "duplicate key"),
        ("slow ddpg", "=SUM(1)", "variants.=SUM"),
        ("  plain:", "\tplain:", "line 9"),
        (STUDY, "", "the file"),
    ],
)
def test_mistake_is_reported_by_key_before_anything_runs(tmp_path, good, bad, message):
    file = write(tmp_path, STUDY.replace(good, bad))
    with pytest.raises(SystemExit, match=f"(?s){message}"):
        main(["study", str(file)])
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ('variants: {1: , "1": }', "variants: .*1 and '1' are the same"),
        ('variants: {1e0: , "1.0": }', "1.0 and '1.0' are the same"),
        ('variants: {<<: {1: }, "1": }', "are the same"),
        ("variants: {1: , 1.0: }", "line 5: duplicate key: 1.0 equals 1 .*quotes"),
        ("variants: {<<: {a: }, 1.1: , 1.10: }", "duplicate key: 1.10 equals 1.1 "),
        ("variants: {1: , true: }", "duplicate key: true equals 1 "),
        ('variants: {true: , "true": }', "variants: .*as True. Put it in quotes"),
        ('factors: {2: {tau: 1}, "2": {gamma: 1}}', "factors: .*are the same"),
        ('tasks: {3: , "3": }', "tasks: .*are the same"),
        ('tasks: {Pendulum-v1: {published: {5: [1, 1], "5": [2, 2]}}}', "published: .*are the same"),
        ("settings: {<<: {gamma: 1}, tau: 1, tau: 0}", "duplicate key: tau"),
        ("settings: {tau: 2020-13-01}", "month"),
        ("#" * document.MOST_BYTES, "at most 200,000 bytes"),
        ("settings: " + "[" * 50_000, "line 5: .* 32 levels"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)), "32 levels"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)), "2,000,000 char"),
        ("a0: &a0 {}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12)), "2,000,000"),
        (f"settings: {{a: &a {'x' * 10_000}, b: [{'*a,' * 300}]}}", "2,000,000 char"),
        ("settings: &loop {policy_kwargs: *loop}", "line 5: an alias stands inside"),
        (f"seeds: {[*range(400)]}\nvariants: {dict.fromkeys(range(251), '')}".replace("''", ""), "100,000 runs"),
        (f"seeds: {[*range(400)]}\nfactors: { {n: {'tau': 1} for n in range(128)} }", "100,000 runs"),
        (f"factors: { {n: {'tau': 1} for n in range(256)} }", "at most 255 factors"),
        ("steps: 1e15", "100,000 evaluations"),
    ],
    ids=lambda text: text[:40],
)
def test_clashing_names_and_excess_are_refused_before_any_model_is_built(tmp_path, monkeypatch, section, message):
    monkeypatch.setattr(plan.Run, "build", lambda _: pytest.fail("A model was built."))
    lines = ["steps: 9", "seeds: [0]", "tasks: [Pendulum-v1]", "variants: {one: }"]
    lines = ["" if line.split()[0] in section else line for line in lines]
    with pytest.raises(StudyError, match=message):
        plan.read(write(tmp_path, "\n".join([*lines, section])))


def test_names_in_quotes_stay_apart(tmp_path):
    text = '{steps: 9, seeds: [0], tasks: [Pendulum-v1], variants: {1: , "1.0": , "true": , "01": }}'
    assert [run.variant for run in plan.read(write(tmp_path, text))[1]] == ["1", "1.0", "true", "01"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_published_results_belong_to_their_study_files(monkeypatch):
    monkeypatch.setitem(sys.modules, "sbx", SimpleNamespace(CrossQ=SAC))  # The dev extra has no SBX.
    digests = {(file.stem, str(run)): run.digest() for file in RESULTS.glob("*.yml") for run in plan.read(file)[1]}
    stores = {
        file.name.removesuffix("_runs.json"): json.loads(file.read_text()) for file in RESULTS.glob("*_runs.json")
    }
    published = {(stem, name): entry["digest"] for stem, store in stores.items() for name, entry in store.items()}
    assert published
    assert published.items() <= digests.items()


def test_interrupted_run_resumes_from_its_checkpoint(tmp_path):
    run, steps = plan.read(write(tmp_path))[1][0], []
    with pytest.raises(ZeroDivisionError):
        trial.execute(run, tmp_path, 0, lambda step: 1 / (step - 120))
    resumed, whole = trial.execute(run, tmp_path, 0, steps.append), trial.execute(run, tmp_path / "other", 0, id)
    assert steps == [240, 300]
    assert [point | {"seconds": 0} for point in resumed] == [point | {"seconds": 0} for point in whole]


FRAGILE = """
import ctypes, os, sys, time
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

def fork_and_exit():
    if os.fork() == 0:  # A helper that outlives the run.
        while not os.path.exists("over"):
            time.sleep(0.1)
    os._exit(3)

ENDS = {
    "Crash": lambda: ctypes.string_at(0),
    "Fork": fork_and_exit,
    "Exit": sys.exit,
    "Trim": lambda: {}[os.getenv("MALLOC_TRIM_THRESHOLD_")],
    "Hang": lambda: (open(f"{os.getpid()}.pid", "w").close(), time.sleep(600)),
}

class Fragile(PendulumEnv):
    def __init__(self, end):
        super().__init__()
        self.end = end

    def step(self, action):
        print("stepping")
        ENDS[self.end]()

for end in ENDS:
    gym.register(f"{end}-v0", Fragile, kwargs={"end": end})
"""


@pytest.fixture
def fragile(tmp_path, monkeypatch):
    """Gives the job of a run whose env ends it in the named way."""
    (tmp_path / "fragile.py").write_text(FRAGILE)
    monkeypatch.chdir(tmp_path)
    run = plan.read(write(tmp_path))[1][0]
    code = imports.OwnCode([tmp_path], {})
    yield lambda end: process.Job(run._replace(env=run.env._replace(source=f"fragile:{end}-v0")), tmp_path, 0, code)
    (tmp_path / "over").touch()


@pytest.mark.parametrize(("end", "message"), [("Fork", "status 3"), ("Exit", "status 0"), ("Trim", r"KeyError\(None")])
def test_run_reports_how_it_ended_and_does_not_trim_memory(fragile, monkeypatch, end, message):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    with pytest.raises(RunError, match=message):
        process.execute(fragile(end), id)


def test_run_ends_with_its_worker(fragile, tmp_path):
    worker = multiprocessing.get_context("fork").Process(target=process.execute, args=(fragile("Hang"), id))
    worker.start()
    wait_for(lambda: list(tmp_path.glob("*.pid")))
    run = psutil.Process(int(next(tmp_path.glob("*.pid")).stem))
    worker.kill()
    worker.join()
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: run.status() == psutil.STATUS_ZOMBIE)


def test_run_that_crashes_takes_no_other_with_it(fragile, tmp_path, capsys):
    text = "{steps: 9, seeds: [0], eval_episodes: 1, tasks: ['fragile:Crash-v0', Pendulum-v1], variants: {one: }}"
    with pytest.raises(SystemExit, match="1 of 2 runs failed"):
        main(["study", str(write(tmp_path, text)), "--workers", "1"])
    assert "Crash-v0, seed 0: its process was ended by signal 11" in capsys.readouterr().out
    assert set(read_results(tmp_path)["task"]) == {"Pendulum-v1"}


MINE = """
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.torch_layers import FlattenExtractor
from sb3_td3x import MlpPolicy, Rule

class Timid(Rule):
    weight: float = 0.0

    def actor_loss(self, batch):
        return super().actor_loss(batch) + self.weight * self.actor(batch.observations).square().mean()

class Policy(MlpPolicy): ...
class Buffer(ReplayBuffer): ...
class Curve(torch.nn.Tanh): ...

class Halved(FlattenExtractor):
    def forward(self, observations):
        return super().forward(observations) / 2

def rate(left):
    return 1e-3 * left**2

def tenfold(reward):
    return 10 * reward
"""
PLANT = """
from gymnasium.envs.classic_control import PendulumEnv

class Plant(PendulumEnv):
    def __init__(self, wage):
        super().__init__()
        self.wage = wage

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.wage + 1e-3 * float(action[0]), *rest
"""
OWN = """\
steps: 60
seeds: [0]
eval_every: 20
eval_episodes: 1
env_kwargs: {max_episode_steps: 7, wage: 1}
wrappers: [gymnasium.wrappers:TimeAwareObservation]
tasks:
  rich:
    env: parts.plant:Plant
    env_kwargs: {wage: 3}
    wrappers:
      - gymnasium.wrappers:TransformReward: {func: mine:tenfold}
variants:
  own:
    wrappers:
      - gymnasium.wrappers:ClipReward: {min_reward: 5}
    settings:
      learning_starts: 10
      batch_size: 8
      learning_rate: mine:rate
      policy: mine:Policy
      rule: mine:Timid
      rule_kwargs: {weight: 1.0}
      replay_buffer_class: mine:Buffer
      policy_kwargs: {net_arch: [8], features_extractor_class: mine:Halved, activation_fn: mine:Curve}
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A study with one module beside it, and a package in the current folder."""
    for name, text in {"study/mine.py": MINE, "here/parts/__init__.py": "", "here/parts/plant.py": PLANT}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "here")
    return write(tmp_path / "study", OWN)


def test_classes_come_by_import_path(own):
    model = plan.read(own)[1][0].build()
    parts = model.policy, model.replay_buffer, model.actor.features_extractor, model.actor.mu[1]
    assert [type(part).__name__ for part in parts] == ["Policy", "Buffer", "Halved", "Curve"]
    assert (model.rule.__name__, model.rule_kwargs) == ("Timid", {"weight": 1})
    assert (model.lr_schedule(0.5), model.observation_space.shape) == (2.5e-4, (4,))


def test_own_code_runs_on_workers_and_in_evaluation(own):
    main(["study", str(own), "--workers", "1"])
    assert read_results(own.parent)["return"].tolist() == pytest.approx([7 * 3 * 10] * 4, abs=0.2)


def test_own_code_resumes_on_a_worker_that_lacks_its_folders(own, tmp_path):
    run, steps = plan.read(own)[1][0], []
    code = imports.OwnCode.imported_from(imports.folders_of(own))
    assert code.sources.keys() == {"mine.py", "parts/__init__.py", "parts/plant.py"}
    whole = trial.execute(run, tmp_path / "whole", np.inf, id)
    with pytest.raises(ZeroDivisionError):
        trial.execute(run, tmp_path, 0, lambda step: 1 / (step - 20))
    shutil.rmtree("parts")
    shutil.rmtree(own.parent)
    resumed = process.execute(process.Job(run, tmp_path, 0, code), steps.append)
    assert steps == [40, 60]
    assert [point["return"] for point in resumed] == [point["return"] for point in whole]


@pytest.mark.parametrize(
    ("old", "new"), [("wage: 3", "wage: 4"), ("min_reward: 5", "min_reward: 6"), ("mine:tenfold", "mine:rate")]
)
def test_env_is_part_of_a_runs_digest(own, old, new):
    assert len({plan.read(write(own.parent, text))[1][0].digest() for text in (OWN, OWN.replace(old, new))}) == 2


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("mine:Policy", "yours:Policy", "variants.own.*cannot import yours:Policy.*No module"),
        ("mine:Timid", "mine:Policy", "variants.own.*rule must be"),
        ("weight: 1.0", "wait: 1.0", "variants.own.*wait"),
        ("mine:Halved", "mine:Halfed", "cannot import mine:Halfed.*no attribute"),
        ("plant:Plant", "plant:Plan", "tasks.rich: cannot import parts.plant:Plan"),
        ("parts.plant", "parts.plan", "tasks.rich: No module"),
        ("wage: 3", "wages: 3", "tasks.rich.*wages"),
        ("wrappers:TimeAware", "wrappers.TimeAware", "Write it as module:Name"),
        ("{min_reward: 5}", "{least: 5}", "variants.own.*least"),
        ("{min_reward: 5}", "5", "variants.own.wrappers.0"),
        ("{min_reward: 5}", "\n        min_reward: 5", "variants.own.wrappers.0.*a wrapper is"),
    ],
)
def test_mistake_in_own_code_is_reported_by_key(own, good, bad, message):
    with pytest.raises(StudyError, match=message):
        plan.read(write(own.parent, OWN.replace(good, bad)))


def test_resumed_steps_count_as_progress_but_not_as_speed():
    reached = {}
    with tqdm(total=1000, smoothing=0) as bar:
        for event in (["fresh", 0], ["resumed", 400], ["fresh", 100], ["resumed", 500]):
            runner._advance(bar, reached, (0.0, event))
        assert "600/1000 [00:10<00:20, 20.00it/s]" in bar.format_meter(**bar.format_dict | {"elapsed": 10})


def test_evaluations_do_not_disturb_a_presets_schedule(tmp_path):
    text = "{steps: 60, seeds: [0], eval_episodes: 1, tasks: [Pendulum-v1], variants: {one: {preset: strong}}}"
    run = plan.read(write(tmp_path, text))[1][0]
    run.settings.update(learning_starts=10, batch_size=8)
    often, seldom = (trial.execute(run._replace(eval_every=every), tmp_path, 999, id) for every in (20, 60))
    assert (len(often), len(seldom)) == (4, 2)
    assert often[-1]["return"] == seldom[-1]["return"] != seldom[0]["return"]


def test_schedules_are_written_as_their_ends_and_override_a_presets_key_by_key(tmp_path):
    settings = "{learning_rate: {end: 0, end_fraction: 0.5}, exploration_noise: {start: 0.2, end: 0}}"
    text = (
        f"{{steps: 9, seeds: [0], tasks: [Pendulum-v1], variants: {{one: {{preset: strong, settings: {settings}}}}}}}"
    )
    model = plan.read(write(tmp_path, text))[1][0].build()
    assert [model.learning_rate(left) for left in (1, 0.75, 0.25)] == pytest.approx([1e-3, 5e-4, 0])
    assert [model.exploration_noise(left) for left in (1, 0.5, 0)] == pytest.approx([0.2, 0.1, 0])


def test_interval_resamples_seeds_within_tasks():
    assert report.interval([np.array([1.0, 3.0]), np.array([10.0, 10.0])], 1) == "6.0 [5.5, 6.5]"
    assert report.interval([np.array([2.0])], 1) == "2.0"


def test_report_cuts_longer_runs_and_published_points_to_each_length(tmp_path, monkeypatch):
    text = STUDY.replace("reference: 100", "reference: 100, published: {1e2: [7, 1], 6e2: [9, 2]}")
    study, runs = plan.read(write(tmp_path, text.replace("plain:", "plain: {steps: 600}")))
    store, figures = {}, []
    for run in runs:
        steps = range(0, run.steps + 1, 50)
        points = [{"step": n, "seconds": 0, "return": n, "true": n, "estimated": n + run.seed * 10} for n in steps]
        store[str(run)] = {"points": points}
    monkeypatch.setattr(plots.Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    report.write(study, runs, store, tmp_path / "trial")

    returns, values = (
        [[cell.strip() for cell in line.split("|")[2:-1]] for line in lines if line.startswith("| Pendulum")]
        for lines in ((tmp_path / f"trial_{name}.md").read_text().splitlines() for name in ("table", "values_table"))
    )
    assert returns == [
        ["300", "plain", "2", "200.0 [200.0, 200.0]"],
        ["300", "slow ddpg", "2", "200.0 [200.0, 200.0]"],
        ["600", "plain", "2", "500.0 [500.0, 500.0]"],
    ]
    assert values[-1] == ["600", "plain", "2", "500.0 [500.0, 500.0]", "35.0 [30.0, 40.0]"]
    marks = [axes.containers[0].lines[0].get_xydata().tolist() for axes in figures[0].axes]
    assert marks == [[[100, 7]], [[100, 7], [600, 9]]]


@pytest.mark.parametrize(("names", "panels"), [("abc", []), ("dcba", [["d", "c"], ["d", "b"], ["d", "a"]])])
def test_crowded_variants_are_also_drawn_beside_the_first(tmp_path, monkeypatch, names, panels):
    variants = "".join(f"  {name}:\n" for name in names)
    study, runs = plan.read(write(tmp_path, STUDY[: STUDY.index("  plain:")] + variants))
    store, drawn = {str(run): {"points": [{"step": 300, "seconds": 0, "return": 1}]} for run in runs}, {}
    monkeypatch.setattr(plots.Figure, "savefig", lambda figure, path, **_: drawn.update({path.name: figure.axes}))
    report.write(study, runs, store, tmp_path / "trial")
    assert [axes.get_legend_handles_labels()[1] for axes in drawn.get("trial_pairs.png", [])] == panels


def test_returns_are_drawn_at_the_seeds_mean_time(tmp_path, monkeypatch):
    study, runs = plan.read(write(tmp_path))
    points = [{"step": 300, "seconds": seconds, "return": seconds / 10} for seconds in (60, 180, 300, 420)]
    store, drawn = {str(run): {"points": [point]} for run, point in zip(runs, points, strict=True)}, {}
    monkeypatch.setattr(plots.Figure, "savefig", lambda figure, path, **_: drawn.update({path.name: figure.axes}))
    report.write(study, runs, store, tmp_path / "trial")
    assert [line.get_xydata().tolist() for line in drawn["trial_times.png"][0].lines] == [[[2, 12]], [[6, 36]]]


@given(count=st.integers(1, 40), mirrored=st.booleans())
def test_factors_are_balanced_against_each_other(count, mirrored):
    combinations = factors.combinations(count, mirrored)
    signs = np.array([[1] + [{"+": 1, "-": -1}[sign] for sign in row] for row in combinations])
    assert count < len(set(combinations)) == len(combinations) <= 2 * count
    np.testing.assert_array_equal(signs.T @ signs, len(signs) * np.eye(count + 1))


def test_each_factors_gain_is_recovered_from_whole_sets_of_runs(tmp_path):
    def final_return(run):
        fast, alone = "tau" in run.settings, "n_critics" in run.settings["policy_kwargs"]
        size = 100 if run.task == "Pendulum-v1" else 10
        return size * (run.seed + 0.3 * fast - 0.1 * alone + 0.2 * (fast == alone))

    study, runs = plan.read(write(tmp_path, FACTORS))
    assert len(runs) == 16
    assert all(run.settings["policy_kwargs"]["net_arch"] == [16] for run in runs)
    store = {str(run): {"points": [{"step": 300, "seconds": 0, "return": final_return(run)}]} for run in runs[:-1]}
    lines = report.write(study, runs, store, tmp_path / "trial").splitlines()[-3:]
    means = [[cell.split()[0] for cell in line.strip("|").split("|")] for line in lines]
    # The last term of the return passes for the third factor on each task, and cancels between them.
    assert means == [
        ["fast", "30.0", "3.0", "0.30"],
        ["alone", "-10.0", "-1.0", "-0.10"],
        ["far", "20.0", "-2.0", "0.00"],
    ]


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("tau: 0.5", "tau: 5", r"factors\.fast.*tau"),
        ("{tau: 0.5}", "{}", r"factors\.fast"),
        ("n_steps: 3", "target_rule: double_q", r"factors, combined as \+\+\+.*n_critics"),
        ("{plain: }", "{plain: , other: }", "factors: .*one variant"),
    ],
)
def test_mistake_in_a_factor_is_reported_by_key(tmp_path, good, bad, message):
    with pytest.raises(StudyError, match=message):
        plan.read(write(tmp_path, FACTORS.replace(good, bad)))


def test_local_study_reports_a_failure_keeps_the_rest_and_skips_it_next_time(tmp_path, capsys, monkeypatch):
    listening, write_report = set(), report.write

    def look_and_write(*arguments):
        for one in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):  # A run may end meanwhile.
                listening.update(link.laddr.ip for link in one.net_connections() if link.status == "LISTEN")
        return write_report(*arguments)

    monkeypatch.setattr(report, "write", look_and_write)
    file = write(tmp_path, STUDY + "  wild: {settings: {learning_rate: 1e30}}\n")
    command = ["study", str(file), "--workers", "2", "--checkpoints", str(tmp_path / "checkpoints")]
    with pytest.raises(SystemExit, match="2 of 6 runs failed"):
        main(command)
    assert "Failed: wild on Pendulum-v1, seed 3: ValueError('Training has diverged" in capsys.readouterr().out
    assert listening == {"127.0.0.1"}

    results = read_results(tmp_path)
    assert list(results) == ["variant", "task", "seed", "step", "return", "seconds"]
    assert results["step"].tolist() == [0, 120, 240, 300] * 4
    assert results["return"].tolist() == pytest.approx(serial_returns(write(tmp_path)), rel=1e-12)
    mean = results[results["variant"] == "plain"]["return"].mean()
    assert f"{mean:.1f} [" in (tmp_path / "trial_table.md").read_text()
    assert all((tmp_path / f"trial{end}").exists() for end in (".png", "_values.png", "_values.csv"))

    main(command)
    assert "4 of 4 runs are finished already" in capsys.readouterr().out
    write(tmp_path, STUDY.replace("0.0001", "0.0002"))
    with pytest.raises(SystemExit, match="other settings for: slow ddpg"):
        main(command)
    pd.testing.assert_frame_equal(read_results(tmp_path), results)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_cluster_survives_a_killed_worker_and_needs_no_shared_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SAVE_SECONDS", 0)
    file, contact = write(tmp_path, STUDY.replace("steps: 300", "steps: 1500")), tmp_path / "scheduler.json"
    loopback = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")

    def start(role, name, *options):
        (tmp_path / name).mkdir()
        command = [sys.executable, "-m", "dask", role, *loopback, "--scheduler-file", contact, *options]
        return subprocess.Popen(command, cwd=tmp_path / name, stderr=subprocess.DEVNULL)

    processes = [start("scheduler", "scheduler", "--port", "0")]
    processes += [start("worker", name, "--nthreads", "1", "--no-nanny") for name in ("first", "second")]
    with ThreadPoolExecutor(1) as pool:
        try:
            with Client(scheduler_file=contact, set_as_default=False) as client:
                client.wait_for_workers(2, timeout=120)
                study = pool.submit(main, ["study", str(file), "--scheduler", client.scheduler.address])
            wait_for(lambda: list((tmp_path / "first").rglob("*.zip")))
            processes[1].kill()
            study.result(timeout=300)
        finally:
            for one in processes:
                one.kill()
                one.wait()
    assert read_results(tmp_path)["return"].tolist() == pytest.approx(serial_returns(file), rel=1e-12)
    assert not list((tmp_path / "second").rglob("*.zip"))
