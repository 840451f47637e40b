"""The sampler role for diffusion.

One thread queues the draws' work on the device, a group at a time, and does not wait for the results. Another collects
each group as it arrives, and the event loop scores it. A batch never mixes prompts.
The weights change only between two groups.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from covey import devices
from covey.diffusion.chance import Chance, window_size
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.gate import Gate
from covey.diffusion.memory import TOKENS_PER_PLAIN_PASS, Passes
from covey.diffusion.prompts import Encoder
from covey.diffusion.samples import DiffusionGroup, DiffusionSample, as_jpeg, batches
from covey.diffusion.walk import Walk, Window
from covey.errors import RunError
from covey.recipe import Recipe
from covey.recipe.diffusion import DenoisingSettings
from covey.training.weights import load_into, trained_parameters
from covey.types import Column, Draw, Group, Weights

PIXELS_PER_DECODE = 2**20  # a VAE's activations are far larger than a transformer's


def as_explorers(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Under the names that they travel by, beside the trained policy's."""
    return ((f"explorer/{name}", tensor) for name, tensor in tensors)


def plain_batch_size(recipe: Recipe, num_tokens: int) -> int:
    """For the steps that are not trained, of images with this many tokens."""
    return recipe.system.sampler_images or max(1, TOKENS_PER_PLAIN_PASS // num_tokens)


def trained_batch_size(recipe: Recipe, trainers_size: int) -> int:
    """Never more than the trainer's: a larger size rounds differently, so it would cost an old pass."""
    return min(recipe.system.sampler_images or trainers_size, trainers_size)


class DiffusionSampler:
    def __init__(
        self,
        recipe: Recipe,
        denoiser: Denoiser,
        vae: Any,
        encoder: Encoder,
        passes: Passes,
        explorer: Denoiser | None = None,
    ) -> None:
        """`explorer` draws the training images, if another policy than the trained one is to."""
        self._recipe, self._denoiser, self._explorer, self._vae = recipe, denoiser, explorer or denoiser, vae
        self._encoder, self._passes = encoder, passes
        self._thread, self._gate = ThreadPoolExecutor(1, "covey-sampler"), Gate()
        self._context = contextvars.copy_context()  # the compiler's settings live there
        self._version = 0

    @property
    def encoder_bytes(self) -> int:
        """What the text encoder takes of the device while it visits."""
        return self._encoder.nbytes

    async def sample(self, draw: Draw) -> DiffusionGroup:
        self._encoder.expect(draw.row)
        await asyncio.sleep(0)  # the step's other draws now arrive, and one visit of the encoder serves them all
        cancelled = threading.Event()
        try:
            collect = await asyncio.wrap_future(self._thread.submit(self._context.run, self._in_turn, draw, cancelled))
            return await asyncio.to_thread(collect)
        finally:
            self._gate.cancel(cancelled)

    def pause(self) -> None:
        self._gate.shut()

    def load(self, weights: Weights) -> None:
        self._gate.shut()
        places: dict[str, Tensor] = {**trained_parameters(self._denoiser.transformer)}
        if self._explorer is not self._denoiser:
            places.update(as_explorers(trained_parameters(self._explorer.transformer).items()))
        load_into(places, weights.tensors)
        self._version = weights.version
        self._gate.open()

    def release(self) -> None:
        """It holds no working memory between draws."""

    def _in_turn(self, draw: Draw, cancelled: threading.Event) -> Callable[[], DiffusionGroup]:
        with self._gate.drawing(cancelled):
            return self._start(draw, cancelled)

    def _step_of(self, draw: Draw) -> int:
        """The one that it is for. Which weights a batch that is drawn ahead will meet is a matter of timing."""
        train = self._recipe.train
        return draw.index // train.prompts_per_step + 1 if train.max_lag and draw.index >= 0 else self._version + 1

    @torch.no_grad()
    def _start(self, draw: Draw, cancelled: threading.Event) -> Callable[[], DiffusionGroup]:
        """The function waits for the device, and returns the group."""
        recipe, denoiser = self._recipe, self._denoiser if draw.validation else self._explorer
        settings = recipe.val_denoising.over(recipe.denoising) if draw.validation else recipe.denoising
        seed = recipe.val_denoising.seed if draw.validation else recipe.seed
        chance = Chance(settings, denoiser.family.latent_shape(settings), seed, draw, self._step_of(draw))
        version, (text, prompt) = self._version, self._encoder.encode(draw.row)
        with devices.current(denoiser.device):
            walk = Walk(denoiser, prompt, chance, cancelled)
            starts, window = self._denoise(walk, chance)
            pixels = self._decode(walk.latents, settings)
            downloads = [devices.download(tensor) for tensor in window or [walk.latents[:, None]]]

        def collect() -> DiffusionGroup:
            images = pixels()
            jpegs = [as_jpeg(image) if image.ndim == 3 else None for image in images]  # while the device is busy
            if draw.validation:
                samples = [DiffusionSample(text, images[m], jpeg=jpegs[m]) for m in range(draw.n)]
                return Group(draw, samples, {Column.MASK: torch.zeros(draw.n, 0, dtype=torch.bool)})
            latents, *rest = (arrived().clone() for arrived in downloads)  # out of pinned memory, which is scarce
            columns = dict(zip([Column.SAMPLER_MEAN, Column.SAMPLER_LOGPROB], rest, strict=False))
            mask = torch.ones(draw.n, max(1, latents.shape[1] - 1), dtype=torch.bool)
            samples = [DiffusionSample(text, images[m], prompt, latents[m], starts[m], jpegs[m]) for m in range(draw.n)]
            return Group(draw, samples, {**columns, Column.MASK: mask, Column.VERSION: mask * version})

        return collect

    def _denoise(self, walk: Walk, chance: Chance) -> tuple[list[int], Window | None]:
        """Where each image's window starts, and the window if it is to be trained on."""
        recipe, settings, draw = self._recipe, chance.settings, chance.draw
        batch_size = plain_batch_size(recipe, self._denoiser.family.num_tokens(settings))
        starts, window = [0] * draw.n, None
        if settings.noise_level and (draw.validation or recipe.diffusion.trains_on_steps):
            starts, size = [chance.window_start(member) for member in range(draw.n)], window_size(settings)
            walk.advance(starts, batch_size)
            if draw.validation:
                walk.advance([start + size for start in starts], batch_size, noisy=True)
            else:
                parts = batches(draw.n, trained_batch_size(recipe, self._passes.batch_size))
                window = Window(*map(torch.cat, zip(*(walk.trained_steps(part, size) for part in parts), strict=True)))
        walk.advance([settings.steps] * draw.n, batch_size)
        return starts, window

    def _decode(self, latents: Tensor, settings: DenoisingSettings) -> Callable[[], Tensor]:
        size = max(1, PIXELS_PER_DECODE // (settings.frames * settings.height * settings.width))
        images, checks, version = [], [], self._version
        for part in latents.split(size):
            decoded = self._denoiser.family.decode(self._vae, part).float()
            checks.append(devices.download(decoded.isfinite().all()))
            images.append(devices.download(((decoded / 2 + 0.5).clamp(0, 1) * 255).round().byte()))

        def pixels() -> Tensor:
            if not all(is_finite() for is_finite in checks):  # as bytes it would be a black picture, with a score
                raise RunError(
                    f"After {version} steps of training, the model drew a picture that is not finite. "
                    "Try a lower optimizer.lr, or system.dtype=float32."
                )
            return torch.cat([arrived() for arrived in images])

        return pixels
