"""Running normalisation. That of observations is part of the policy, so it is saved and exported with the weights."""

import math
from typing import Any, override

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_td3x.engines.ownership import no_sharing
from sb3_td3x.observations.parts import chunks, from_parts, parts, space_parts

LIMIT = 10.0  # In standard deviations. It bounds the input from a value that has hardly varied before.
# A spread below these is rounding, and is not magnified: a share of the mean, and an absolute size.
LEAST_RELATIVE_SPREAD, LEAST_SPREAD = np.array(1e-6), np.array(1e-12)


def is_vector(space: spaces.Space) -> bool:
    """Whether SB3 hands a network this space's values as they are, and not as pixels or one-hot codes."""
    return isinstance(space, spaces.Box | spaces.MultiBinary) and not is_image_space(space)


def vector_shapes(space: spaces.Space) -> dict[str | None, Any]:
    """The shapes of the parts of an observation that can be normalised."""
    return {key: part.shape for key, part in space_parts(space).items() if is_vector(part)}


def _accept_float_sums(_module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Format 1 holds the sums as float64."""
    if (sums := state.get(f"{prefix}sums")) is not None and sums.is_floating_point():
        state[f"{prefix}sums"] = sums.double().view(torch.int64)


class Normalizer(nn.Module):
    """``clip((x - mean) * scale, -LIMIT, LIMIT)`` on the vector parts of observations.

    The statistics lie flat, with the parts end to end. They change in ``update`` alone, whatever the training mode.
    A value that has never varied has the scale 0, since the networks have learnt nothing about it.

    :param actor_space: if it has only some of the parts, ``of_actor`` is a normaliser for those, updated with this one
    """

    mean: Tensor
    scale: Tensor
    # The first x, and with d = x - first, the sums of 1, d and d ** 2. They are float64 values held in the bits of
    # integers, which every device has, and which ``module.float()`` leaves alone.
    sums: Tensor

    def __init__(self, observation_space: spaces.Space, actor_space: spaces.Space | None = None) -> None:
        super().__init__()
        self.shapes = vector_shapes(observation_space)
        self.slices, size = {}, 0
        for key, shape in self.shapes.items():
            self.slices[key] = slice(size, size := size + math.prod(shape))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("sums", torch.zeros(4, size, dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_accept_float_sums)
        self.of_actor: Normalizer | None = None
        if actor_space is not None and actor_space is not observation_space and vector_shapes(actor_space):
            self.of_actor = Normalizer(actor_space)

    @override
    def forward(self, observations: Any) -> Any:
        result = dict(parts(observations))
        for key, place in self.slices.items():
            mean, scale = (values[place].view(self.shapes[key]) for values in (self.mean, self.scale))
            result[key] = ((result[key] - mean) * scale).clamp(-LIMIT, LIMIT)
        return from_parts(result)

    def is_blank(self) -> bool:
        return not self.sums.numpy(force=True)[1, 0]

    def update(self, observations: Any) -> None:
        """Count a batch of NumPy observations in."""
        if self._modules and self.of_actor is not None:
            self.of_actor.update(observations)
        given, buffers = parts(observations), self._buffers
        columns = [given[key].reshape(-1, place.stop - place.start) for key, place in self.slices.items()]
        rows = columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)
        if not len(rows):
            return
        with no_sharing:
            bits = buffers["sums"].numpy(force=True).copy()  # type: ignore[union-attr]
            mean, scale = _counted_in(bits.view(np.float64), rows)
            for name, values in (("sums", bits), ("mean", mean), ("scale", scale)):
                buffers[name].copy_(torch.from_numpy(values))  # type: ignore[union-attr]


def _counted_in(sums: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add some rows to the sums, and give the new mean and scale."""
    first, counts, totals, squares = sums[0], sums[1], sums[2], sums[3]
    if not counts[0]:
        first[:] = rows[0]
    if len(rows) == 1:  # Every step of a single env comes here.
        distance = rows[0].astype(np.float64) - first
        totals += distance
        squares += distance * distance
    else:
        for distances in chunks(rows):
            distances -= first
            totals += np.add.reduce(distances)
            squares += np.add.reduce(distances * distances)
    counts.fill(counts[0] + len(rows))
    shift, mean_square = totals / counts, squares / counts
    mean = first + shift
    least = LEAST_RELATIVE_SPREAD * abs(mean) + LEAST_SPREAD
    scale = np.sign(mean_square) / np.sqrt(np.maximum(mean_square - shift * shift, least * least))
    return mean.astype(np.float32), scale.astype(np.float32)


class NormalizedExtractor(BaseFeaturesExtractor):
    """A features extractor behind a normaliser. All of a policy's networks share the one normaliser."""

    def __init__(self, normalizer: Normalizer, extractor: BaseFeaturesExtractor) -> None:
        super().__init__(extractor._observation_space, extractor.features_dim)
        self.normalizer, self.extractor = normalizer, extractor

    @override
    def forward(self, observations: Any) -> Tensor:
        return self.extractor(self.normalizer(observations))
