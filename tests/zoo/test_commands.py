"""rl-zoo3's stock commands, from a built wheel in an environment of its own, outside the checkout."""

import os
import re
import shlex
import site
import sys
import sysconfig
import venv
from argparse import Namespace
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import yaml
from stable_baselines3.common.envs import BitFlippingEnv
from torch import nn

from sb3_td3x import TD3X, preset, zoo
from tests.support import ROOT, python

TASK = ("--algo", "td3x", "--env", "Pendulum-v1")
QUICK = ("-params", "learning_starts:50", "policy_kwargs:dict(net_arch=[16])", "batch_size:16")


class Install:
    def __init__(self, folder):
        self.folder, self.interpreter = folder, folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)
        python("-m", "build", "--no-isolation", "--outdir", folder)  # The wheel is built from the source archive.
        self.pip("install", "--no-deps", "--no-index", *folder.glob("*.whl"))
        # The dependencies are borrowed. Python reads no .pth files in a folder that is added this way.
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
        (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def pip(self, *arguments):
        python("-m", "pip", "--python", self.interpreter, *arguments, cwd=self.folder)

    def run(self, *arguments, cwd=None, **variables):
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | variables
        env |= {"MPLBACKEND": "Agg", "SDL_VIDEODRIVER": "dummy", "OMP_NUM_THREADS": "1"}
        return python(*arguments, interpreter=self.interpreter, cwd=cwd or self.folder, env=env)


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    return Install(tmp_path_factory.mktemp("install"))


def test_train_continue_enjoy_record_and_plot(install):
    assert str(install.packages) in install.run("-c", "import sb3_td3x; print(sb3_td3x.__file__)").stdout
    options = ("-n", 450, "--eval-freq", 200, "--eval-episodes", 2, "--save-replay-buffer")
    output = install.run("-m", "rl_zoo3.train", *TASK, *options, *QUICK, "normalize:True").stdout
    assert str(install.packages / "sb3_td3x/hyperparams/td3x.yml") in output
    assert "Using the compiled engine" in output

    first = install.folder / "logs/td3x/Pendulum-v1_1/Pendulum-v1.zip"
    install.run("-m", "rl_zoo3.train", *TASK, *options, *QUICK, "normalize:True", "-i", first)
    assert TD3X.load(install.folder / "logs/td3x/Pendulum-v1_2/Pendulum-v1.zip")._n_updates == 400 + 450

    assert "Mean reward" in install.run("-m", "rl_zoo3.enjoy", *TASK, "-f", "logs", "--no-render", "-n", 200).stdout
    install.run("-m", "rl_zoo3.record_video", *TASK, "-f", "logs", "--no-render", "-n", 5, "-o", "videos")
    assert next((install.folder / "videos").glob("*.mp4")).stat().st_size > 1000

    runs = ("-a", "td3x", "-e", "Pendulum", "-f", "logs")
    install.run("-m", "rl_zoo3.cli", "plot_train", *runs, "-w", 1)
    assert "TD3X" in install.run("-m", "rl_zoo3.cli", "all_plots", *runs, "--no-display", "-o", "scores").stdout
    install.run("-m", "rl_zoo3.cli", "plot_from_file", "-i", "scores.pkl", "-o", "scores.png", "--format", "png")
    assert (install.folder / "scores.png").exists()


def test_own_settings_file_with_schedules(install, tmp_path):
    text = "Pendulum-v1: {policy: MlpPolicy, n_timesteps: 110, exploration_noise: lin_0.4, critic_learning_rate: 2e-3}"
    (tmp_path / "mine.yml").write_text(text)
    install.run("-m", "rl_zoo3.train", *TASK, "--conf-file", "mine.yml", cwd=tmp_path)
    model = TD3X.load(tmp_path / "logs/td3x/Pendulum-v1_1/Pendulum-v1.zip")
    assert (model.exploration_noise(0.5), model.critic_learning_rate, model._n_updates) == (0.2, 2e-3, 10)


def test_tuning_in_threads_and_training_from_a_trial(install, tmp_path):
    study = ("--storage", "study.log", "--study-name", "study", "-n", 80, "--eval-episodes", 1)
    tuning = ("-optimize", "--n-trials", 2, "--n-jobs", 2, "--no-optim-plots")
    assert (
        "finished trials:  2" in install.run("-m", "rl_zoo3.train", *TASK, *study, *tuning, *QUICK, cwd=tmp_path).stdout
    )
    install.run("-m", "rl_zoo3.train", *TASK, *study, "--trial-id", 1, cwd=tmp_path)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    trial = optuna.load_study(study_name="study", storage=storage).trials[1]
    model = TD3X.load(next(tmp_path.glob("logs/td3x/*/Pendulum-v1.zip")))
    assert (model.tau, model.gamma) == (trial.params["tau"], trial.params["gamma"])


ENTRIES = """
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 12
  gamma: 0.5
  normalize: {norm_obs: false}
  policy_kwargs: dict(net_arch=[8], activation_fn=nn.ELU, normalize_observations=True, n_critics=3)
Bits-v0:
  policy: MultiInputPolicy
  n_timesteps: 12
  replay_buffer_class: HerReplayBuffer
  replay_buffer_kwargs: dict(copy_info_dict=True, n_sampled_goal=9)
  policy_kwargs: {n_critics: 3}
"""
STUDY = ("--storage", "study.log", "--study-name", "study")


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs rl-zoo3's command in this process, and describes the model that it has trained."""
    from rl_zoo3.train import train

    def describe(model, *arguments, **options):
        names = "gamma tau batch_size n_steps policy_delay target_policy_noise exploration_noise critic_learning_rate"
        names += " policy_kwargs replay_buffer_kwargs"
        found.update({name: getattr(model, name) for name in names.split()}, learning_rate=model.lr_schedule(1))
        found["reward_gamma"] = getattr(model.get_vec_normalize_env(), "gamma", None)
        return learn(model, *arguments, **options)

    def run(task, *options):
        common = ["--algo", "td3x", "--env", task, "--conf-file", "mine.yml", "--eval-episodes", "1"]
        monkeypatch.setattr(sys, "argv", ["train", *common, *options])
        found.clear()
        train()
        return dict(found)

    zoo.register()
    found, learn = {}, TD3X.learn
    monkeypatch.setattr(TD3X, "learn", describe)
    bits = gym.envs.registration.EnvSpec("Bits-v0", BitFlippingEnv, kwargs={"n_bits": 3, "continuous": True})
    monkeypatch.setitem(gym.registry, bits.id, bits)
    monkeypatch.chdir(tmp_path)
    Path("mine.yml").write_text(ENTRIES)
    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", ["Pendulum-v1", "Bits-v0"])
def test_trial_keeps_the_entry_and_can_be_repeated_in_each_way(train, capsys, task):
    trial = train(task, *STUDY, "-optimize", "--n-trials", "1", "--no-optim-plots")
    assert trial["policy_kwargs"]["n_critics"] == 3
    assert trial["policy_kwargs"]["net_arch"] in ([64, 64], [256, 256], [400, 300])
    if task == "Bits-v0":
        assert trial["replay_buffer_kwargs"]["copy_info_dict"]
        assert trial["replay_buffer_kwargs"]["n_sampled_goal"] <= 5
    else:
        assert trial["policy_kwargs"].items() >= {"activation_fn": nn.ELU, "normalize_observations": True}.items()
        assert trial["reward_gamma"] == trial["gamma"] >= 0.95

    pattern = r"(?s)Params: \n(.*)User Attributes: \n +options: ([^\n]*)"
    lines, options = re.search(pattern, capsys.readouterr().out).groups()
    assert shlex.split(options) == ["-params", *lines.replace(": ", ":").split()]
    assert train(task, *shlex.split(options)) == trial
    assert train(task, *STUDY, "--trial-id", "0") == trial
    entries = yaml.safe_load(ENTRIES)
    entries[task] |= yaml.safe_load(lines)
    Path("mine.yml").write_text(yaml.safe_dump(entries))
    assert train(task) == trial


def test_numbers_may_be_typed_with_an_exponent_alone(train):
    entry = "policy: MlpPolicy, n_timesteps: 2e1, buffer_size: 1e3, learning_rate: 3e-4, tau: 5e-3, batch_size: 1e1"
    Path("mine.yml").write_text(f"Pendulum-v1: {{{entry}}}")
    assert train("Pendulum-v1").items() >= {"learning_rate": 3e-4, "tau": 5e-3, "batch_size": 10}.items()


@pytest.mark.filterwarnings("ignore")
def test_trial_of_the_first_release_gives_the_model_that_it_trained(train):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    params = {"horizon": 50.0, "layers": "400x300"}
    ranges = {name: optuna.distributions.CategoricalDistribution([value]) for name, value in params.items()}
    trial = optuna.trial.create_trial(params=params, distributions=ranges, value=0)
    optuna.create_study(study_name="study", storage=storage).add_trials([trial, trial])
    model = train("Pendulum-v1", *STUDY, "--trial-id", "1")
    assert (model["gamma"], model["policy_kwargs"]) == (0.98, {"net_arch": [400, 300]})


def test_start_up_imports_nothing_and_the_switch_turns_registration_off(install):
    install.run("-c", "import sys; assert '_sb3_td3x_startup' in sys.modules and 'sb3_td3x' not in sys.modules")
    code = "import rl_zoo3, sb3_td3x; print('td3x' in rl_zoo3.ALGOS); sb3_td3x.zoo.register(); print(*rl_zoo3.ALGOS)"
    before, *_, after = install.run("-c", code, SB3_TD3X_NO_ZOO="1").stdout.split()
    assert (before, after) == ("False", "td3x")


def test_start_file_names_the_hook_which_is_added_once(install):
    """Python 3.15 calls the entry point in the .start file, in place of the .pth file of the same stem."""
    (start,) = install.packages.glob("*td3x*.start")
    assert start.with_suffix(".pth").exists()
    code = f"""
import pkgutil, sys
sys.path.append({str(install.packages)!r})
before = len(sys.meta_path)
for _ in range(2):
    pkgutil.resolve_name({start.read_text().strip()!r})()
print(len(sys.meta_path) - before, *sys.meta_path[0].steps)
"""
    assert install.run("-S", "-c", code).stdout.split() == ["1", "rl_zoo3", "rl_zoo3.exp_manager"]


def test_failed_registration_says_so_once_and_spares_other_algorithms(install, tmp_path):
    (tmp_path / "sb3_td3x.py").write_text("raise RuntimeError('broken')")  # It shadows the package.
    result = install.run("-m", "rl_zoo3.train", "--algo", "td3", "--env", "Pendulum-v1", "-n", 5, cwd=tmp_path)
    assert result.stderr.count("could not register") == 1
    assert (tmp_path / "logs/td3/Pendulum-v1_1/Pendulum-v1.zip").exists()


def test_uninstalling_leaves_no_hook(tmp_path):
    install = Install(tmp_path)
    assert list(install.packages.glob("*td3x*.pth"))
    install.pip("uninstall", "--yes", "sb3-td3x")
    assert not list(install.packages.rglob("*td3x*"))


SETTINGS = yaml.safe_load((ROOT / "hyperparams/td3x.yml").read_text())


def test_settings_cover_every_mujoco_task():
    tasks = {
        name for name, spec in gym.registry.items() if "mujoco" in str(spec.entry_point) and spec.version in (4, 5)
    }
    assert SETTINGS.keys() > tasks | {"default"}
    assert SETTINGS.keys() - {"default"} <= gym.registry.keys()


def zoo_model(task, folder, **options):
    from rl_zoo3.exp_manager import ExperimentManager

    zoo.register()
    manager = ExperimentManager(Namespace(), "td3x", task, str(folder), eval_freq=0, verbose=0, **options)
    return manager.setup_experiment()[0]


def test_noise_may_be_auto_and_the_recency_bias_a_schedule(tmp_path):
    settings = {"exploration_noise": "auto", "recency_bias": {"start": 0, "end": 3}}
    model = zoo_model("Pendulum-v1", tmp_path, hyperparams=settings)
    model.save(tmp_path / "model")
    loaded = TD3X.load(tmp_path / "model")
    assert (loaded.exploration_noise, loaded.recency_bias(0.5)) == ("auto", 1.5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("task", ["HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4", "Humanoid-v4"])
def test_measured_entries_are_the_strong_preset(task, tmp_path):
    models = zoo_model(task, tmp_path), TD3X("MlpPolicy", task, **preset("strong"))
    entry, strong = ({name: repr(getattr(model, name)) for name in preset("strong")} for model in models)
    assert entry == strong


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("task", sorted(SETTINGS.keys() - {"default", "Pusher-v4"}))  # Pusher-v4 needs MuJoCo 2.
def test_each_entry_builds_a_compiled_model(task, tmp_path):
    model = zoo_model(task, tmp_path)
    assert model.learn(3).engine_name == "compiled"
    model.env.close()
