"""A loaded pipeline -> the roles that the loop calls."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from covey import devices
from covey.algorithms.annotators import Correction
from covey.algorithms.schedules import learning_rate
from covey.assemble.diffusion.loading import frozen_copy, load
from covey.assemble.diffusion.preparation import Preparation
from covey.diffusion.advantages import Advantages
from covey.diffusion.attention import choose_attention
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.dpo import Dpo
from covey.diffusion.memory import TOKENS_PER_PASS, PassPlan, even_batch_size, plan_passes
from covey.diffusion.nft import Nft
from covey.diffusion.pairs import Pairs
from covey.diffusion.policy import Objective, Policy
from covey.diffusion.policy_gradient import PolicyGradient
from covey.diffusion.prompts import PROMPTS_PER_VISIT, Encoder, Prompt
from covey.diffusion.replay import Reference, Replay
from covey.diffusion.sampler import DiffusionSampler, schedule_of
from covey.diffusion.samples import DiffusionSample
from covey.errors import UserError
from covey.judge.server import JudgeServer
from covey.protocols import Annotator, Roles
from covey.recipe import Recipe
from covey.training import memory
from covey.training.layers import compile_layers, recompute_layers
from covey.training.optimizer import Optimizer
from covey.training.weights import trained_parameters, twin
from covey.types import Column

logger = logging.getLogger(__name__)

TRIAL_SIDE = 8  # of the latent that an attention backend is tried on

_Annotators = list[tuple[str, Annotator[DiffusionSample]]]


class _Denoisers(NamedTuple):
    trainer: Denoiser
    sampler: Denoiser  # on the trainer's own storage
    old: Denoiser | None  # DiffusionNFT's
    reference: Denoiser | None


def build_roles(preparation: Preparation) -> Roles[DiffusionSample]:
    recipe, family = preparation.recipe, preparation.family
    device = devices.choose(recipe.system.device)
    dtype = devices.preferred_dtype(device) if recipe.system.dtype == "auto" else getattr(torch, recipe.system.dtype)
    loaded = load(preparation, device, dtype)
    encoder = Encoder(family, loaded.pipeline, preparation.wording, recipe.denoising.max_text_length, device)
    trainer = Denoiser(family, loaded.transformer, dtype)
    latent, prompt = _example(preparation, encoder, trainer)
    attention = choose_attention(loaded.transformer, recipe.system.attention, lambda: _trial(trainer, latent, prompt))
    where = f"{devices.describe(device)}, in {str(dtype)[6:]}, with {attention} attention"
    logger.info(f"Training {recipe.model.path} by {recipe.diffusion.method} on {where}.")

    optimizer = Optimizer(trained_parameters(loaded.transformer), loaded.masters, recipe.optimizer)
    denoisers = _denoisers(preparation, trainer)
    vae = loaded.pipeline.vae.to(device)
    if preparation.judge:
        _start_judge(preparation, preparation.judge, encoder, device, dtype)

    # Everything that stays on the device is there now, but for NFT's exact old weights.
    reserved = sum(4 * master.numel() for master in loaded.masters.values()) if denoisers.old else 0
    passes = _plan_passes(preparation, denoisers.sampler, latent, prompt, devices.free_memory(device) - reserved)
    recompute_layers(loaded.transformer, family.blocks(loaded.transformer)[: passes.num_recomputed])
    draws_for_dpo = recipe.diffusion.method == "dpo" and not recipe.diffusion.offline  # whose passes hold one pair
    sampler_size = recipe.system.sampler_images or (
        _busy_batch_size(preparation) if draws_for_dpo else passes.batch_size
    )

    objective, annotators = _objective(recipe, denoisers, loaded.masters, passes.batch_size, sampler_size)
    annotators.append(("adv", Advantages(recipe.algorithm.normalize_by_std, recipe.diffusion.global_std)))
    num_steps = preparation.plan.scheduled_steps
    policy = Policy(
        objective, optimizer, lambda step: learning_rate(recipe.optimizer, step - 1, num_steps), loaded.files
    )
    if isinstance(preparation.scorer, Pairs):
        return Roles(preparation.scorer, preparation.scorer, annotators, policy)
    sampler = DiffusionSampler(
        recipe, denoisers.sampler, vae, preparation.wording, encoder, sampler_size, denoisers.old
    )
    return Roles(sampler, preparation.scorer, annotators, policy, visitors=[*filter(None, [preparation.judge])])


def _denoisers(preparation: Preparation, trainer: Denoiser) -> _Denoisers:
    recipe, family, transformer = preparation.recipe, trainer.family, trainer.transformer
    denoisers = _Denoisers(
        trainer,
        Denoiser(family, twin(transformer), trainer.dtype),
        Denoiser(family, frozen_copy(transformer), trainer.dtype) if recipe.diffusion.method == "nft" else None,
        _reference(preparation, trainer) if recipe.has_reference else None,
    )
    if recipe.system.compile and devices.runs_triton(trainer.device):
        logger.info("Compiling.")
        for denoiser in filter(None, denoisers):
            # The first block's inputs are views that need no gradient, so it would be compiled again, for 1 in 60.
            compile_layers(family.blocks(denoiser.transformer)[1:])
    return denoisers


def _objective(
    recipe: Recipe, denoisers: _Denoisers, masters: Mapping[str, Tensor], batch_size: int, sampler_size: int
) -> tuple[Objective, _Annotators]:
    """And the annotators that it needs, besides the advantages."""
    trainer, _, old, reference = denoisers
    if old:
        return Nft(recipe, trainer, old, reference, masters, batch_size), []
    if recipe.diffusion.method == "dpo":
        assert reference
        return Dpo(recipe, trainer, reference), []
    schedule = schedule_of(trainer.family, recipe.denoising, trainer.device)
    replay = Replay(trainer, schedule, recipe.denoising.guidance, batch_size)
    objective = PolicyGradient(recipe, replay, sampler_size)
    annotators: _Annotators = [("ref", Reference(replace(replay, denoiser=reference)))] if reference else []
    if (recipe.correction.weights or recipe.correction.reject) and not recipe.correction.bypass:
        annotators += [("old_log_prob", objective), ("adv", Correction(recipe.correction, Column.OLD_LOGPROB))]
    return objective, annotators


def _example(preparation: Preparation, encoder: Encoder, denoiser: Denoiser) -> tuple[Tensor, Prompt]:
    """A latent and the longest prompt, on the device, to try things with."""
    recipe, rows = preparation.recipe, preparation.plan.train_rows
    if isinstance(preparation.scorer, Pairs):
        sample = preparation.scorer.read(rows[0])[0]
        assert sample.latents is not None
        return sample.latents.to(denoiser.device), denoiser.place(sample.prompt)
    shape, generator = preparation.family.latent_shape(recipe.denoising), torch.Generator().manual_seed(0)
    prompt = encoder.encode(max(rows, key=lambda row: len(row.prompt_ids)))
    return torch.randn(1, *shape, generator=generator).to(denoiser.device), denoiser.place(prompt)


def _trial(denoiser: Denoiser, latent: Tensor, prompt: Prompt) -> tuple[Tensor, Tensor]:
    """A velocity, and a gradient that has come back through every block."""
    latent = latent[..., :TRIAL_SIDE, :TRIAL_SIDE].to(denoiser.dtype).clone().requires_grad_()
    velocity = denoiser.family.velocity(denoiser.transformer, latent, _first_sigma(latent), prompt.positive).float()
    return velocity.detach(), torch.autograd.grad(velocity.square().sum(), latent)[0].float()


def _first_sigma(latents: Tensor) -> Tensor:
    return torch.ones(len(latents), device=latents.device)


def _reference(preparation: Preparation, trainer: Denoiser) -> Denoiser:
    settings = preparation.recipe.lora
    is_bare = settings.enabled and not (settings.adapter and settings.reference == "start")
    if settings.adapter and is_bare:
        logger.warning(
            f"The reference policy is the bare base model, not {settings.adapter}. "
            "To measure from the starting policy, adapter included, set lora.reference=start."
        )
    return Denoiser(trainer.family, frozen_copy(trainer.transformer, without_adapter=is_bare), trainer.dtype)


def _start_judge(
    preparation: Preparation, judge: JudgeServer, encoder: Encoder, device: torch.device, dtype: torch.dtype
) -> None:
    judge.load(device, dtype)
    train, num_validated = preparation.recipe.train, len(preparation.plan.validation_rows)
    # The encoder has left before the first picture is scored, but comes back for any further prompts.
    they_meet = train.filter_by or max(train.prompts_per_step, num_validated) > PROMPTS_PER_VISIT
    needed = judge.nbytes + (encoder.nbytes if they_meet else 0) + memory.WORKSPACE_BYTES
    if devices.is_accelerator(device) and needed > (free := devices.free_memory(device)):
        raise UserError(
            f"The judge{' and the text encoder need' if they_meet else ' needs'} {needed / memory.GIB:.1f} GiB, but "
            f"only {free / memory.GIB:.1f} GiB is free beside the transformer. Use a smaller judge.model, or serve it "
            "elsewhere and set judge.url."
        )


def _busy_batch_size(preparation: Preparation) -> int:
    recipe = preparation.recipe
    return even_batch_size(recipe.sampling.n, TOKENS_PER_PASS // preparation.family.num_tokens(recipe.denoising))


def _plan_passes(preparation: Preparation, denoiser: Denoiser, latent: Tensor, prompt: Prompt, free: int) -> PassPlan:
    """From one real pass, which also compiles the blocks."""
    recipe, num_blocks = preparation.recipe, len(denoiser.family.blocks(denoiser.transformer))
    is_dpo, guidance = recipe.diffusion.method == "dpo", recipe.denoising.guidance
    fixed = 2 if is_dpo else recipe.system.micro_batch_images
    size = min(fixed, max(2, recipe.sampling.n)) if fixed else _busy_batch_size(preparation)
    latents = latent.expand(size, *latent.shape[1:]).contiguous()
    kept = denoiser.activation_bytes(latents, _first_sigma(latents), prompt, guidance)
    passes = plan_passes(kept / size, num_blocks, free, size, not fixed, recipe.system.recompute)
    logger.info(
        f"Passes hold {passes.batch_size} images, and recompute {passes.num_recomputed} of {num_blocks} blocks."
    )
    return passes
