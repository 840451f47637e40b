"""The generator that suits a loaded policy and its device."""

import logging
import math
from typing import Any

from covey import devices
from covey.assemble.text.loading import Loaded
from covey.assemble.text.spec import Spec
from covey.devices import Feature
from covey.judge.footprints import bytes_beside_sampler
from covey.kernels.vocabulary import Vocabulary
from covey.ranks import ALONE, Ranks
from covey.text import fused, models
from covey.text.attention import survey
from covey.text.engine.engine import Generator
from covey.text.engine.paged import Capacity, PagedGenerator
from covey.text.engine.plain import PlainGenerator
from covey.text.models import CausalModel
from covey.text.parity import PlainPath
from covey.training.layers import compile_layers
from covey.training.weights import twin

logger = logging.getLogger(__name__)

USUAL_SEQUENCES, MOST_SEQUENCES = 2048, 8192  # at once, on an accelerator and the fast path


def build_generator(spec: Spec, policy: Loaded, vocabulary: Vocabulary) -> Generator:
    """On the policy's own storage."""
    return generator_for(spec, twin(policy.model), policy.plain, vocabulary)


def generator_for(
    spec: Spec,
    model: CausalModel,
    plain: PlainPath | None,
    vocabulary: Vocabulary,
    num_replicas: int = 1,
    ranks: Ranks = ALONE,
) -> Generator:
    """`model` must be on its path already, and be the generator's alone. All `ranks` that share it call this."""
    settings, at_once = spec.recipe.system, _most_at_once(spec, num_replicas)
    if plain:
        if settings.cache_tokens:
            logger.warning("system.cache_tokens has no effect on the plain path.")
        most = settings.max_sequences or (256 if devices.is_accelerator(model.device) else 64)
        return PlainGenerator(model, vocabulary.size, min(most, at_once), plain.batching)

    is_fused = settings.compile and fused.fits(model)  # it needs Triton, but not torch's compiler
    generator = PagedGenerator(model, vocabulary, _capacity(spec, model, at_once, ranks), is_fused, ranks)
    if settings.compile and devices.uses(Feature.COMPILATION, model.device):
        logger.info("Compiling. The first step compiles too, so it is slower than the rest.")
        if not is_fused:
            compile_layers(models.layers_of(models.body_of(model)))
    if settings.graphs and devices.uses(Feature.GRAPHS, model.device) and (obstacle := generator.runner.try_graphs()):
        logger.warning(f"Decoding runs without graphs, because {obstacle}.")
    return generator


def _most_at_once(spec: Spec, num_replicas: int) -> int:
    """One replica's share, in whole groups, of a batch or of validation, and of the batches that run ahead."""
    train, group = spec.recipe.train, spec.recipe.sampling.n + spec.needs_baselines
    due = spec.sizes.most_samples_at_once + spec.needs_baselines * train.prompts_per_step
    total = due + train.max_lag * train.prompts_per_step * group
    return min(total, group * math.ceil(total / (group * num_replicas)))


def _capacity(spec: Spec, model: CausalModel, at_once: int, ranks: Ranks) -> Capacity:
    settings, longest = spec.recipe.system, spec.sizes.longest_sequence
    if not devices.is_accelerator(model.device):
        return Capacity(longest, min(settings.max_sequences or 64, at_once), settings.cache_tokens)
    count, fullness = min(settings.max_sequences or USUAL_SEQUENCES, at_once), 1.0
    reserved = bytes_beside_sampler(spec.recipe, model.dtype)
    if count < at_once and not (settings.max_sequences or settings.cache_tokens or spec.recipe.sampling.ignore_eos):
        # A step lasts until its last response ends, so all should start early. Few reach the length limit, so a cache
        # for half of it serves, and leaves the update its memory.
        count = max(count, min(*ranks.gather(_num_fitting(model, longest, reserved)), MOST_SEQUENCES, at_once))
        fullness = max(0.5, USUAL_SEQUENCES / count)
    tuning: dict[str, Any] = {"max_fill_tokens": 16_384, "burst": 8, "runs_ahead": True, "memory_share": 0.9}
    return Capacity(longest, count, settings.cache_tokens, fullness, reserved_bytes=reserved, **tuning)


def _num_fitting(model: CausalModel, longest: int, reserved_bytes: int) -> int:
    """Sequences whose cache, at half the longest length, takes under half the free memory, and logits an eighth."""
    cached = longest * sum(call.key[0].nbytes + call.value[0].nbytes for call in survey(model))
    logits = model.get_output_embeddings().weight[:, 0].nbytes
    return int((devices.free_memory(model.device) - reserved_bytes) // (cached + 8 * logits))
