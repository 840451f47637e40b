"""Loaded transformers -> the roles that the loop calls."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from covey import devices
from covey.algorithms.annotators import Correction
from covey.algorithms.schedules import schedule
from covey.assemble.diffusion import passes as planning
from covey.assemble.diffusion.judging import start_judge
from covey.assemble.diffusion.loading import frozen_copy, load, reference_changes
from covey.assemble.diffusion.preparation import Preparation
from covey.assemble.diffusion.spec import Spec
from covey.assemble.diffusion.trials import Example, attention_trial, make_example, meter_for
from covey.diffusion.advantages import Advantages
from covey.diffusion.attention import choose_attention
from covey.diffusion.denoiser import Denoiser
from covey.diffusion.dpo import Dpo
from covey.diffusion.memory import Passes
from covey.diffusion.nft import Nft
from covey.diffusion.pairs import Pairs
from covey.diffusion.policy import Objective, Policy
from covey.diffusion.policy_gradient import PolicyGradient
from covey.diffusion.prompts import Encoder
from covey.diffusion.replay import Reference, Replay
from covey.diffusion.sampler import DiffusionSampler
from covey.diffusion.samples import DiffusionSample
from covey.diffusion.saving import ModelFiles
from covey.diffusion.source import Pipeline, Transformer
from covey.diffusion.walk import schedule_of
from covey.protocols import Annotator, Models, Roles
from covey.ranks import Place
from covey.training import memory
from covey.training.offload import park_on_host
from covey.training.optimizer import Optimizer
from covey.training.weights import trained_parameters, twin
from covey.types import Column

logger = logging.getLogger(__name__)


class Training(NamedTuple):
    denoiser: Denoiser
    old: Denoiser | None  # DiffusionNFT's
    files: ModelFiles


class Drawing(NamedTuple):
    denoiser: Denoiser
    explorer: Denoiser | None  # DiffusionNFT's old policy
    vae: Any
    encoder: Encoder


def build_models(spec: Spec, place: Place) -> Models[DiffusionSample]:
    """All of them, on one device. The sampler runs on the trainer's own storage."""
    recipe, family, device = spec.recipe, spec.family, place.device
    dtype = memory.choose_dtype(recipe, device)
    loaded = load(spec, device, dtype)
    transformer, encoder = loaded.transformer, None
    if not recipe.diffusion.offline:
        encoder = encoder_of(spec, loaded.pipeline, device)
        park_on_host(encoder.models, "text encoder", device)
    example = make_example(spec, encoder).to(device, dtype)
    trainer = Denoiser(family, transformer, dtype)
    trainer.meter = meter_for(trainer, example)
    attention = choose_attention(transformer, recipe.system.attention, lambda: attention_trial(trainer, example))
    announce(spec, device, dtype, attention)

    parameters = trained_parameters(transformer)
    optimizer = Optimizer(parameters, loaded.masters, recipe.optimizer, on_host=spec.offloads_optimizer)
    old = reference = drawing = None
    if recipe.diffusion.method == "nft":
        old = Denoiser(family, frozen_copy(transformer), dtype)
    if recipe.has_reference:
        reference = Denoiser(family, frozen_copy(transformer, reference_changes(spec, transformer)), dtype)
    if encoder:
        drawing = Drawing(Denoiser(family, twin(transformer), dtype), old, loaded.pipeline.vae.to(device), encoder)
    training = Training(trainer, old, files_of(spec, twin(transformer), optimizer, loaded.origin))
    return models_of(spec, place, example, training, reference, drawing)


def encoder_of(spec: Spec, pipeline: Pipeline, device: torch.device) -> Encoder:
    return Encoder(spec.family, pipeline, spec.wording, spec.recipe.denoising.max_text_length, device)


def files_of(spec: Spec, described: Transformer, optimizer: Optimizer, origin: str) -> ModelFiles:
    recipe = spec.recipe
    return ModelFiles(spec.family.source, described, optimizer, origin, recipe.lora.enabled, recipe.checkpoint.export)


def announce(spec: Spec, device: torch.device, dtype: torch.dtype, attention: str) -> None:
    where = f"{devices.describe(device)}, in {str(dtype)[6:]}, with {attention} attention"
    logger.info(f"Training {spec.recipe.model.path} by {spec.recipe.diffusion.method} on {where}.")


