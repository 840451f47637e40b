"""Counting the arithmetic of a trainer's passes, for `perf/mfu/actor`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from covey import devices
from covey.diffusion.families import Text


class Meter:
    """Two passes are counted at the start, and the rest are scaled from those by the sizes of their inputs."""

    def __init__(self, model: nn.Module, one_pass: Callable[[Text], object], latents: Tensor, text: Text) -> None:
        """`one_pass` runs the model on `latents`. It must not be compiled yet."""
        once, twice = (_operations(one_pass, text._replace(states=text.states.repeat(n, 1))) for n in (1, 2))
        self._per_text_token = (twice - once) / len(latents) / len(text.states)
        self._per_element = (2 * once - twice) / latents.numel()
        weights = list(model.parameters())
        # A backward pass goes through every weight once, and through a trained one again.
        self._backward = 1 + sum(w.numel() for w in weights if w.requires_grad) / sum(w.numel() for w in weights)
        self.total, self.peak = 0.0, devices.peak_flops(latents.device, latents.dtype)

    def count(self, velocity: Tensor, texts: Sequence[Text]) -> None:
        """A forward pass for each text, and its backward pass if that ever runs. Recomputing is not counted."""
        per_text = [self._per_text_token * len(velocity) * len(text.states) for text in texts]
        forward = sum(per_text) + len(texts) * self._per_element * velocity.numel()
        self.total += forward

        def count_backward(_: Tensor) -> None:
            self.total += self._backward * forward

        velocity.register_hook(count_backward)


@torch.no_grad()
def _operations(one_pass: Callable[[Text], object], text: Text) -> int:
    with FlopCounterMode(display=False) as counter:
        one_pass(text)
    return counter.get_total_flops()
