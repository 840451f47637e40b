"""A recipe -> roles. This is the one place that picks implementations."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from covey import devices
from covey.algorithms.advantages import GroupAdvantages
from covey.algorithms.losses import PolicyLoss
from covey.data.order import Plan
from covey.data.rows import encode_dataset, read_dataset
from covey.errors import UserError
from covey.kernels.vocabulary import Vocabulary
from covey.protocols import Annotator, Roles
from covey.recipe import Recipe
from covey.recipe.notices import notices
from covey.rewards.scorer import FunctionScorer, check_rules_apply
from covey.text import models, parity
from covey.text.attention import use_our_attention
from covey.text.engine.engine import Engine, Generator
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.engine.plain import PlainGenerator
from covey.text.models import CausalModel
from covey.text.packed import PackedModel
from covey.text.padded import PaddedModel
from covey.text.parity import PlainPath
from covey.text.policy import MicroBatched, Policy, Reference
from covey.text.sampler import TextSampler
from covey.text.samples import TextSample
from covey.text.tokenizer import Tokenizer
from covey.training import memory
from covey.training.layers import compile_layers, recompute_layers
from covey.training.optimizer import Optimizer
from covey.training.weights import twin
from covey.types import Column

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preparation:
    """All of a run that can be had, and checked, without weights or an accelerator."""

    recipe: Recipe
    config: models.Config
    skeleton: CausalModel
    tokenizer: Tokenizer
    plan: Plan
    scorer: FunctionScorer[TextSample]


@contextmanager
def prepare(recipe: Recipe, reward: Callable[..., Any] | None = None) -> Iterator[Preparation]:
    """The quickest checks come first."""
    has_own_reward = bool(reward or recipe.reward.function)
    dataset = read_dataset(recipe.data, recipe.seed)
    if not has_own_reward:
        check_rules_apply([*dataset.train, *dataset.validation], recipe.reward)
    with closing(FunctionScorer[TextSample](recipe.reward, lambda sample: sample.text, reward)) as scorer:
        config = models.load_config(recipe.model)
        skeleton = models.load_skeleton(recipe.model, copy.deepcopy(config))
        tokenizer = Tokenizer(recipe, config)
        dataset = encode_dataset(dataset, tokenizer.encode_prompts, recipe.data)
        plan = Plan(recipe, dataset.train, dataset.validation)
        _check_lengths(plan, models.context_length(config))
        logger.info(plan.describe())
        for notice in notices(recipe, has_own_reward):
            logger.warning(notice)
        yield Preparation(recipe, config, skeleton, tokenizer, plan, scorer)


def _check_lengths(plan: Plan, context_length: int | None) -> None:
    longest, cache_tokens = plan.longest_sequence, plan.recipe.system.cache_tokens
    need = f"The longest prompt has {plan.longest_prompt:,} tokens, so with its response it may reach {longest:,}"
    if context_length and longest > context_length:
        raise UserError(f"{need}. The model trains on up to {context_length:,}. Lower sampling.max_response_length.")
    if cache_tokens and longest > cache_tokens:
        raise UserError(f"{need}. system.cache_tokens is only {cache_tokens:,}; raise it.")


def compute_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    return devices.preferred_dtype(device) if recipe.system.dtype == "auto" else getattr(torch, recipe.system.dtype)


def build_roles(preparation: Preparation) -> Roles[TextSample]:
    recipe, config, tokenizer = preparation.recipe, preparation.config, preparation.tokenizer
    device = devices.choose(recipe.system.device)
    dtype = compute_dtype(recipe, device)
    _check_memory(preparation, device, dtype)
    if dtype != torch.float32 and not recipe.optimizer.master_weights:
        logger.warning("optimizer.master_weights is off, so small updates to the bf16 weights will be rounded away.")

    model = models.load_model(recipe.model, config, dtype).to(device)
    masters = models.exact_weights(model, recipe.model, config)
    vocabulary = parity.vocabulary_of(config, tokenizer.size)
    plain = _choose_path(preparation, twin(model, masters), vocabulary)
    is_fast = plain is None
    path = "fast path" if plain is None else f"plain path, generating {plain.batching.value}"
    logger.info(f"Training {recipe.model.path} on {devices.describe(device)}, in {str(dtype)[6:]}, on the {path}.")

    if not recipe.optimizer.master_weights:
        masters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    export = _exporter(twin(model, masters), tokenizer)
    model = use_our_attention(model) if plain is None else models.with_attention(model, plain.attention)
    # The sampler's instance shares the policy's storage. The reference's is a copy; its parameters still ask for
    # gradients, which it never computes, so that it can share the policy's compiled layers.
    sampler_model = twin(model)
    reference_model = copy.deepcopy(model) if recipe.algorithm.kl_coef else None
    optimizer = Optimizer(dict(model.named_parameters()), masters, recipe.optimizer)

    compiles = is_fast and recipe.system.compile and devices.runs_triton(device)
    generator = _build_generator(preparation, sampler_model, vocabulary, plain, compiles)
    longest = preparation.plan.longest_sequence
    footprint = models.footprint(model, dtype, padded_length=None if is_fast else longest)
    memory_plan = memory.plan_memory(footprint, recipe, device, devices.free_memory(device), longest)
    logger.info(memory_plan.describe())

    def for_training(model: CausalModel) -> MicroBatched:
        if compiles:
            compile_layers(models.layers_of(model))
        temperature = recipe.sampling.temperature
        wrapped = (
            PackedModel(model, vocabulary, temperature) if is_fast else PaddedModel(model, vocabulary.size, temperature)
        )
        return MicroBatched(wrapped, memory_plan.micro_batch_tokens)

    policy = Policy(for_training(model), optimizer, PolicyLoss(recipe.algorithm), recipe.train.passes, export)
    if memory_plan.recompute:
        if not (layers := models.layers_of(model)):
            logger.warning("system.recompute has no effect: this model does not mark its layers for it.")
        recompute_layers(model, layers)

    annotators: dict[str, Annotator[TextSample]] = {}
    if Column.REFERENCE_LOGPROB in policy.needs:
        annotators["ref"] = Reference(for_training(reference_model))
    annotators["adv"] = GroupAdvantages(recipe.algorithm.normalize_by_std)
    return Roles(TextSampler(Engine(generator), tokenizer, recipe), preparation.scorer, annotators, policy)


def _check_memory(preparation: Preparation, device: torch.device, dtype: torch.dtype) -> None:
    footprint = models.footprint(preparation.skeleton, dtype)
    needed = memory.least_bytes(footprint, preparation.recipe, dtype, preparation.plan.longest_sequence)
    if needed > (free := devices.free_memory(device)):
        raise UserError(
            f"Training this model needs at least {needed / memory.GIB:.1f} GiB, but only {free / memory.GIB:.1f} GiB "
            f"is free ({devices.describe(device)}). Use a smaller model or shorter responses, or set "
            "algorithm.kl_coef=0 to do without the reference."
        )


def _choose_path(preparation: Preparation, exact_model: CausalModel, vocabulary: Vocabulary) -> PlainPath | None:
    """None for the fast path, or else how to take the plain one."""
    wish, longest = preparation.recipe.system.path, preparation.plan.longest_sequence
    parity.check_kernels(exact_model.device)
    if wish != "plain":
        obstacle = parity.fast_path_obstacle(exact_model, vocabulary, longest)
        if obstacle is None:
            return None
        if wish == "fast":
            raise UserError(f"This model cannot take the fast path: {obstacle}. Set system.path=auto.")
        logger.warning(f"This model takes the slower plain path, because {obstacle}.")
    if preparation.recipe.system.cache_tokens:
        logger.warning("system.cache_tokens has no effect on the plain path.")
    return parity.plain_path(exact_model, vocabulary.size, longest)


def _build_generator(
    preparation: Preparation,
    model: CausalModel,
    vocabulary: Vocabulary,
    plain: PlainPath | None,
    compiles: bool,
) -> Generator:
    settings, plan = preparation.recipe.system, preparation.plan
    on_accelerator = devices.is_accelerator(model.device)
    default_sequences = 64 if not on_accelerator else 256 if plain else 2048
    max_sequences = min(settings.max_sequences or default_sequences, plan.most_samples_at_once)
    if plain:
        return PlainGenerator(model, vocabulary.size, max_sequences, plain.batching)

    tuning: dict[str, Any] = {"max_fill_tokens": 16_384, "burst": 8, "memory_share": 0.9} if on_accelerator else {}
    capacity = Capacity(plan.longest_sequence, max_sequences, settings.cache_tokens, **tuning)
    generator = PagedGenerator(model, vocabulary, capacity)
    if compiles:
        logger.info("Compiling. The first step compiles too, so it is slower than the rest.")
        compile_layers(models.layers_of(model))
    if settings.graphs and devices.runs_triton(model.device) and not generator.runner.record_graphs():
        logger.warning("Decoding runs without CUDA graphs, because this model's layers wait for the device.")
    return generator


def _exporter(model: CausalModel, tokenizer: Tokenizer) -> Callable[[Path], None]:
    def export(folder: Path) -> None:
        models.save_model(model, folder)
        tokenizer.save(folder)

    return export
