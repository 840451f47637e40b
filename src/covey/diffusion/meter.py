"""Counting the arithmetic of a trainer's passes, for `perf/mfu/actor`."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from covey import devices
from covey.diffusion.families import Text

TEXT_LENGTHS = (16, 32, 48)  # attention is quadratic in the length, so three tell the cost of any
ATTENTION_BACKWARD = 2.5  # for each operation of its forward pass


class Meter:
    """Three passes are counted at the start, and the rest are scaled from those by the sizes of their inputs."""

    def __init__(self, model: nn.Module, one_pass: Callable[[Text], object], latents: Tensor, text: Text) -> None:
        """`one_pass` runs the model on `latents`. It must not be compiled yet."""
        texts = (text._replace(states=text.states[:1].repeat(length, 1)) for length in TEXT_LENGTHS)
        counts = np.array([_operations(one_pass, each) for each in texts], float) / len(latents)
        weights = list(model.parameters())
        # A backward pass goes through every weight once, and through a trained one again.
        backward = 1 + sum(w.numel() for w in weights if w.requires_grad) / sum(w.numel() for w in weights)
        self._forward = np.polyfit(TEXT_LENGTHS, counts.sum(1), 2).tolist()
        self._backward = np.polyfit(TEXT_LENGTHS, counts @ (backward, ATTENTION_BACKWARD), 2).tolist()
        self._latent_size = latents[0].numel()
        self.total, self.peak = 0.0, devices.peak_flops(latents.device, latents.dtype)

    def count(self, velocity: Tensor, texts: Sequence[Text]) -> None:
        """A forward pass for each text, and its backward pass if that ever runs. Recomputing is not counted."""
        forward, backward = (self._scaled(costs, velocity, texts) for costs in (self._forward, self._backward))
        self.total += forward

        def count_backward(_: Tensor) -> None:
            self.total += backward

        velocity.register_hook(count_backward)

    def _scaled(self, costs: Sequence[float], velocity: Tensor, texts: Sequence[Text]) -> float:
        per_square, per_token, per_latent = costs
        of_texts = sum(per_square * len(text.states) ** 2 + per_token * len(text.states) for text in texts)
        return len(velocity) * of_texts + len(texts) * per_latent * velocity.numel() / self._latent_size


@torch.no_grad()
def _operations(one_pass: Callable[[Text], object], text: Text) -> tuple[int, int]:
    """In products with the weights, and in attention."""
    with FlopCounterMode(display=False) as counter:
        one_pass(text)
    in_attention = sum(count for name, count in counter.get_flop_counts()["Global"].items() if "attention" in str(name))
    return counter.get_total_flops() - in_attention, in_attention
