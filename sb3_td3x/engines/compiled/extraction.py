"""Features extractors in a recording. They are the user's code, so each replay calls them, between its programs."""

from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor
from torch.autograd.function import Function

from sb3_td3x.engines.compiled.recorder import Recorder
from sb3_td3x.observations.parts import each, parts


class Extraction:
    """One call of an extractor. Making it runs none of the extractor's code.

    :param extract: gives ``width`` features for each observation
    :param parameters: those that gradients are to reach
    """

    def __init__(
        self,
        recorder: Recorder,
        extract: Callable[[Any], Tensor],
        observations: Any,
        width: int,
        parameters: list[Tensor],
    ) -> None:
        self._extract, self._observations = extract, each(recorder.lasting, observations)
        given = [*parts(self._observations).values()]
        self._features, self.gradient = (recorder.blank((len(given[0]), width)) for _ in range(2))
        self._parameters = parameters if torch.is_grad_enabled() else []
        self.result: Tensor | None = None  # Of the present replay, with its graph.
        recorder.call(self._run, given)

    def features(self, recorder: Recorder) -> Tensor:
        """What the recording goes on with. A backward pass fills ``gradient``, and adds to ``recorder.reached``."""
        return _Features.apply(self, recorder, *self._parameters) if self._parameters else self._features

    def _run(self) -> None:
        copies = each(torch.clone, self._observations)  # The extractor may keep them.
        with torch.set_grad_enabled(bool(self._parameters)):
            result = self._extract(copies)
        self.result = result if result.requires_grad else None
        if result.shape != self._features.shape:
            raise RuntimeError(
                f"The features extractor gave shape {tuple(result.shape)}, and the networks take "
                f"{tuple(self._features.shape)}. Check its features_dim."
            )
        self._features.copy_(result.detach())
        for original, copy in zip(parts(self._observations).values(), parts(copies).values(), strict=True):
            if copy._version:  # It has changed them in place, which the calls after it would see.
                original.copy_(copy.detach())


def gradients(extractions: Sequence[Extraction], parameters: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """In a replay: carry the gradients of some extractions' features on to the parameters."""
    pairs = [(one.result, one.gradient) for one in extractions if one.result is not None]
    if not pairs:
        return [None] * len(parameters)
    results, slopes = zip(*pairs, strict=True)
    return torch.autograd.grad(results, parameters, slopes, allow_unused=True)


class _Features(Function):
    @staticmethod
    @override
    def forward(ctx: Any, extraction: Extraction, recorder: Recorder, *_: Tensor) -> Tensor:
        ctx.extraction, ctx.recorder = extraction, recorder
        return extraction._features.clone()

    @staticmethod
    @override
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        if ctx.recorder.reached is None:
            ctx.recorder.refuse("it takes the gradient of an extractor's parameters itself")
        ctx.extraction.gradient.copy_(gradients[0])
        ctx.recorder.reached.append(ctx.extraction)
        return (None,) * len(ctx.needs_input_grad)
