"""Stable Diffusion 3 and 3.5, with or without T5."""

import copy
from typing import Any

import diffusers
import torch
from torch import Tensor

from covey.diffusion.families.family import Family, Text, check_size, dynamic_shift
from covey.diffusion.source import Pipeline, Source, Transformer
from covey.errors import UserError
from covey.recipe.diffusion import DenoisingSettings
from covey.training.pretrained import quietly


class StableDiffusion3(Family):
    pipeline_class = "StableDiffusion3Pipeline"
    encoders = ("text_encoder", "text_encoder_2", "text_encoder_3")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.tokenizer, self.scheduler = source.load("tokenizer"), source.load("scheduler")
        self.pixels_per_latent = 2 ** (len(source.skeleton("vae").config.block_out_channels) - 1)
        if not isinstance(self.scheduler, diffusers.FlowMatchEulerDiscreteScheduler):
            raise UserError(
                f"{source.path} has a {type(self.scheduler).__name__}, but covey takes Euler steps. "
                "Save the pipeline with its original FlowMatchEulerDiscreteScheduler."
            )

    def latent_shape(self, settings: DenoisingSettings) -> tuple[int, ...]:
        config, scale = self.skeleton.config, self.pixels_per_latent
        check_size(settings, multiple=config.patch_size * scale)
        longest = (config.pos_embed_max_size or 0) * config.patch_size * scale
        if 0 < longest < max(settings.height, settings.width):
            raise UserError(
                f"This model has no position embeddings for {settings.width} x {settings.height} pixels. Set "
                f"denoising.height and denoising.width, and those of val_denoising, to at most {longest}."
            )
        return config.in_channels, settings.height // scale, settings.width // scale

    def num_tokens(self, settings: DenoisingSettings) -> int:
        _, height, width = self.latent_shape(settings)
        return height * width // self.skeleton.config.patch_size**2

    def sigmas(self, settings: DenoisingSettings) -> Tensor:
        scheduler = copy.deepcopy(self.scheduler)
        shift = dynamic_shift(scheduler, self.num_tokens(settings)) if scheduler.config.use_dynamic_shifting else None
        scheduler.set_timesteps(settings.steps, mu=shift)
        return scheduler.sigmas

    def encode(self, pipeline: Pipeline, prompt: str, max_length: int, device: torch.device) -> Text:
        """CLIP's 77 tokens, then T5's `max_length`, or as many zeros. The model was trained to see all the padding."""
        with quietly(), quietly(diffusers):  # or every prompt that is longer than CLIP's share gives two warnings
            states, _, pooled, _ = pipeline.encode_prompt(
                prompt, prompt, prompt, device, do_classifier_free_guidance=False, max_sequence_length=max_length
            )
        return Text(states[0], pooled[0])

    def velocity(self, transformer: Transformer, latents: Tensor, sigma: Tensor, text: Text) -> Tensor:
        assert text.pooled is not None
        (velocity,) = transformer(
            hidden_states=latents,
            encoder_hidden_states=text.states.expand(len(latents), -1, -1),
            pooled_projections=text.pooled.expand(len(latents), -1),
            timestep=sigma * self.scheduler.config.num_train_timesteps,
            return_dict=False,
        )
        return velocity

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        return vae.decode((latents / vae.config.scaling_factor + vae.config.shift_factor).to(vae.dtype)).sample
