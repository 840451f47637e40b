"""Wan, from text to video: Wan2.1, and Wan2.2's TI2V-5B."""

import copy
import functools
import logging
import math
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor, nn

from covey.diffusion.families.family import Family, Text, check_size
from covey.diffusion.source import Pipeline, Source, Transformer
from covey.errors import UserError
from covey.recipe.diffusion import DenoisingSettings

logger = logging.getLogger(__name__)


class Wan(Family):
    pipeline_class = "WanPipeline"
    kept_in_float32 = ("vae",)
    is_video = True

    def __init__(self, source: Source) -> None:
        if source.has("transformer_2") or source.index.get("boundary_ratio") is not None:
            raise UserError(
                f"{source.path} splits its steps between two transformers, as Wan2.2-T2V-A14B does, and covey trains "
                "one. Set model.path to a Wan2.1 text-to-video model, or to Wan2.2-TI2V-5B."
            )
        super().__init__(source)
        self.tokenizer, self.scheduler = source.load("tokenizer"), _euler_scheduler(source)
        vae = source.skeleton("vae").config
        self._frames_per_latent, self.pixels_per_latent = vae.scale_factor_temporal, vae.scale_factor_spatial

    def latent_shape(self, settings: DenoisingSettings) -> tuple[int, ...]:
        config, scale = self.skeleton.config, self.pixels_per_latent
        check_size(settings, multiple=math.lcm(*config.patch_size[1:]) * scale, is_video=True)
        frames = _latent_frames(settings.frames, self._frames_per_latent)
        return config.in_channels, frames, settings.height // scale, settings.width // scale

    def num_tokens(self, settings: DenoisingSettings) -> int:
        return math.prod(self.latent_shape(settings)[1:]) // math.prod(self.skeleton.config.patch_size)

    def sigmas(self, settings: DenoisingSettings) -> Tensor:
        scheduler = copy.deepcopy(self.scheduler)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / settings.steps, settings.steps))
        return scheduler.sigmas

    def encode(self, pipeline: Pipeline, prompt: str, max_length: int, device: torch.device) -> Text:
        """Padded with zeros to `max_length`. The model was trained to see them."""
        states, _ = pipeline.encode_prompt(
            prompt, do_classifier_free_guidance=False, max_sequence_length=max_length, device=device
        )
        return Text(states[0])

    def velocity(self, transformer: Transformer, latents: Tensor, sigma: Tensor, text: Text) -> Tensor:
        # TI2V-5B's pipeline gives each token a timestep (`expand_timesteps`). With no first frame to hold clean they
        # are all equal, so one for each video gives the same velocity, and spares a modulation for every token.
        (velocity,) = transformer(
            hidden_states=latents,
            encoder_hidden_states=text.states.expand(len(latents), -1, -1),
            timestep=sigma * self.scheduler.config.num_train_timesteps,
            return_dict=False,
        )
        return velocity

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        mean, std = (latents.new_tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
        return vae.decode((latents * std + mean).to(vae.dtype)).sample.transpose(1, 2)

    def blocks(self, transformer: Transformer) -> list[nn.Module]:
        return list(transformer.blocks)


def _euler_scheduler(source: Source) -> Any:
    """With the shift of the checkpoint's own, which is UniPC. A step that draws on earlier ones cannot be replayed."""
    own, euler = source.load("scheduler"), diffusers.FlowMatchEulerDiscreteScheduler
    shift = own.config.get("shift" if isinstance(own, euler) else "flow_shift")
    if shift is None:
        raise UserError(
            f"{source.path} has a {type(own).__name__}, which gives no shift for a flow's schedule. "
            "Save the pipeline with its original UniPCMultistepScheduler."
        )
    return euler(own.config.num_train_timesteps, shift=shift)


@functools.cache  # so that it warns once
def _latent_frames(frames: int, stride: int) -> int:
    """The first holds one frame, and each of the others `stride`. Other counts round as in the stock pipeline."""
    count = frames // stride + 1
    if (drawn := 1 + stride * (count - 1)) != frames:
        logger.warning(f"Wan draws one frame more than a multiple of {stride}, so it will draw {drawn}, not {frames}.")
    return count