def models_of(
    spec: Spec,
    place: Place,
    example: Example,
    training: Training | None,
    reference: Denoiser | None,
    drawing: Drawing | None,
    gathered_bytes: int = 0,
) -> Models[DiffusionSample]:
    """Call it once all of them are loaded: their passes take the memory that is left, less what sharding gathers."""
    recipe, compiles = spec.recipe, planning.compiles(spec.recipe, place.device)
    instances = [*(training[:2] if training else ()), reference, *(drawing[:2] if drawing else ())]
    denoisers = list(dict.fromkeys(filter(None, instances)))
    if compiles:
        logger.info("Compiling.")
        for denoiser in denoisers:
            planning.compile_blocks(denoiser)
    if training:
        free = memory.free_for(place) - gathered_bytes - _old_masters_bytes(training)
        passes = planning.choose_passes(spec, training.denoiser, example, free)
    else:
        passes = planning.passes_without_trainer(spec, denoisers[0])

    if compiles and denoisers[0].team.is_sharded:  # its blocks have a class of their own, and so compiled code
        planning.warm_up(spec, denoisers[0], example, passes, samples=False)

    found = Models[DiffusionSample](policy=_policy(spec, training, reference, passes) if training else None)
    if reference and recipe.diffusion.trains_on_steps:
        found = replace(found, reference=Reference(_replay(spec, reference, passes)))
    if drawing:
        if compiles:
            planning.warm_up(spec, drawing.denoiser, example, passes)
        sampler = DiffusionSampler(recipe, drawing.denoiser, drawing.vae, drawing.encoder, passes, drawing.explorer)
        found = replace(found, sampler=sampler)
    return found


def compose(preparation: Preparation, models: Models[DiffusionSample]) -> Roles[DiffusionSample]:
    """Add the roles that hold no weights, and a judge that is to run here, and put the annotators in order."""
    recipe, policy, scorer = preparation.recipe, models.policy, preparation.scorer
    sampler = scorer if isinstance(scorer, Pairs) else models.sampler
    assert sampler
    assert policy
    annotators: list[tuple[str, Annotator[DiffusionSample]]] = [("ref", models.reference)] if models.reference else []
    correction = recipe.correction
    if recipe.diffusion.trains_on_steps and (correction.weights or correction.reject) and not correction.bypass:
        annotators += [("old_log_prob", policy), ("adv", Correction(correction, Column.OLD_LOGPROB))]
    annotators.append(("adv", Advantages(recipe.algorithm.normalize_by_std, recipe.diffusion.global_std)))
    if preparation.judge and isinstance(sampler, DiffusionSampler):
        device = devices.choose(recipe.system.device)
        start_judge(preparation, preparation.judge, sampler.encoder_bytes, device)
    return Roles(
        sampler, scorer, annotators, policy, visitors=[*filter(None, [preparation.judge])], reference=models.reference
    )


def _old_masters_bytes(training: Training) -> int:
    """NFT's exact old weights are all that is still to come to the device."""
    optimizer = training.files.optimizer
    masters = [state.master for state in optimizer.state.values() if state.master.device == optimizer.device]
    return sum(4 * master.numel() for master in masters) if training.old else 0


def _policy(spec: Spec, training: Training, reference: Denoiser | None, passes: Passes) -> Policy:
    rates, meter = schedule(spec.recipe.optimizer, spec.sizes.scheduled_steps), training.denoiser.meter
    assert meter
    objective = _objective(spec, training, reference, passes)
    return Policy(objective, training.files.optimizer, rates, training.files, passes, meter)


def _objective(spec: Spec, training: Training, reference: Denoiser | None, passes: Passes) -> Objective:
    recipe, (trainer, old, files) = spec.recipe, training
    if old:
        masters = {name: state.master for name, state in files.optimizer.state.items()}
        return Nft(recipe, trainer, old, reference, masters, passes)
    if recipe.diffusion.method == "dpo":
        assert reference
        return Dpo(recipe, trainer, reference)
    from_afar = planning.wanted_batch_size(spec) if "sampler" in recipe.cluster.pools else None
    return PolicyGradient(recipe, _replay(spec, trainer, passes), from_afar)


def _replay(spec: Spec, denoiser: Denoiser, passes: Passes) -> Replay:
    settings = spec.recipe.denoising
    return Replay(denoiser, schedule_of(spec.family, settings, denoiser.device), settings.guidance, passes)
