"""Choosing the size of a run's passes, and compiling for every kind of pass before the first step."""

import logging

import torch
from torch import Tensor

from covey.assemble.diffusion.preparation import Preparation
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.memory import TOKENS_PER_PASS, Passes, Workload, even_batch_size, plan_passes
from covey.diffusion.prompts import Prompt
from covey.diffusion.sampler import plain_batch_size
from covey.diffusion.samples import batches

logger = logging.getLogger(__name__)

ALIGNMENT = 8  # attention's backward pass is compiled apart for sequences whose length is a multiple of this


def choose_passes(preparation: Preparation, trainer: Denoiser, latent: Tensor, prompt: Prompt, free: int) -> Passes:
    """From one real pass, which also compiles the blocks."""
    recipe, blocks = preparation.recipe, trainer.family.blocks(trainer.transformer)
    group_size, tokens = _group_size(preparation), _num_tokens(preparation)
    fixed = 2 if recipe.diffusion.method == "dpo" else recipe.system.micro_batch_images
    size = min(fixed, group_size) if fixed else even_batch_size(group_size, TOKENS_PER_PASS // tokens)
    kept = trainer.activation_bytes(*_batch(latent, size), prompt, recipe.denoising.guidance)
    work = Workload(group_size, tokens, kept / size, len(blocks))
    plan = plan_passes(work, free, size, not fixed, recipe.system.recompute)
    passes = Passes(plan, trainer.transformer, blocks, not fixed, recipe.system.recompute is None)
    logger.info(passes.describe())
    return passes


def warm_up(preparation: Preparation, denoiser: Denoiser, latent: Tensor, prompt: Prompt, passes: Passes) -> None:
    """Compiled code serves any size, but for a batch of one and an aligned length. A later step may bring either."""
    recipe, tokens, prompts = preparation.recipe, _num_tokens(preparation), [Prompt(prompt.positive)]
    if not denoiser.family.sees_padding:  # so its texts differ in length
        states = prompt.positive.states
        aligned = len(states) + ALIGNMENT - (tokens + len(states)) % ALIGNMENT
        rows = [torch.arange(length, device=states.device) % len(states) for length in (aligned, aligned + 1)]
        prompts = [Prompt(prompt.positive._replace(states=states[index])) for index in rows]
    trained = {part.stop - part.start for part in batches(_group_size(preparation), passes.batch_size)}
    for each in prompts:
        for size in sorted(trained, reverse=True):
            denoiser.predict(*_batch(latent, size), each, 1)
        for size in (min(recipe.sampling.n, plain_batch_size(recipe, tokens)), 1):
            denoiser.infer(*_batch(latent, size), each, 1)


def first_sigma(latents: Tensor) -> Tensor:
    return torch.ones(len(latents), device=latents.device)


def _batch(latent: Tensor, size: int) -> tuple[Tensor, Tensor]:
    latents = latent.expand(size, *latent.shape[1:]).contiguous()
    return latents, first_sigma(latents)


def _group_size(preparation: Preparation) -> int:
    """As the trainer meets it."""
    recipe = preparation.recipe
    return 2 if recipe.diffusion.method == "dpo" else max(2, recipe.sampling.n)


def _num_tokens(preparation: Preparation) -> int:
    """Of an image. Offline pairs have sizes of their own, and always take a pass each."""
    recipe = preparation.recipe
    return 1 if recipe.diffusion.offline else preparation.family.num_tokens(recipe.denoising)
