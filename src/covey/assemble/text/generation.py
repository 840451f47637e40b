"""The generator that suits a loaded policy and its device."""

import logging
from dataclasses import replace

from covey import devices
from covey.assemble.text.loading import Loaded
from covey.assemble.text.preparation import Preparation
from covey.kernels.vocabulary import Vocabulary
from covey.text import fused, models
from covey.text.engine.engine import Generator
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.engine.plain import PlainGenerator
from covey.training.layers import compile_layers
from covey.training.weights import twin

logger = logging.getLogger(__name__)


def build_generator(preparation: Preparation, policy: Loaded, vocabulary: Vocabulary) -> Generator:
    settings, plan = preparation.recipe.system, preparation.plan
    model = twin(policy.model)  # on the policy's own storage
    on_accelerator = devices.is_accelerator(model.device)
    default_sequences = 64 if not on_accelerator else 256 if policy.plain else 2048
    at_once = plan.most_samples_at_once + preparation.needs_baselines * plan.recipe.train.prompts_per_step
    max_sequences = min(settings.max_sequences or default_sequences, at_once)
    if policy.plain:
        if settings.cache_tokens:
            logger.warning("system.cache_tokens has no effect on the plain path.")
        return PlainGenerator(model, vocabulary.size, max_sequences, policy.plain.batching)

    capacity = Capacity(plan.longest_sequence, max_sequences, settings.cache_tokens)
    if on_accelerator:
        capacity = replace(capacity, max_fill_tokens=16_384, burst=8, runs_ahead=True, memory_share=0.9)
    compiles = policy.compiles(preparation.recipe)
    is_fused = compiles and fused.fits(model)
    generator = PagedGenerator(model, vocabulary, capacity, is_fused)
    if compiles:
        logger.info("Compiling. The first step compiles too, so it is slower than the rest.")
        if not is_fused:
            compile_layers(models.layers_of(model))
    if settings.graphs and devices.runs_triton(model.device) and not generator.runner.record_graphs():
        logger.warning("Decoding runs without CUDA graphs, because this model's layers wait for the device.")
    return generator
