"""The trust region, which lets a working controller go on learning without a bad spell.

The actor is tied to an anchor: its own target, which then moves very slowly. So the policy that acts is never far from
one that the critics have had time to judge.
"""

import math
from dataclasses import dataclass

DEFAULT_RADIUS = 0.05  # After offline learning. The critics know Q's slope only about as far as exploration reaches.
HELD_UPDATES = 3000  # At first only the critics learn: they have yet to see what other actions do on this plant.
ANCHOR_UPDATES = 3000  # The anchor moves by one radius in about this many updates.
# Adam's steps shake an actor, and a controller with integral action turns the least bias into a lasting error. So an
# anchored actor learns at a lower rate: this share of it online, and offline one that falls to 0.
RATE_SHARE = 0.1


def cloning_rate(rate: float, progress_remaining: float) -> float:
    return rate * min(2 * progress_remaining, 1)


@dataclass
class TrustRegion:
    after_offline: bool = False
    updates: int = 0  # Made within it, since the last offline ones or since the buffer was empty.

    def radius(self, setting: float | None) -> float | None:
        """None if there is no region."""
        if setting is None:
            return DEFAULT_RADIUS if self.after_offline else None
        return None if setting == math.inf else setting

    def holds_actor(self) -> bool:
        return self.updates < HELD_UPDATES
