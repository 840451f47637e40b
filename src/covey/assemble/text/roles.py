"""Loaded models -> the roles that the loop calls."""

import logging
from dataclasses import replace
from functools import partial

import torch

from covey import devices
from covey.algorithms.annotators import Correction, KlPenalty
from covey.algorithms.losses import POLICY_LOSSES
from covey.algorithms.objectives import ValueLoss, old_policy_column
from covey.algorithms.schedules import schedule
from covey.assemble.text.generation import build_generator
from covey.assemble.text.loading import Loaded, load_critic, load_policy
from covey.assemble.text.preparation import Preparation
from covey.protocols import Annotator, Roles, Scorer, Stateful
from covey.rewards.length import LengthPenalized, overlong_penalty
from covey.text import footprints, models, parity
from covey.text.critic import Critic
from covey.text.engine.engine import Engine
from covey.text.models import CausalModel
from covey.text.packed import Packed, PackedModel
from covey.text.padded import Padded, PaddedModel
from covey.text.passes import MicroBatched
from covey.text.policy import Policy, Reference
from covey.text.sampler import TextSampler
from covey.text.samples import TextSample
from covey.text.values import PackedValues, PaddedValues
from covey.training import memory
from covey.training.layers import compile_layers
from covey.types import Column

logger = logging.getLogger(__name__)


def build_roles(preparation: Preparation) -> Roles[TextSample]:
    recipe, tokenizer = preparation.recipe, preparation.tokenizer
    device = devices.choose(recipe.system.device)
    dtype = memory.choose_dtype(recipe, device)
    on_host = _place(preparation, device, dtype)

    actor, reference_model = load_policy(preparation, device, dtype, on_host)
    path = "fast path" if actor.plain is None else f"plain path, generating {actor.plain.batching.value}"
    logger.info(f"Training {recipe.model.path} on {devices.describe(device)}, in {str(dtype)[6:]}, on the {path}.")
    valuer = preparation.critic and load_critic(preparation, preparation.critic, actor, on_host)
    vocabulary = parity.vocabulary_of(preparation.policy.config, tokenizer.size)
    sampler = TextSampler(Engine(build_generator(preparation, actor, vocabulary)), tokenizer, recipe)

    # Everything that stays on the device is there now, so what is free is for gradients and activations.
    def scoring(model: CausalModel) -> Packed | Padded:
        if actor.plain:
            return PaddedModel(model, vocabulary.size, recipe.sampling.temperature)
        return PackedModel(model, vocabulary, recipe.sampling.temperature)

    corrects = recipe.correction.weights or recipe.correction.reject
    before_updates = Correction(recipe.correction, Column.CURRENT_LOGPROB) if recipe.correction.bypass else None
    plan = _plan_passes(preparation, actor, "Micro-batches")
    trainer = scoring(actor.model)
    if isinstance(trainer, PackedModel):
        trainer.keeps_logits = plan.keeps_logits
    policy = Policy(
        MicroBatched(trainer, plan),
        actor.optimizer,
        schedule(recipe.optimizer, preparation.plan.scheduled_steps, steps_waited=recipe.critic.warmup_steps),
        preparation.loss,
        actor.files,
        before_updates if corrects else None,
        skips_ties=_can_skip_ties(preparation, actor.model),
    )

    annotators: list[tuple[str, Annotator[TextSample]]] = []
    stateful: dict[str, Stateful] = {}
    critic = None
    if (recipe.kl_penalty.coef or corrects) and not recipe.correction.bypass:
        annotators.append(("old_log_prob", policy))
    if reference_model:
        if actor.compiles(recipe):
            compile_layers(models.layers_of(reference_model))
        frozen = MicroBatched(scoring(reference_model), replace(plan, num_recomputed=0))
        annotators.append(("ref", Reference(frozen, visits=device if on_host.reference else None)))
    if valuer:
        wrapped = PaddedValues(valuer.model) if valuer.plain else PackedValues(valuer.model)
        model = MicroBatched(wrapped, _plan_passes(preparation, valuer, "The critic's micro-batches"))
        rates = schedule(recipe.critic_optimizer, preparation.plan.scheduled_steps)
        critic = Critic(model, valuer.optimizer, rates, ValueLoss(recipe), valuer.files)
        annotators.append(("values", critic))
    if recipe.kl_penalty.coef:
        stateful["kl_penalty"] = penalty = KlPenalty(recipe.kl_penalty, old_policy_column(recipe))
        annotators.append(("adv", penalty))
    if corrects and not recipe.correction.bypass:
        annotators.append(("adv", Correction(recipe.correction, Column.OLD_LOGPROB)))
    annotators.append(("adv", preparation.advantages))
    return Roles(sampler, _scorer(preparation), annotators, policy, critic, stateful)


def _place(preparation: Preparation, device: torch.device, dtype: torch.dtype) -> memory.Placement:
    settings = preparation.recipe.system
    work = preparation.workload(dtype, settings.compile and settings.path != "plain" and devices.runs_triton(device))
    on_host = memory.place(work, device, devices.free_memory(device), devices.free_memory(torch.device("cpu")))
    if any(on_host):
        logger.info(f"The host holds {on_host.describe()}: {work.offloaded_bytes(on_host) / memory.GIB:.1f} GiB.")
    return on_host


def _can_skip_ties(preparation: Preparation, model: CausalModel) -> bool:
    """Every built-in loss is a multiple of the advantage."""
    settings = preparation.recipe.algorithm
    has_other_terms = settings.kl_coef or settings.entropy_coef or settings.loss not in POLICY_LOSSES
    return not (has_other_terms or models.has_separate_experts(model))


def _scorer(preparation: Preparation) -> Scorer[TextSample]:
    settings = preparation.recipe.reward
    if not settings.overlong_tokens:
        return preparation.scorer
    limit = settings.overlong_limit or preparation.recipe.sampling.max_response_length
    penalty = partial(
        overlong_penalty, limit=limit, num_tokens=settings.overlong_tokens, at_limit=settings.overlong_penalty
    )
    return LengthPenalized(preparation.scorer, lambda sample: penalty(len(sample.response_ids)))


def _plan_passes(preparation: Preparation, loaded: Loaded, label: str) -> memory.MemoryPlan:
    recipe, model, longest = preparation.recipe, loaded.model, preparation.plan.longest_sequence
    footprint = footprints.footprint(model, model.dtype, longest if loaded.plain else None, loaded.compiles(recipe))
    free = devices.free_memory(model.device) - memory.sum_bytes(footprint, loaded.optimizer.settings, model.dtype)
    plan = memory.plan_memory(footprint, recipe.system, model.device, free, longest)
    logger.info(f"{label} hold {plan.describe(footprint.num_layers)}.")
    if loaded.compiles(recipe):
        compile_layers(models.layers_of(model))
    if plan.num_recomputed and not models.layers_of(model):
        logger.warning("system.recompute has no effect: this model does not mark its layers for it.")
    return plan
