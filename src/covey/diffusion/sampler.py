"""The sampler role for diffusion.

One thread denoises the draws in turn, a group at a time, while the event loop scores the groups that are done. A batch
never mixes prompts, so no text is ever padded or masked.
"""

import asyncio
import contextvars
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey import devices
from covey.diffusion.chance import Chance, window_size
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.families import Family
from covey.diffusion.prompts import Encoder, Prompt, Wording
from covey.diffusion.samples import DiffusionGroup, DiffusionSample, batches
from covey.diffusion.sde import Schedule
from covey.errors import RunError
from covey.recipe import Recipe
from covey.recipe.diffusion import DenoisingSettings
from covey.training.weights import load_into, trained_parameters
from covey.types import Column, Draw, Group, Weights

PIXELS_PER_DECODE = 2**20  # a VAE's activations are far larger than a transformer's


def schedule_of(family: Family, settings: DenoisingSettings, device: torch.device) -> Schedule:
    return Schedule(family.sigmas(settings).to(device, torch.float32), settings.sde, settings.noise_level)


class _Paths(NamedTuple):
    """Of a batch of images. All but `final` are by image and then by position in its window."""

    final: Tensor
    latents: Tensor  # before each noisy step, and after the last
    means: Tensor
    logprobs: Tensor


class DiffusionSampler:
    def __init__(
        self,
        recipe: Recipe,
        denoiser: Denoiser,
        vae: Any,
        wording: Wording,
        encoder: Encoder,
        batch_size: int,
        explorer: Denoiser | None = None,
    ) -> None:
        """`explorer` draws the training images, if another policy than the trained one is to."""
        self._recipe, self._denoiser, self._explorer, self._vae = recipe, denoiser, explorer or denoiser, vae
        self._wording, self._encoder, self._batch_size = wording, encoder, batch_size
        self._thread = ThreadPoolExecutor(1, "covey-sampler")
        self._version = 0

    async def sample(self, draw: Draw) -> DiffusionGroup:
        self._encoder.expect(draw.row)
        await asyncio.sleep(0)  # the step's other draws now arrive, and one visit of the encoder serves them all
        cancelled = threading.Event()
        in_context = contextvars.copy_context().run  # the compiler's settings live there
        try:
            return await asyncio.wrap_future(self._thread.submit(in_context, self._sample, draw, cancelled))
        finally:
            cancelled.set()

    def load(self, weights: Weights) -> None:
        load_into(trained_parameters(self._denoiser.transformer), weights.tensors)
        self._version = weights.version

    def release(self) -> None:
        """It holds no working memory between draws."""

    @torch.no_grad()
    def _sample(self, draw: Draw, cancelled: threading.Event) -> DiffusionGroup:
        recipe, family = self._recipe, self._denoiser.family
        settings = recipe.val_denoising.over(recipe.denoising) if draw.validation else recipe.denoising
        seed = recipe.val_denoising.seed if draw.validation else recipe.seed
        chance = Chance(settings, family.latent_shape(settings), seed, draw, self._version + 1)
        prompt = self._encoder.encode(draw.row)
        with devices.current(self._denoiser.device):
            parts = [self._denoise(prompt, chance, part, cancelled) for part in batches(draw.n, self._batch_size)]
            paths = _Paths(*map(torch.cat, zip(*parts, strict=True)))
            pixels = self._decode(paths.final, settings)

        text, members = self._wording.positive(draw.row), range(draw.n)
        if draw.validation:
            samples = [DiffusionSample(text, image) for image in pixels]
            return Group(draw, samples, {Column.MASK: torch.zeros(draw.n, 0, dtype=torch.bool)})
        if recipe.diffusion.trains_on_steps:
            latents, starts = paths.latents.cpu(), [chance.window_start(member) for member in members]
            columns = {Column.SAMPLER_LOGPROB: paths.logprobs.cpu(), Column.SAMPLER_MEAN: paths.means.cpu()}
        else:
            latents, starts, columns = paths.final[:, None].cpu(), [0] * draw.n, {}
        mask = torch.ones(draw.n, max(1, paths.logprobs.shape[1]), dtype=torch.bool)
        samples = [DiffusionSample(text, pixels[m], prompt, latents[m], starts[m]) for m in members]
        return Group(draw, samples, {**columns, Column.MASK: mask, Column.VERSION: mask * self._version})

    def _denoise(self, prompt: Prompt, chance: Chance, part: slice, cancelled: threading.Event) -> _Paths:
        settings, members, is_validation = chance.settings, range(part.start, part.stop), chance.draw.validation
        denoiser = self._denoiser if is_validation else self._explorer
        device, prompt = denoiser.device, denoiser.place(prompt)
        schedule = schedule_of(denoiser.family, settings, device)
        is_noisy = settings.noise_level and (is_validation or self._recipe.diffusion.trains_on_steps)
        size, starts = window_size(settings) if is_noisy else 0, [chance.window_start(member) for member in members]

        latents = torch.stack([chance.first_latent(member) for member in members]).to(device)
        kept, means = (latents.new_zeros(len(members), count, *chance.shape) for count in (size + 1, size))
        logprobs = latents.new_zeros(len(members), size)
        for step in range(settings.steps):
            if cancelled.is_set():
                raise CancelledError
            steps = torch.full([len(members)], step, device=device)
            velocity = denoiser.predict(latents, schedule.sigmas[steps], prompt, settings.guidance)
            following = schedule.euler(steps, latents, velocity)
            if positions := {row: step - start for row, start in enumerate(starts) if 0 <= step - start < size}:
                noise = torch.zeros(latents.shape)
                for row, position in positions.items():
                    noise[row] = chance.noise(members[row], position)
                rows, at = devices.upload(torch.tensor([[*positions], [*positions.values()]]), device)
                # On the whole batch, as the trainer will do it: a reduction's rounding depends on its shape.
                transition = schedule.transition(steps, latents, velocity)
                following[rows] = transition.sample(devices.upload(noise, device))[rows]
                kept[rows, at], kept[rows, at + 1] = latents[rows], following[rows]
                means[rows, at], logprobs[rows, at] = transition.mean[rows], transition.logprob(following)[rows]
            latents = following
        return _Paths(latents, kept, means, logprobs)

    def _decode(self, latents: Tensor, settings: DenoisingSettings) -> Tensor:
        size = max(1, PIXELS_PER_DECODE // (settings.frames * settings.height * settings.width))
        images = []
        for part in latents.split(size):
            decoded = self._denoiser.family.decode(self._vae, part).float()
            if not decoded.isfinite().all():  # as bytes it would be a black picture, with a score
                raise RunError(
                    f"After {self._version} steps of training, the model drew a picture that is not finite. "
                    "Try a lower optimizer.lr, or system.dtype=float32."
                )
            images.append(((decoded / 2 + 0.5).clamp(0, 1) * 255).round().byte().cpu())
        return torch.cat(images)
