"""Choosing the size of a run's passes, and compiling for every kind of pass before the first step."""

import logging

import torch
from torch import Tensor

from covey import devices, pulse
from covey.assemble.diffusion.spec import Spec
from covey.assemble.diffusion.trials import Example, first_sigma
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.memory import TOKENS_PER_PASS, Passes, PassPlan, Workload, even_batch_size, plan_passes
from covey.diffusion.prompts import Prompt
from covey.diffusion.sampler import plain_batch_size
from covey.diffusion.samples import batches
from covey.recipe import Recipe
from covey.training.layers import compile_layers

logger = logging.getLogger(__name__)

ALIGNMENT = 8  # attention's backward pass is compiled apart for sequences whose length is a multiple of this


def compiles(recipe: Recipe, device: torch.device) -> bool:
    return recipe.system.compile and devices.uses(devices.Feature.COMPILATION, device)


def compile_blocks(denoiser: Denoiser) -> None:
    family = denoiser.family
    compile_layers(family.blocks(denoiser.transformer)[0 if family.compiles_first_block else 1 :])


def wanted_batch_size(spec: Spec) -> int:
    """The trainer's, unless its memory is short."""
    group_size, fixed = _group_size(spec), _fixed_batch_size(spec)
    return min(fixed, group_size) if fixed else even_batch_size(group_size, TOKENS_PER_PASS // _num_tokens(spec))


def choose_passes(spec: Spec, trainer: Denoiser, example: Example, free: int) -> Passes:
    """From one real pass, which also compiles the blocks."""
    recipe, blocks, team = spec.recipe, trainer.family.blocks(trainer.transformer), trainer.team
    size, may_shrink = wanted_batch_size(spec), not _fixed_batch_size(spec)
    kept = trainer.activation_bytes(*_batch(example.latent, size), example.prompt, _trained_guidance(spec))
    # Each rank cuts the groups for itself, so all must have the same plan.
    work = Workload(_group_size(spec), _num_tokens(spec), max(team.ranks.gather(kept)) / size, len(blocks))
    plan = plan_passes(work, min(team.ranks.gather(free)), size, may_shrink, recipe.system.recompute)
    if team.is_sharded:  # FSDP2 cannot take up a pass that ran out of memory
        passes = Passes(plan, trainer.transformer, blocks)
    else:
        passes = Passes(plan, trainer.transformer, blocks, may_shrink, recipe.system.recompute is None)
    logger.info(passes.describe())
    return passes


def passes_without_trainer(spec: Spec, denoiser: Denoiser) -> Passes:
    """For a pool that cannot know what the trainer chose. They keep nothing for a backward pass, so they fit."""
    return Passes(PassPlan(wanted_batch_size(spec), 0), denoiser.transformer, blocks=())


def warm_up(spec: Spec, denoiser: Denoiser, example: Example, passes: Passes, samples: bool = True) -> None:
    """Compiled code serves any size, but for a batch of one and an aligned length. A later step may bring either."""
    (latent, prompt), recipe, tokens = example, spec.recipe, _num_tokens(spec)
    prompts = [prompt]
    if not denoiser.family.sees_padding:  # so its texts differ in length
        states = prompt.positive.states
        aligned = len(states) + ALIGNMENT - (tokens + len(states)) % ALIGNMENT
        rows = [torch.arange(length, device=states.device) % len(states) for length in (aligned, aligned + 1)]
        prompts = [Prompt(prompt.positive._replace(states=states[index]), prompt.negative) for index in rows]
    trained = {part.stop - part.start for part in batches(_group_size(spec), passes.batch_size)}
    for each in prompts:
        for size in sorted(trained, reverse=True):
            denoiser.predict(*_batch(latent, size), each, _trained_guidance(spec))
        for size in (min(recipe.sampling.n, plain_batch_size(recipe, tokens)), 1) if samples else ():
            denoiser.infer(*_batch(latent, size), each, 1)
        pulse.beat()


def _batch(latent: Tensor, size: int) -> tuple[Tensor, Tensor]:
    latents = latent.expand(size, *latent.shape[1:]).contiguous()
    return latents, first_sigma(latents)


def _trained_guidance(spec: Spec) -> float:
    is_guided = spec.recipe.diffusion.method != "dpo" or spec.family.guides_dpo
    return spec.recipe.denoising.guidance if is_guided else 1


def _fixed_batch_size(spec: Spec) -> int | None:
    return 2 if spec.recipe.diffusion.method == "dpo" else spec.recipe.system.micro_batch_images


def _group_size(spec: Spec) -> int:
    """As the trainer meets it."""
    recipe = spec.recipe
    return 2 if recipe.diffusion.method == "dpo" else max(2, recipe.sampling.n)


def _num_tokens(spec: Spec) -> int:
    """Of an image. Offline pairs have sizes of their own, and always take a pass each."""
    recipe = spec.recipe
    return 1 if recipe.diffusion.offline else spec.family.num_tokens(recipe.denoising)
