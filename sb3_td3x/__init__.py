"""TD3 for Stable-Baselines3, with a compiled CPU engine."""

from sb3_td3x import zoo
from sb3_td3x.algorithm.rule import Rule
from sb3_td3x.callbacks.resume import ResumeCallback
from sb3_td3x.callbacks.value_bias import ValueBiasCallback
from sb3_td3x.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, TD3XPolicy
from sb3_td3x.presets import preset
from sb3_td3x.td3x import TD3X

__version__ = "0.2.0"
__all__ = [
    "TD3X",
    "CnnPolicy",
    "MlpPolicy",
    "MultiInputPolicy",
    "ResumeCallback",
    "Rule",
    "TD3XPolicy",
    "ValueBiasCallback",
    "preset",
    "zoo",
]
