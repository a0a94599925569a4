"""A change to the algorithm, as a user of TD3X would write it."""

from typing import override

from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import Tensor

from sb3_td3x import Rule


class Smooth(Rule):
    replayable = True

    @override
    def actor_loss(self, batch: ReplayBufferSamples) -> Tensor:
        change = self.actor(batch.observations) - self.actor(batch.next_observations)
        return super().actor_loss(batch) + 0.1 * change.square().mean()


class SmoothCallByCall(Smooth):
    """The claim to be replayable is not inherited."""
