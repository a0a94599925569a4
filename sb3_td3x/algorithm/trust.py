"""The trust region, which lets a working controller go on learning without a bad spell.

The actor is tied to an anchor: its own target, which then moves very slowly. So the policy that acts is never far from
one that the critics have had time to judge.
"""

import math
from dataclasses import dataclass

LEAST_RADIUS = 0.05  # After offline learning. The critics know Q's slope only about as far as exploration reaches.
HELD_UPDATES = 3000  # At first only the critics learn, if they have yet to see what other actions do on this plant.
ANCHOR_UPDATES = 2000  # The anchor moves by one radius in about this many updates.
FULL_RATE_RADIUS = 0.25

# Adam's steps shake an actor, and a controller with integral action turns the least bias into a lasting error. So an
# anchored actor learns at less than the set rate.


def offline_rate(rate: float, progress_remaining: float) -> float:
    return rate * min(2 * progress_remaining, 1)


def online_rate(rate: float, radius: float) -> float:
    return rate * min(radius / FULL_RATE_RADIUS, 1)


@dataclass
class TrustRegion:
    explored: float | None = None  # The radius that the log allowed, after offline learning.
    updates: int = 0  # Made within the region, since the last offline ones or since the buffer was empty.

    def radius(self, setting: float | None) -> float | None:
        """None if there is no region."""
        if setting is None:
            return None if self.explored is None else max(LEAST_RADIUS, 2 * self.explored)
        return None if setting == math.inf else setting

    def holds_actor(self) -> bool:
        return self.updates < HELD_UPDATES and (self.explored or 0) < LEAST_RADIUS
