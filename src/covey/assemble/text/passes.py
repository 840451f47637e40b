"""What runs a loaded model on samples, and how many at a time."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from covey import devices
from covey.assemble.text.spec import Spec
from covey.ranks import Place
from covey.recipe import Recipe
from covey.text import footprints, models, parity
from covey.text.attention import use_our_attention
from covey.text.encoders import encoders_of
from covey.text.models import CausalModel
from covey.text.packed import Packed, PackedModel
from covey.text.padded import Padded, PaddedModel
from covey.text.parity import PlainPath
from covey.text.passes import MicroBatched
from covey.text.values import PackedValues, PaddedValues
from covey.training import memory
from covey.training.layers import compile_layers, recompute_layers
from covey.training.optimizer import Optimizer
from covey.training.team import UNSHARDED, Team
from covey.training.weights import trained_parameters

logger = logging.getLogger(__name__)


def scoring(
    spec: Spec, model: CausalModel, plain: PlainPath | None, team: Team = UNSHARDED, temperature: float | None = None
) -> Packed | Padded:
    """Gives each token's log-probability."""
    vocabulary = parity.vocabulary_of(model.config, spec.tokenizer.size)
    temperature = temperature or spec.recipe.temperature
    if plain:
        return PaddedModel(models.with_attention(model, plain.attention), vocabulary.size, temperature)
    return PackedModel(use_our_attention(model), vocabulary, temperature, team.sequence)


def valuing(model: CausalModel, plain: PlainPath | None, team: Team = UNSHARDED) -> Packed | Padded:
    """Gives each token's value."""
    if plain:
        return PaddedValues(models.with_attention(model, plain.attention))
    return PackedValues(use_our_attention(model), team.sequence)


def compiles(recipe: Recipe, place: Place, is_plain: bool) -> bool:
    return recipe.system.compile and not is_plain and devices.uses(devices.Feature.COMPILATION, place.device)


def plan_passes(
    spec: Spec, runner: Packed | Padded, place: Place, team: Team, optimizer: Optimizer | None, label: str
) -> memory.MemoryPlan:
    """Everything that stays on the device must be there, so that what is free is for gradients and activations."""
    recipe, model, is_plain = spec.recipe, runner.model, isinstance(runner, Padded)
    longest, ways = spec.sizes.longest_sequence, team.sequence.size
    footprint = footprints.footprint(
        model, model.dtype, longest if is_plain else None, compiles(recipe, place, is_plain)
    )
    plan_for: Callable[..., memory.MemoryPlan] = memory.plan_memory
    if team.is_sharded:
        plan_for = partial(memory.plan_sharded, whole_bytes=footprint.num_parameters * model.dtype.itemsize)
        footprint = footprint.sharded(team.shards.size)
    free = memory.free_for(place) - (memory.sum_bytes(footprint, optimizer.settings, model.dtype) if optimizer else 0)
    if optimizer and team.ranks.size > team.shards.size:
        free -= 4 * footprint.num_trained  # FSDP2 keeps what it sums over the copies until the backward pass ends
    # Each rank works out the same micro-batches, so all must have the same plan.
    plan = plan_for(footprint, recipe.system, place.device, min(team.ranks.gather(free)), -(-longest // ways))
    plan = replace(plan, micro_batch_tokens=ways * plan.micro_batch_tokens, scoring_tokens=ways * plan.scoring_tokens)
    if optimizer:
        logger.info(f"{label} hold {plan.describe(footprint.num_layers)}.")
        if plan.num_recomputed and not models.layers_of(model):
            logger.warning("system.recompute has no effect: this model does not mark its layers for it.")
    return plan


def micro_batched(
    recipe: Recipe, runner: Packed | Padded, place: Place, team: Team, plan: memory.MemoryPlan
) -> MicroBatched:
    if compiles(recipe, place, isinstance(runner, Padded)):
        compile_layers(models.layers_of(models.body_of(runner.model)))
    if recipe.system.recompute is not False:  # a tower has many patches for each token that the plan counts
        towers = [layer for encoder in encoders_of(runner.model).values() for layer in models.layers_of(encoder)]
        if trained := [layer for layer in towers if trained_parameters(layer)]:
            recompute_layers(runner.model, trained)
    if isinstance(runner, PackedModel):
        runner.keeps_logits = plan.keeps_logits
    return MicroBatched(runner, plan, team, place.device)
