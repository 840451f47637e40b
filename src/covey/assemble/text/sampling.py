"""A language model's sampler, with no trainer beside it."""

import logging
from dataclasses import replace

import torch

from covey.assemble.text import replica
from covey.assemble.text.checking import choose_path_for_pool
from covey.assemble.text.episodes import sampler_on
from covey.assemble.text.loading import describe_path
from covey.assemble.text.outside import vllm_generator
from covey.assemble.text.spec import Blueprint, Spec
from covey.assemble.trained import trained_weights
from covey.protocols import Models, Sampler
from covey.ranks import Place
from covey.run.storage import Checkpoint
from covey.seeds import derive_key
from covey.text import models
from covey.text.engine.engine import Engine
from covey.text.samples import TextSample
from covey.training import lora, memory
from covey.training.weights import fingerprint, trained_parameters
from covey.types import Weights

logger = logging.getLogger(__name__)


def build_models(spec: Spec, place: Place, checkpoint: Checkpoint | None) -> Models[TextSample]:
    """It holds the checkpoint's weights, or else those that a run starts from. Every rank of the pool calls it."""
    recipe, source = spec.recipe, spec.policy.source
    if checkpoint and not recipe.lora.enabled:  # a sampler takes no weights for a frozen tower, which may have trained
        spec = replace(spec, policy=Blueprint.read(replace(source, trained_kinds=source.media_kinds)))
    dtype = memory.choose_dtype(recipe, place.device)
    with spec.policy.reading(place, dtype):
        weights = _weights(spec, dtype, checkpoint) if checkpoint or recipe.lora.adapter else None

    if recipe.system.engine == "vllm":
        sampler, replica_size = _on_vllm(spec, place, dtype), 1
    else:
        plain = choose_path_for_pool(spec, spec.policy, place)
        logger.info(f"Sampling on {describe_path(place.device, dtype, plain)}.")
        sampler = replica.build_sampler(spec, place, dtype, plain)
        replica_size = replica.tensor_parallel_size(spec, plain)
    if weights:
        sampler.load(weights)
    return Models(sampler, replica_size=replica_size)


def _weights(spec: Spec, dtype: torch.dtype, checkpoint: Checkpoint | None) -> Weights:
    """On the host."""
    recipe, model = spec.recipe, models.map_model(spec.policy.source, spec.policy.config, dtype)
    origin = fingerprint(model.parameters())
    if recipe.lora.enabled:
        tensors = lora.add_adapter(model, recipe.lora, derive_key(recipe.seed, "adapter"))
    else:
        tensors = dict(trained_parameters(model))
    return trained_weights(checkpoint, origin, tensors) if checkpoint else Weights(0, tensors.items())


def _on_vllm(spec: Spec, place: Place, dtype: torch.dtype) -> Sampler[TextSample]:
    model = models.load_model(spec.policy.source, spec.policy.config, dtype).to(place.device)
    if spec.recipe.lora.enabled:
        lora.attach(model, spec.recipe.lora)
    return sampler_on(Engine(vllm_generator(spec, model)), spec)
