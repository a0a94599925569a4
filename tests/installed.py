"""What a user does first with an installed wheel. ``make wheel-check`` runs this on the newest Python."""

import subprocess
import sys
from pathlib import Path

import sb3_td3x
from sb3_td3x import TD3X


def run(*arguments):
    subprocess.run([sys.executable, "-m", *arguments], check=True, stdout=subprocess.DEVNULL)


assert Path(sb3_td3x.__file__).is_relative_to(sys.prefix)
task = ("--algo", "td3x", "--env", "Pendulum-v1")
run("rl_zoo3.train", *task, "-n", "600", "-params", "learning_starts:100")
run("rl_zoo3.enjoy", *task, "-f", "logs", "--no-render", "-n", "200")
run("sb3_td3x", "export", "logs/td3x/Pendulum-v1_1", "policy.onnx")
model = TD3X.load("logs/td3x/Pendulum-v1_1/Pendulum-v1.zip")
assert (model.engine_name, model._n_updates) == ("compiled", 500)
assert Path("policy.onnx").stat().st_size
print(f"The wheel trains, evaluates and exports on Python {sys.version.split()[0]}.")
