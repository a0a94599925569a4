import numpy as np
import pytest
import torch
from torch import nn

from sb3_td3x.engines.compiled import program, workspace

GUARD = np.uint32(0x7FC0BEEF)  # A NaN, so that reading it spoils the result as surely as writing over it shows.
MARGIN = 512


class Guarded:
    def __init__(self):
        self.blocks = []

    def allocate(self, size):
        self.blocks.append(np.full(size + 2 * MARGIN, GUARD))
        inside = self.blocks[-1][MARGIN:-MARGIN].view(np.float32)
        inside[:] = 0
        return inside

    def tensor(self, values):
        inside = self.allocate(values.size).reshape(values.shape)
        inside[...] = values
        return nn.Parameter(torch.from_numpy(inside))

    def intact(self):
        return all((block[:MARGIN] == GUARD).all() and (block[-MARGIN:] == GUARD).all() for block in self.blocks)


@pytest.fixture
def memory(monkeypatch):
    """Surrounds all the engine's memory with guard values, and shares even the least work between threads."""
    guarded = Guarded()
    monkeypatch.setattr(workspace, "allocate", guarded.allocate)
    monkeypatch.setattr(program, "LEAST_WORK", 1)
    monkeypatch.setattr(program, "CORES", 8)
    yield guarded
    assert guarded.intact()
